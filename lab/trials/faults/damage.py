"""Harm done to stored files while the subject is at rest. Each function says what it did, or None if it could not."""

from pathlib import Path
from random import Random

from lab.trials.faults.workload import HEADER

SLACK = "in a database, where it may lie unused"


def stored(place: Path) -> dict[str, list[Path]]:
    """Files by suffix, for a subject that does not name its kinds of file."""
    kinds: dict[str, list[Path]] = {}
    for path in sorted(place.rglob("*")):
        if path.is_file():
            kinds.setdefault(path.suffix[1:] or "other", []).append(path)
    return kinds


def flip(paths: list[Path], chance: Random) -> str | None:
    """Flip one bit. Zero bytes are passed over, since a small database is mostly padding."""
    if not (paths := [path for path in paths if any(path.read_bytes())]):
        return None
    path = chance.choice(paths)
    content = bytearray(path.read_bytes())
    slack = content.startswith(b"SQLite format")
    while not content[offset := chance.randrange(len(content))]:
        pass
    content[offset] ^= 1 << (bit := chance.randrange(8))
    _overwrite(path, content)
    return f"bit {bit} of byte {offset}" + f", {SLACK}" * slack


def tamper(place: Path, delivered: str) -> str | None:
    """Change an amount in each retained copy of a delivery, so that it still reads as a good file."""
    copies = [path for path in place.rglob("*") if path.is_file() and path.read_bytes() == delivered.encode()]
    event_id, account, rest = delivered.removeprefix(HEADER).split(",", 2)
    for path in copies:
        _overwrite(path, f"{HEADER}{event_id},{account},{'8' if rest[0] == '9' else '9'}{rest[1:]}".encode())
    return "an amount changed in the retained file" if copies else None


def _overwrite(path: Path, content: bytes | bytearray) -> None:
    path.chmod(0o600)
    path.write_bytes(content)
