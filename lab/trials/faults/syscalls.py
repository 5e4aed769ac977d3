"""The system calls that change files, held by the kernel until the bench answers them.

A child installs a seccomp filter on itself, which its threads and children inherit, and hands the bench a *listener*.
Each call in `CALLS` then waits until the bench lets it run or makes it fail. See seccomp_unotify(2). This is no
sandbox: it watches a subject that has no reason to hide.
"""

import errno
import fcntl
import mmap
import os
import platform
import re
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_int
from io import FileIO
from pathlib import Path
from typing import NamedTuple


class Signature(NamedTuple):
    """What a call does, its number on each processor, and the places of the arguments that the bench reads."""

    step: str
    x86_64: int
    aarch64: int | None
    descriptor: int | None = None  # of the file; or of the folder in which `path` is looked up
    path: int | None = None
    flags: int | None = None
    length: int | None = None  # in bytes; or in buffers, which the argument before it lists
    offset: int | None = None  # at which bytes are written, or to which the file is truncated


CALLS = {
    "open": Signature("open", 2, None, path=0, flags=1),
    "creat": Signature("open", 85, None, path=0),
    "openat": Signature("open", 257, 56, descriptor=0, path=1, flags=2),
    "openat2": Signature("open", 437, 437, descriptor=0, path=1),
    "write": Signature("write", 1, 64, descriptor=0, length=2),
    "pwrite64": Signature("write", 18, 68, descriptor=0, length=2, offset=3),
    "writev": Signature("write", 20, 66, descriptor=0, length=2),
    "pwritev": Signature("write", 296, 70, descriptor=0, length=2, offset=3),
    "pwritev2": Signature("write", 328, 287, descriptor=0, flags=5, length=2, offset=3),
    "sendfile": Signature("write", 40, 71, descriptor=0, length=3),
    "splice": Signature("write", 275, 76, descriptor=2, length=4, offset=3),
    "copy_file_range": Signature("write", 326, 285, descriptor=2, length=4, offset=3),
    "fallocate": Signature("write", 285, 47, descriptor=0),
    "truncate": Signature("truncate", 76, 45, path=0, offset=1),
    "ftruncate": Signature("truncate", 77, 46, descriptor=0, offset=1),
    "rename": Signature("rename", 82, None, path=1),
    "renameat": Signature("rename", 264, 38, descriptor=2, path=3),
    "renameat2": Signature("rename", 316, 276, descriptor=2, path=3),
    "link": Signature("link", 86, None, path=1),
    "linkat": Signature("link", 265, 37, descriptor=2, path=3),
    "symlink": Signature("link", 88, None, path=1),
    "symlinkat": Signature("link", 266, 36, descriptor=1, path=2),
    "unlink": Signature("unlink", 87, None, path=0),
    "unlinkat": Signature("unlink", 263, 35, descriptor=0, path=1),
    "rmdir": Signature("unlink", 84, None, path=0),
    "mkdir": Signature("mkdir", 83, None, path=0),
    "mkdirat": Signature("mkdir", 258, 34, descriptor=0, path=1),
    "fsync": Signature("fsync", 74, 82, descriptor=0),
    "fdatasync": Signature("fsync", 75, 83, descriptor=0),
    "msync": Signature("fsync", 26, 227, flags=2),
    "sync": Signature("sync", 162, 81),
    "syncfs": Signature("sync", 306, 267, descriptor=0),
    "flock": Signature("lock", 73, 32, descriptor=0, flags=1),
    "fcntl": Signature("lock", 72, 25, descriptor=0, flags=1),
    "connect": Signature("connect", 42, 203),
    # These would hand writes to the kernel in bulk, unseen. Told that there are no such calls, writers fall back.
    "io_uring_setup": Signature("refused", 425, 425),
    "io_setup": Signature("refused", 206, 0),
    "seccomp": Signature("allowed", 317, 277),
}
AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
OLDEST_KERNEL = (5, 8)  # from which a listener tells when its last process has gone

