"""The subject's side of a trial: a server that imports the subject once, and forks workers to run its operations.

This file is run by the subject's own Python, which need not have `lab`, so it uses only the standard library. The
server never runs the subject, so no thread pool exists when it forks. Messages are lines of JSON.

    serve ADAPTER SOCKET                 the server
    once ADAPTER OPERATION PLACE [FILE]  one operation of a class, as a command
    versions MODULE...                   the packages that these modules come from
"""

from __future__ import annotations

import gc
import json
import os
import sys
from contextlib import suppress
from functools import lru_cache, partialmethod
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from collections.abc import Mapping
    from socket import socket

REFUSED, BUSY = 65, 75  # EX_DATAERR and EX_TEMPFAIL; 1 would make a crash look like a refusal
APPLYING = ("deliver", "publish", "release", "supersede")
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
SET_MODE_FILTER, NEW_LISTENER, WAIT_KILLABLE_RECV = 1, 8, 32


def load(adapter: dict[str, Any]) -> Any:
    """The subject as a class."""
    if not adapter["target"]:
        return from_commands(adapter["commands"], adapter["promises"], adapter)
    home, _, member = adapter["target"].rpartition(":")
    is_file = home.endswith(".py")
    subject = getattr(from_file(Path(adapter["folder"], home)), member) if is_file else resolve_name(adapter["target"])
    offered = {operation: words for operation, words in adapter["commands"].items() if hasattr(subject, operation)}
    return from_commands(offered, subject.promises, adapter) if offered else subject


@lru_cache(None)
def from_file(path: Path) -> ModuleType:
    """Compiled here, since cached bytecode can be older than an edit that was made within the same second."""
    module = sys.modules["subject_adapter"] = ModuleType("subject_adapter")
    module.__file__ = str(path)
    sys.path.append(str(path.parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def filled(words: list[str], paths: Mapping[str, object]) -> list[str]:
    for name, path in paths.items():
        words = [word.replace(f"{{{name}}}", str(path)) for word in words]
    return words


def call(words: list[str], folder: str, place: Path, **user: Any) -> tuple[int, bytes, bytes]:
    """A command's exit status, output and errors."""
    import signal
    import subprocess
    from tempfile import TemporaryFile

    # SIGXFSZ stays ignored, so that a quota is an error. Pipes would make us wait for what runs in the background.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    options: Any = {"cwd": folder, "env": {**os.environ, "TMPDIR": str(place.parent / "tmp")}, "restore_signals": False}
    with TemporaryFile() as out, TemporaryFile() as errors:
        status = subprocess.call(words, stdout=out, stderr=errors, **options, **user)
        out.seek(0)
        errors.seek(0)
        return status, out.read(), errors.read()


class CommandLine:
    """A subject that is some commands. `from_commands` gives it a method for each."""

    adapter: dict[str, Any]

    def __init__(self, place: Path, **ports: int) -> None:
        self.place, self.ports = place, ports

    def execute(self, operation: str, words: list[str], file: Path | None = None, old: Path | None = None) -> Any:
        paths = {"place": self.place, "file": file, "old": old, "contract": self.place.parent / "inbox/contract.toml"}
        status, printed, errors = call(filled(words, {**paths, **self.ports}), self.adapter["folder"], self.place)
        complaint = errors.decode(errors="replace").strip().rpartition("\n")[2]
        if status == self.adapter["refused_status"] and operation != "read":
            return "refused"
        if status:
            raise (BlockingIOError if status == BUSY else ChildProcessError)(f"exit status {status}: {complaint}")
        if operation == "read":
            return json.loads(printed, parse_float=str)
        return printed.decode().strip() if operation == "audit" else "applied" if operation in APPLYING else "done"


def from_commands(commands: dict[str, list[str]], promises: list[str], adapter: dict[str, Any]) -> type:
    methods = {name: partialmethod(CommandLine.execute, name, words) for name, words in commands.items()}
    return type("Commands", (CommandLine,), {"promises": promises, "adapter": adapter, **methods})


def mark(name: str, descriptor: int) -> None:
    """Report each call of `module:function` to the bench, by syncing a descriptor that no file has."""
    owner_name, attribute = name.rsplit("." if "." in name.partition(":")[2] else ":", 1)
    owner = resolve_name(owner_name)
    original = getattr(owner, attribute)

    def marked(*arguments: Any, **options: Any) -> Any:
        with suppress(OSError):
            os.fsync(descriptor)
        return original(*arguments, **options)

    setattr(owner, attribute, marked)


def submit_to_filter(program: bytes, seccomp: int) -> int:
    """Install the bench's filter on this process and all that it will start. Returns the listener."""
    import ctypes
    import struct

    libc, word = ctypes.CDLL(None, use_errno=True), ctypes.c_long
    for option in (PR_SET_NO_NEW_PRIVS, PR_SET_CHILD_SUBREAPER):
        libc.prctl(option, word(1), word(0), word(0), word(0))
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))  # sock_fprog
    # From Linux 5.19, a signal need not interrupt a call that is being held.
    for flags in (NEW_LISTENER | WAIT_KILLABLE_RECV, NEW_LISTENER):
        if (listener := libc.syscall(word(seccomp), word(SET_MODE_FILTER), word(flags), header)) >= 0:
            return int(listener)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Performer:
    """Runs requests in a worker. A writer lives on between operations, so what it remembers is on trial too."""

    def __init__(self, adapter: dict[str, Any]) -> None:
        self.adapter = adapter
        self.subject: Any = None
        self.writer: Any = None

    def perform(self, request: dict[str, Any]) -> Any:
        if request["operation"] == "run":
            return self.run(request["words"], Path(request["place"]), request["user"])
        if self.subject is None:
            self.subject = load(self.adapter)
            if hasattr(self.subject, "works_in"):
                mark(self.subject.works_in, self.adapter["work_descriptor"])
        if request["operation"] == "describe":
            return self.describe()
        if request["operation"] == "forget":
            return self.forget()
        os.environ.update(request["environment"])
        instance = self.writer if request["writes"] else None
        if instance is None:
            instance = self.subject(Path(request["place"]), **request["options"], **request["ports"])
            self.writer = instance if request["writes"] else self.writer
        return getattr(instance, request["operation"])(*map(Path, request["files"]), *request["arguments"])

    def run(self, words: list[str], place: Path, user: dict[str, Any]) -> None:
        """A server, or the test of whether it is ready."""
        status, printed, errors = call(words, self.adapter["folder"], place, **user)
        if status:
            raise ChildProcessError(f"exit status {status}: {(errors or printed).decode(errors='replace')[-250:]}")

    def describe(self) -> dict[str, Any]:
        modules = [sys.modules.get(each.__module__) for each in self.subject.__mro__ if each.__module__ != __name__]
        sources = [module.__file__ for module in modules if module and getattr(module, "__file__", None)]
        return {"promises": getattr(self.subject, "promises", []), "members": dir(self.subject), "sources": sources}

    def forget(self) -> bool:
        """Drop the writer. Returns whether any process that the subject started is still running."""
        self.writer = None
        gc.collect()
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
        return True


