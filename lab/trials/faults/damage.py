"""Harm done to stored files while the subject is at rest. Each function says what it did, or None if it could not."""

import re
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
    """Flip one bit. Zero bytes are passed over, since a small database is mostly padding."""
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