NOTIFICATION = struct.Struct("=QIIiIQ6Q")  # seccomp_notif: id, pid, flags, then nr, arch, instruction, arguments
RESPONSE = struct.Struct("=QqiI")  # seccomp_notif_resp: id, value, error, flags
INSTRUCTION = struct.Struct("=HBBI")  # sock_filter: code, jump if true, jump if false, constant
NOTIF_RECV, NOTIF_SEND, NOTIF_SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
RET_ALLOW, RET_ERRNO, RET_USER_NOTIF = 0x7FFF0000, 0x00050000, 0x7FC00000
NR_OFFSET, ARCH_OFFSET, ARGUMENTS_OFFSET = 0, 4, 16
LOAD, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
X32_SYSCALL_BIT = 0x40000000
AT_FDCWD, MS_SYNC, RWF_DSYNC, RWF_SYNC, RWF_APPEND, O_TMPFILE_BIT = -100, 4, 2, 4, 16, 0o20000000
FUTEX = {"x86_64": "202", "aarch64": "98"}
WHOLE = range(sys.maxsize)  # all the bytes of a file
SET_LOCK = (6, 7, 37, 38)  # F_SETLK and F_SETLKW, then the same for an open file description
MAY_WRITE = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
WORK_DESCRIPTOR = 0x7FFFFFFF  # no file has it. A child syncs it to say that it has begun to interpret a delivery


class Syscall(NamedTuple):
    """A held call. Its `step` is one of `CALLS`, made exact, or else one that changes nothing:

    open (of a file that exists), share and unlock (of a lock), work (see above), connect, other.
    """

    id: int
    thread: int
    step: str
    path: str = ""
    handle: str = ""  # leads to the very file, even once it has lost its name
    name: str = ""  # in `CALLS`
    arguments: tuple[int, ...] = ()
    source: str = ""  # the path that a rename moves
    span: range | None = None  # the bytes that a lock or an msync covers
    exclusive: bool = False  # of a lock
    unseen: str = ""  # why it cannot be read


def unavailable() -> str | None:
    """Why system calls cannot be watched here, as far as can be told without trying."""
    if sys.platform != "linux" or platform.machine() not in AUDIT_ARCH or struct.calcsize("P") != 8:
        return f"it needs 64-bit Linux on x86-64 or Arm, and this is {platform.system()} on {platform.machine()}"
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < OLDEST_KERNEL:
        return f"it needs Linux {'.'.join(map(str, OLDEST_KERNEL))} or later"
    return None if Path("/proc/self/fdinfo").is_dir() else "/proc is not mounted"


def numbers(machine: str) -> dict[str, int]:
    return {name: number for name, call in CALLS.items() if (number := getattr(call, machine)) is not None}


def program(machine: str) -> bytes:
    """The filter, in classic BPF. A jump skips so many instructions."""
    hold, allow = (RETURN, 0, 0, RET_USER_NOTIF), (RETURN, 0, 0, RET_ALLOW)
    # A 32-bit program numbers its calls otherwise. All of them are held, and reported as unreadable.
    code = [(LOAD, 0, 0, ARCH_OFFSET), (IF_EQUAL, 1, 0, AUDIT_ARCH[machine]), hold]
    code += [(LOAD, 0, 0, NR_OFFSET), (IF_AT_LEAST, 0, 1, X32_SYSCALL_BIT), hold]
    for name, number in numbers(machine).items():
        call = CALLS[name]
        load_flags = (LOAD, 0, 0, ARGUMENTS_OFFSET + 8 * (call.flags or 0))
        if call.step == "open" and call.flags:
            body = [load_flags, (IF_ANY_BIT, 0, 1, MAY_WRITE), hold, allow]
        elif name == "fcntl":
            tests = [(IF_EQUAL, len(SET_LOCK) - index, 0, command) for index, command in enumerate(SET_LOCK)]
            body = [load_flags, *tests, allow, hold]
        else:
            body = [{"refused": (RETURN, 0, 0, RET_ERRNO | errno.ENOSYS), "allowed": allow}.get(call.step, hold)]
        code += [(IF_EQUAL, 0, len(body), number), *body]
    return b"".join(INSTRUCTION.pack(*instruction) for instruction in [*code, allow])