def work(line: socket, adapter: dict[str, Any]) -> NoReturn:
    from socket import send_fds

    try:
        listeners = (
            [submit_to_filter(bytes.fromhex(adapter["filter"]), adapter["seccomp"])] if adapter["filter"] else []
        )
        send_fds(line, [b"watched"], listeners)
        for listener in listeners:
            os.close(listener)
    except OSError as error:
        line.sendall(f"the kernel refused a seccomp filter: {error.strerror}".encode())
    performer = Performer(adapter)
    with suppress(OSError):
        for request in line.makefile("rb"):
            try:
                answer = json.dumps({"value": performer.perform(json.loads(request))}, default=str)
            except BaseException as error:  # a panic in native code is no Exception
                answer = json.dumps({"error": f"{type(error).__name__}: {str(error).strip()}"})
            line.sendall(f"{answer}\n".encode())  # a `write` would be held, with the bench waiting for the rest
    os._exit(0)


def serve(adapter: dict[str, Any], descriptor: int) -> None:
    """Answers a socket with the id of a new worker on it, and a worker's id with how that worker ended."""
    import ctypes  # noqa: F401 (once, for all the workers)
    from socket import recv_fds, socket

    with suppress(Exception):  # the first worker fails likewise, and can say why
        for module in getattr(load(adapter), "preload", ()):
            import_module(module)
    gc.freeze()
    bench = socket(fileno=descriptor)
    while (received := recv_fds(bench, 32, 1))[0]:
        message, lines, *_ = received
        if not lines:
            bench.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(int(message), 0)[1]))
        elif worker := os.fork():
            os.close(lines[0])
            bench.sendall(b"%d" % worker)
        else:
            os.setpgid(0, 0)
            bench.close()
            os.set_inheritable(lines[0], False)
            work(socket(fileno=lines[0]), adapter)


def once(adapter: dict[str, Any], operation: str, *paths: str) -> int:
    place, *files = map(Path, paths)
    answer = getattr(load(adapter)(place), operation)(*files)
    print(answer if isinstance(answer, str) else json.dumps(answer, default=str))
    return REFUSED if answer == "refused" else 0


def versions(*modules: str) -> dict[str, str]:
    import platform
    from importlib import metadata

    homes = metadata.packages_distributions()
    found = {name: metadata.version(name) for module in modules for name in homes.get(module, ())}
    if "sqlite3" in modules:
        found["sqlite"] = import_module("sqlite3").sqlite_version
    return {"python": platform.python_version(), **found}


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(json.loads(sys.argv[2]), int(sys.argv[3]))
    elif sys.argv[1] == "once":
        sys.exit(once(json.loads(sys.argv[2]), *sys.argv[3:]))
    else:
        print(json.dumps(versions(*sys.argv[2:])))
