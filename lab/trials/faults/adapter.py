"""How a subject's name becomes something to run: a class or some commands, and the Python that hosts them."""

import hashlib
import json
import os
import pwd
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, NamedTuple

import msgspec

from lab import notebooks
from lab.errors import LabError
from lab.trials.faults import host
from lab.trials.faults.schedule import FAMILIES, FAULTS, OF_SERVERS, OPERATIONS, Schedule

SHIPPED = {
    "lab": "lab.trials.subjects.ours:Ours",
    "lab-tiny": "lab.trials.subjects.ours:OursTiny",
    "duckdb": "lab.notebooks.duckdb_plain:PlainDuckDB",
    "sqlite": "lab.notebooks.sqlite_rows:SqliteRows",
    "dlt": "lab.notebooks.dlt_merge:DltMerge",
    "delta": "lab.notebooks.delta_merge:DeltaMerge",
    "iceberg": "lab.notebooks.iceberg_upsert:IcebergUpsert",
    "sqlite-utils": "lab.notebooks.sqlite_utils_insert:SqliteUtilsInsert",
}
BROKEN = "lab.notebooks.broken"
PEERS_EXTRA = {"dlt": "dlt", "delta": "deltalake", "iceberg": "pyiceberg", "sqlite-utils": "sqlite_utils"}
FORMS = (
    f"{', '.join(SHIPPED)}, broken/NAME, FILE.toml, FILE.py:CLASS, MODULE:CLASS, or command/ and any of those classes"
)
AS_COMMAND = "command/"
MUTANT = "without/"  # without/SAFEGUARD/SUBJECT: the bench ignores one of the subject's syncs or locks
# The operations that a command can offer, with the words that a class is given when it runs as one.
COMMANDS = {
    **{name: ["{place}"] for name in ("read", "replay", "recover", "export", "sweep", "audit")},
    **{name: ["{place}", "{file}"] for name in ("deliver", "submit", "release", "discard", "withdraw", "purge")},
    "publish": ["{place}", "{file}"],
    "supersede": ["{place}", "{file}", "{old}"],
}
MAX_SOURCE_BYTES = 200_000


class ServerSettings(msgspec.Struct, forbid_unknown_fields=True):
    start: Annotated[list[str], msgspec.Meta(min_length=1)]
    ready: list[str] = []
    user: str = ""  # who runs it in place of root
    in_memory: bool = False  # an emulator that keeps nothing on disk, and so is never killed

    def account(self) -> dict[str, Any]:
        """As `subprocess` takes it."""
        if not self.user or os.getuid() != 0:
            return {}
        try:
            entry = pwd.getpwnam(self.user)
        except KeyError:
            raise ValueError(f"there is no user {self.user}") from None
        return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}


def port_name(server: str) -> str:
    return f"{server}_port" if server else "port"


class Adapter(msgspec.Struct, forbid_unknown_fields=True):
    """A subject's TOML file, or what its name stands for. Paths and commands start from `folder`."""

    folder: str
    target: str = ""  # a class
    python: str = sys.executable
    commands: dict[str, Annotated[list[str], msgspec.Meta(min_length=1)]] = {}
    promises: list[str] = []
    refused_status: int = host.REFUSED
    patience: Annotated[float, msgspec.Meta(gt=0)] = 20  # seconds for which an operation may do nothing but wait
    prepare: list[str] = []  # a command that fills the place of which each trial gets a copy
    versions: list[str] = []  # a command that prints the versions of what the subject uses
    without: str = ""  # for a mutant
    servers: dict[str, ServerSettings] = {}  # by name; a lone [server] has none

    def owner(self) -> dict[str, Any]:
        """Who runs `prepare`, and owns the place."""
        return next(filter(None, (server.account() for server in self.servers.values())), {})

    def hosting(self, *words: str) -> list[str]:
        """The command that runs the host. By `-c`, so that the host's folder does not hide the subject's modules."""
        return [self.python, "-c", f"import runpy; runpy.run_path({host.__file__!r}, run_name='__main__')", *words]

    def words(self, operation: str, paths: Mapping[str, Path]) -> list[str]:
        """The command that does an operation, to be started in `folder`."""
        return host.filled(self.commands[operation], paths)

    def run(self, words: list[str], **user: Any) -> str:
        """What a command prints, outside any trial."""
        with TemporaryFile() as printed:  # a pipe would make us wait for what it leaves in the background
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed}
            status = subprocess.call(words, cwd=self.folder, **streams, **user)
            printed.seek(0)
            text = printed.read().decode(errors="replace")
        if status:
            raise LabError(f"{words[0]} ended with exit status {status}: {text.strip()[-300:]}{self.advice(text)}")
        return text

    def advice(self, complaint: str) -> str:
        may_refuse_root = self.servers and os.getuid() == 0 and not self.owner() and "root" in complaint
        return ' If it refuses root, give the server a `user`, such as "nobody".' if may_refuse_root else ""

    def as_command(self) -> "Adapter":
        """The same class, with a process of its own for each operation."""
        once = self.hosting("once", msgspec.json.encode(self).decode())
        commands = {operation: [*once, operation, *words] for operation, words in COMMANDS.items()}
        return msgspec.structs.replace(self, commands=commands) if self.target else self


class Description(NamedTuple):
    promises: tuple[str, ...]
    operations: frozenset[str]
    sources: tuple[str, ...]  # the files of its class
    has_servers: bool = False

    def lacks(self, schedule: Schedule) -> str | None:
        for action in schedule.actions:
            if action.operation not in {*self.operations, "wake", "damage", "flush"}:
                return f"it has no {action.operation}"
            if FAULTS.get(action.fault) in OF_SERVERS and not self.has_servers:
                return "its file has no [server]"
            if action.fault.endswith("telemetry") and "telemetry" not in self.promises:
                return "it says nothing of telemetry"
        return None