class Listener:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.arch = AUDIT_ARCH[platform.machine()]
        self.names = {number: name for name, number in numbers(platform.machine()).items()}
        with suppress(OSError):  # from Linux 6.6, caller and bench can hand one core back and forth, which is faster
            fcntl.ioctl(descriptor, NOTIF_SET_FLAGS, 1)

    def receive(self) -> Syscall | None:
        """The next held call; None if its thread has been killed or interrupted meanwhile."""
        notification = bytearray(NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, NOTIF_RECV, notification)
        except FileNotFoundError:
            return None
        id, thread, _, number, arch, _, *arguments = NOTIFICATION.unpack(notification)
        if arch != self.arch or number not in self.names:
            return Syscall(id, thread, "other", unseen="the subject ran a 32-bit program, whose calls cannot be read")
        try:
            return _decode(Syscall(id, thread, "other", name=self.names[number], arguments=tuple(arguments)))
        except PermissionError as error:
            file = re.sub(r"\d+", "PID", str(error.filename), count=1)
            why = f"the bench may not read {file}: the process is not dumpable, or this machine restricts ptrace"
            return Syscall(id, thread, "other", unseen=why)
        except (OSError, OverflowError):  # a bad descriptor or address, which the kernel will refuse in its turn
            return Syscall(id, thread, "other")

    def answer(self, call: Syscall, error: int = 0, *, ignored: bool = False) -> None:
        """Let the call run, fail it, or only report it as done. So is a `sync`: it would flush the whole machine."""
        runs = not error and not ignored and call.step != "sync"
        with suppress(FileNotFoundError):
            fcntl.ioctl(self.descriptor, NOTIF_SEND, RESPONSE.pack(call.id, 0, -error, runs))


def extent(call: Syscall) -> tuple[range, bool]:
    """The bytes that a write or truncation will reach, and whether they are durable once it returns. Raises OSError."""
    signature, arguments, process = CALLS[call.name], call.arguments, f"/proc/{call.thread}"
    offset = arguments[signature.offset] if signature.offset else None
    if call.step == "truncate":
        return WHOLE[offset:], False
    count = arguments[signature.length] if signature.length else 0
    if "writev" in call.name:
        count = sum(size for _, size in struct.iter_unpack("=QQ", _memory(process, arguments[1], 16 * count)))
    elif call.name in ("splice", "copy_file_range"):  # they take the offset's address
        offset = struct.unpack("=Q", _memory(process, offset, 8))[0] if offset else None
    about = dict(re.findall(r"(pos|flags):\s*(\d+)", _about(call.handle)))
    opened_with, flags = int(about.get("flags", "0"), 8), arguments[signature.flags] if signature.flags else 0
    if opened_with & os.O_APPEND or flags & RWF_APPEND:
        offset = Path(call.handle).stat().st_size
    elif offset is None or offset > sys.maxsize:  # which is -1
        offset = int(about.get("pos", 0))
    return range(offset, offset + count), bool(opened_with & os.O_DSYNC or flags & (RWF_DSYNC | RWF_SYNC))


def locks_out(pid: int, claims: Sequence[Syscall]) -> bool:
    """Whether a process holds a lock that conflicts with one of these. Raises OSError."""
    for handle in Path(f"/proc/{pid}/fd").iterdir():
        about = _about(str(handle))
        for kind, start, last in re.findall(r"(?m)^lock:.* (READ|WRITE) .* (\d+) (\d+|EOF)$", about):
            path, stop = str(handle.readlink()), sys.maxsize if last == "EOF" else int(last) + 1
            for claim in claims:
                overlaps = claim.span and claim.span.start < stop and int(start) < claim.span.stop
                if claim.path == path and overlaps and (claim.exclusive or kind == "WRITE"):
                    return True
    return False


def awaited_file(thread: Path) -> str:
    """The mapped file in which a thread waits on a mutex, as LMDB's writers do; or nothing. Raises OSError."""
    number, *arguments = (thread / "syscall").read_text().split()
    return _mapped(str(thread), int(arguments[0], 16))[0] if number == FUTEX[platform.machine()] else ""


def _about(handle: str) -> str:
    try:
        return Path(handle.replace("/fd/", "/fdinfo/")).read_text()
    except OSError:
        return ""


