"""Any command line as a subject. A TOML file gives each operation as a list of words; no shell reads them."""

import json
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from lab.errors import LabError


class Commands(msgspec.Struct, forbid_unknown_fields=True):
    """`{place}` and `{file}` in a word are replaced. Commands run in the folder of the TOML file."""

    promises: tuple[str, ...]
    deliver: list[str]
    read: list[str]
    replay: list[str] | None = None
    withdraw: list[str] | None = None
    refused_status: int = 65  # EX_DATAERR; 1 would make a crash look like a refusal


def from_file(path: Path) -> type:
    try:
        commands = msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8")), Commands)
    except (OSError, ValueError) as error:
        raise LabError(f"{path}: {error}") from None
    folder = path.absolute().parent

    def execute(words: list[str], place: Path, file: Path | None = None) -> str | None:
        """What the command printed, or None if it refused."""
        words = [word.replace("{place}", str(place)).replace("{file}", str(file)) for word in words]
        # The open descriptors tell the bench when a killed command is gone. An ignored SIGXFSZ makes a quota an error.
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, close_fds=False, restore_signals=False)
        if done.returncode not in (0, commands.refused_status):
            raise LabError(f"exit status {done.returncode}: {''.join(done.stderr.strip().splitlines()[-1:])}")
        return None if done.returncode else done.stdout

    def operation(words: list[str], success: str) -> Any:
        return lambda self, file=None: "refused" if execute(words, self.place, file) is None else success

    class Command:
        promises = commands.promises
        deliver = operation(commands.deliver, "applied")

        def __init__(self, place: Path) -> None:
            self.place = place

        def read(self) -> Any:
            return json.loads(execute(commands.read, self.place) or "")

    for name in ("replay", "withdraw"):
        if words := getattr(commands, name):
            setattr(Command, name, operation(words, "done"))
    return Command
