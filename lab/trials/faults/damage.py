"""Faults that need no system call held: harm to stored files, and a telemetry collector that is down."""

import re
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

SLACK = "in a database, where it may lie unused"


def regular_files(place: Path) -> list[Path]:
    return [path for path in sorted(place.rglob("*")) if path.is_file() and not path.is_symlink()]


def stored(place: Path) -> dict[str, list[Path]]:
    """Files by suffix, for a subject that does not name its kinds of file."""
    kinds: dict[str, list[Path]] = {}
    for path in regular_files(place):
        if path.stat().st_size:
            kinds.setdefault(path.suffix[1:] if path.suffix[1:].isalpha() else "other", []).append(path)
    return kinds


def flip(paths: list[Path], chance: Random) -> str | None:
    """Flip one bit, and say which. Zero bytes are passed over, since a small database is mostly padding."""
    if not (paths := [path for path in paths if path.is_file() and any(path.read_bytes())]):
        return None
    path = chance.choice(paths)
    content = bytearray(path.read_bytes())
    slack = content.startswith(b"SQLite format")
    while not content[offset := chance.randrange(len(content))]:
        pass
    content[offset] ^= 1 << (bit := chance.randrange(8))
    _overwrite(path, content)
    return f"bit {bit} of byte {offset}" + f", {SLACK}" * slack


def tamper(place: Path, delivered: bytes, amount: object) -> str | None:
    """Change a digit of this amount in each retained copy of a delivery, so that it still reads as a good file."""
    copies = [path for path in regular_files(place) if path.read_bytes() == delivered]
    found = re.search(rb"(?<![^,;\t|\"-])%s\b" % re.escape(str(amount).lstrip("-")).encode(), delivered)
    if not copies or not found:
        return None
    at = found.start()
    for path in copies:
        _overwrite(path, delivered[:at] + (b"8" if found[0].startswith(b"9") else b"9") + delivered[at + 1 :])
    return "an amount changed in the retained file"


def _overwrite(path: Path, content: bytes | bytearray) -> None:
    path.chmod(0o600)
    path.write_bytes(content)


class DeadCollector:
    """A loopback port of our own, which hangs up on callers or leaves them waiting."""

    def __init__(self, *, stalls: bool) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.called = threading.Event()
        address = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": address,
            "OPENLINEAGE_URL": address,
            "no_proxy": "127.0.0.1",
            "OTEL_BSP_SCHEDULE_DELAY": "5",
        }
        threading.Thread(target=self._listen, args=(stalls,), daemon=True).start()

    def _listen(self, stalls: bool) -> None:
        with ExitStack() as waiting, suppress(OSError):
            while True:
                caller = waiting.enter_context(self.listener.accept()[0])
                self.called.set()
                if not stalls:
                    caller.close()

    def close(self) -> None:
        with self.listener, suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)  # wakes the thread from accept