def _decode(call: Syscall) -> Syscall:
    name, arguments = call.name, call.arguments
    signature, process = CALLS[name], f"/proc/{call.thread}"
    flags = arguments[signature.flags] if signature.flags else 0
    descriptor = AT_FDCWD if signature.descriptor is None else c_int(arguments[signature.descriptor]).value
    handle = _handle(process, descriptor)
    if descriptor == WORK_DESCRIPTOR:
        return call._replace(step="work")
    if name == "sync":
        return call._replace(step="sync")
    if name == "connect":
        return call._replace(step="connect", path=_address(process, _memory(process, arguments[1], arguments[2] % 256)))
    if name == "msync":
        path, offset = _mapped(process, arguments[0])
        span = range(offset, offset + arguments[1] + -arguments[1] % mmap.PAGESIZE)
        return call._replace(step="fsync", path=path, handle=path, span=span) if flags & MS_SYNC else call
    if signature.path is None:
        call = call._replace(step=signature.step, path=os.readlink(handle), handle=handle)  # noqa: PTH115 (speed)
        return _as_lock(call) if signature.step == "lock" else call

    step = signature.step
    path = _resolved(process, handle, arguments[signature.path], follow=step in ("open", "truncate"))
    if step == "rename":  # its first arguments name the source in the same way
        folder = _handle(process, AT_FDCWD if signature.descriptor is None else c_int(arguments[0]).value)
        call = call._replace(source=_resolved(process, folder, arguments[signature.path // 2], follow=False))
    if name == "creat":
        flags = os.O_CREAT | os.O_TRUNC
    elif name == "openat2":
        (flags,) = struct.unpack("=Q", _memory(process, arguments[2], 8))
    if step == "open":
        step = _open_step(path, flags)
    elif step == "unlink" and not os.path.lexists(path):
        step = "other"
    return call._replace(step=step, path=path, handle=path)


def _address(process: str, sockaddr: bytes) -> str:
    """A port, or the path of a socket."""
    if int.from_bytes(sockaddr[:2], sys.byteorder) == socket.AF_UNIX:
        return os.path.realpath(Path(process, "cwd", os.fsdecode(sockaddr[2:].partition(b"\0")[0])))
    return str(int.from_bytes(sockaddr[2:4], "big"))


def _handle(process: str, descriptor: int) -> str:
    return f"{process}/cwd" if descriptor == AT_FDCWD else f"{process}/fd/{descriptor}"


def _resolved(process: str, folder: str, address: int, *, follow: bool) -> str:
    """The path at an address, made absolute. `follow` is about a link in its last place."""
    given = os.fsdecode(_memory(process, address, 4096).partition(b"\0")[0])
    named = Path(folder, re.sub(r"^/(proc/self|dev(?=/fd/))", process, given))
    return os.path.realpath(named) if follow else str(Path(os.path.realpath(named.parent), named.name))


def _open_step(path: str, flags: int) -> str:
    exists = os.path.lexists(path)
    if flags & O_TMPFILE_BIT or (flags & os.O_CREAT and (flags & os.O_EXCL or not exists)):
        return "create"
    return "truncate" if flags & os.O_TRUNC and exists else "open"


def _as_lock(call: Syscall) -> Syscall:
    """Only a writer's first lock on a file is a `lock`. SQLite takes three in each commit."""
    span, request = WHOLE, call.arguments[1]
    if call.name == "flock":
        releases, excludes = bool(request & fcntl.LOCK_UN), bool(request & fcntl.LOCK_EX)
    else:
        kind, whence, start, length = struct.unpack("hhqq", _memory(f"/proc/{call.thread}", call.arguments[2], 24))
        releases, excludes = kind == fcntl.F_UNLCK, kind == fcntl.F_WRLCK
        span = WHOLE[start:][: length or None] if whence == os.SEEK_SET and length >= 0 else WHOLE
    step = "unlock" if releases else "lock" if excludes and " WRITE " not in _about(call.handle) else "share"
    return call._replace(step=step, span=span, exclusive=excludes)


def _mapped(process: str, address: int) -> tuple[str, int]:
    """The file that is mapped at an address, and the offset in it."""
    for line in os.fsdecode(Path(process, "maps").read_bytes()).splitlines():
        span, _, offset, *fields = line.split(maxsplit=5)
        low, high = (int(edge, 16) for edge in span.split("-"))
        if low <= address < high:
            return fields[-1], int(offset, 16) + address - low
    return "", 0


def _memory(process: str, address: int, size: int) -> bytes:
    with FileIO(f"{process}/mem") as memory:
        return os.pread(memory.fileno(), size, address)