def missing(name: str) -> str | None:
    """Why a shipped subject cannot run here, if it cannot."""
    module = PEERS_EXTRA.get(name)
    return f"{module} is not installed" if module and not find_spec(module) else None


def resolve(name: str) -> Adapter:
    here = str(Path.cwd())
    if reason := missing(name):
        raise LabError(f"{reason}; it comes with the `peers` extra")
    if name in SHIPPED:
        return Adapter(here, SHIPPED[name])
    if name.startswith(MUTANT):
        safeguard, _, subject = name.removeprefix(MUTANT).partition("/")
        return msgspec.structs.replace(resolve(subject), without=safeguard)
    if file := _file_of(name):
        return _from_file(file, name.rpartition(".toml")[2].removeprefix(":"))
    if name.startswith(AS_COMMAND):
        return resolve(name.removeprefix(AS_COMMAND)).as_command()
    if ":" in name:
        return Adapter(here, name)
    if name.startswith("broken/"):
        return Adapter(here, f"{BROKEN}:{import_module(BROKEN).named(name).__name__}")
    raise LabError(f"expected one of {FORMS}; found {name!r}")


def _file_of(name: str) -> Path | None:
    if not (found := re.fullmatch(r"(shipped/)?(.*\.toml)(:\w+)?", name)):
        return None
    return notebooks.FOLDER / found[2] if found[1] else Path(found[2])


def _from_file(path: Path, member: str) -> Adapter:
    """A `member` is another class of the module that the file names."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        target = settings.pop("class", "")
        commands = {name: settings.pop(name) for name in COMMANDS if name in settings}
        if bool(target) == bool(commands) or bool(target) == ("promises" in settings):
            raise ValueError("give either `promises` with the commands `deliver` and `read`, or a `class`")
        if member and not target:
            raise ValueError(f"it names no `class`, so it has no {member}")
        target = f"{target.rpartition(':')[0]}:{member}" if member else target
        folder, servers = path.absolute().parent, msgspec.convert(settings.pop("server", {}), dict[str, Any])
        are_named = all(isinstance(value, dict) for value in servers.values())
        settings["servers"] = servers if are_named else {"": servers}
        adapter = msgspec.convert(settings | {"folder": str(folder), "target": target, "commands": commands}, Adapter)
        adapter.python = _program(adapter.python, folder)
        for words in filter(None, [*commands.values(), adapter.prepare, adapter.versions]):
            _program(words[0], folder)
        for name, server in adapter.servers.items():
            server.account()
            for words in filter(None, [server.start, server.ready]):
                _program(words[0], folder)
            if (port := f"{{{port_name(name)}}}") not in " ".join(server.start):
                raise ValueError(f"a server's `start` must tell it to listen on {port}")
    except (OSError, ValueError) as error:
        raise LabError(f"{path}: {error}") from None
    return adapter


def _program(word: str, folder: Path) -> str:
    if not (found := shutil.which(str(folder / word) if "/" in word else word)):
        raise ValueError(f"there is no program {word}")
    return found


def described(answer: dict[str, Any], adapter: Adapter) -> Description:
    """What a worker said of its subject, checked."""
    if absent := [member for member in ("promises", "deliver", "read") if member not in answer["members"]]:
        raise LabError(f"it has no {absent[0]}")
    if unknown := [promise for promise in answer["promises"] if promise not in FAMILIES]:
        raise LabError(f"it promises {unknown[0]!r}, which is none of {', '.join(FAMILIES)}")
    operations = frozenset(answer["members"]) & {*OPERATIONS, "recall", "files"}
    return Description(tuple(answer["promises"]), operations, tuple(answer["sources"]), bool(adapter.servers))


def provenance(name: str, description: Description) -> list[dict[str, str | None]]:
    """A row for each file of the subject's code, and for each package that its Python files import."""
    adapter = resolve(name.removeprefix(AS_COMMAND))
    folder, python = Path(adapter.folder), adapter.python
    files = [*map(Path, description.sources), *filter(None, [_file_of(name)])]
    starts = [server.start for server in adapter.servers.values()]
    for program, *words in filter(None, [adapter.prepare, *starts, *adapter.commands.values()]):
        program = _program(program, folder)
        files += [Path(program), *(folder / word for word in words if "\n" not in word and len(word) < 200)]
        python = program if Path(program).name.startswith("python") else python
    rows: list[dict[str, str | None]] = []
    imported: set[str] = set()
    for file in dict.fromkeys(file for file in files if file.is_file()):
        content = file.read_bytes()
        is_text = len(content) <= MAX_SOURCE_BYTES and b"\0" not in content
        text = content.decode(errors="replace") if is_text else None
        rows.append({"kind": "file", "name": file.name, "version": hashlib.sha256(content).hexdigest(), "code": text})
        for names in re.findall(r"(?m)^\s*(?:from|import) +([\w.]+(?:, *[\w.]+)*)", text or ""):
            imported |= {module.strip().partition(".")[0] for module in names.split(",")}
    asking = msgspec.structs.replace(adapter, python=python).hosting("versions", *sorted(imported))
    versions = json.loads(subprocess.run(asking, capture_output=True, check=True).stdout) if imported else {}
    if adapter.versions:
        versions[Path(adapter.versions[0]).name] = adapter.run(adapter.versions).strip()
    rows += [{"kind": "package", "name": package, "version": versions[package], "code": None} for package in versions]
    return [{"subject": name} | row for row in rows]
