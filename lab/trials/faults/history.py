"""What happened in one trial, in the order the bench saw it. A history holds observations and no verdict.

Thousands of histories hold the same few deliveries and outputs, so each of those is kept once, and known by its digest.
"""

import hashlib
import shlex
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, cast
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from lab.trials.faults.schedule import CORPUS, Schedule, Supply, parse, sent_as

Id: TypeAlias = int | str
Amount: TypeAlias = int | Decimal
Event: TypeAlias = tuple[Id, str, Amount]  # with its account in the middle
ARRIVAL = "is over: the request arrives"  # the second `fault` of a delay


def as_id(value: object) -> Id:
    """5 and "5" are one id, and "005" another. The parts of a compound key are joined."""
    if type(value) is int:
        return value
    text = as_text(value)
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 21 and str(int(text)) == text else text


def as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return "|".join(map(as_text, value))
    return "" if value is None else str(value)


def as_amount(value: object) -> Amount:
    if type(value) is int:
        return value
    amount = Decimal(0 if value is None else str(value))
    return int(amount) if amount == int(amount) else Decimal(format(amount, "f").rstrip("0"))


class Shared(Struct, eq=False, omit_defaults=True, forbid_unknown_fields=True, dict=True, weakref=True):
    """A large value that never changes. Equal ones are the same object once they have been through `shared`."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:20]

    def shared(self) -> Self:
        return cast(Self, _shared.setdefault(self.digest, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (type(self), msgspec.json.encode(self))


def _unpacked(kind: type[Shared], json: str | bytes) -> Shared:
    return msgspec.json.decode(json, type=kind).shared()


_shared: WeakValueDictionary[str, Shared] = WeakValueDictionary()


class Workload(Shared):
    """What each delivery holds, by its name in a schedule."""

    events: dict[str, list[Event] | None]  # None if a record is invalid
    doubted: list[str] = []  # those that disagree with their control files
    suffix: str = ".csv"

    def name(self, file: str) -> str:
        return sent_as(file + self.suffix)


class Output(Shared):
    """One output version, publication, export or calculation, as a subject reports it. None: it cannot tell."""

    events: list[Event]
    totals: dict[str, Amount] | None = None
    receipts: list[tuple[Id, str | None, int | None]] | None = None  # event, file, record
    rule: str | None = None  # not checked

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Output":
        """From a subject's own spelling and order."""
        exact = {"events": _ordered((as_id(i), as_text(by), as_amount(n)) for i, by, n in given["events"])}
        if given.get("receipts") is not None:
            exact["receipts"] = _ordered((as_id(id), file, record) for id, file, record in given["receipts"])
        totals = given.get("totals") and {name: as_amount(total) for name, total in sorted(given["totals"].items())}
        return msgspec.convert(given | exact | {"totals": totals}, cls, strict=False)


def _ordered(rows: Iterable[tuple[Any, ...]]) -> list[Any]:
    return sorted(rows, key=lambda row: (isinstance(row[0], str), row[0]))


class Observed(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Readout(Observed, frozen=True):
    """A reading: everything that a subject can say about itself at one moment."""

    versions: dict[str, Output]
    publications: list[Output] = []
    exports: list[Output] = []
    calculations: list[Output] = []
    attempts: list[str] | None = None  # the file of each
    repeats: list[tuple[str, int]] | None = None  # a file, and how many records one delivery of it repeated
    refused: list[str] | None = None
    retained: list[str] | None = None  # the files whose bytes are stored
    mark: int | None = None  # names this moment, for `recall`

    @classmethod
    def of(cls, given: Any, output: Callable[[Any], Output] = Output.of) -> "Readout":
        """Raises ValueError if what is given is no reading."""
        try:
            listed = "publications", "exports", "calculations"
            lists = {name: list(map(output, given.get(name, ()))) for name in listed}
            versions = {name: output(version) for name, version in given["versions"].items()}
            return msgspec.convert(given | lists | {"versions": versions}, cls, strict=False)
        except KeyError as error:
            raise ValueError(f"it lacks {error}") from None
        except (TypeError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"a field has the wrong shape ({error})") from None


class Happening(Observed, frozen=True):
    """`action` indexes the schedule; one past its end is the closing reading.

    An operation has a `start`, then a `reply`, an `error` or a `death`. A `fault` is written when one really fires,
    `blind` when the bench could not see all that the subject did, and `doubt` when it could not keep to the schedule.
    """

    action: int
    kind: Literal["start", "fault", "reply", "error", "death", "reading", "unreadable", "recalled", "blind", "doubt"]
    text: str = ""
    point: int | None = None
    worked: int = 0  # how often the operation had begun to interpret a file
    unguarded: bool = False  # a reader that failed without having asked for a lock, and so was not turned away
    reading: Readout | None = None
    requests: list[str] = []  # the first words of each that the operation has sent so far


class History(Observed, frozen=True):
    subject: str
    origin: str
    schedule: str
    seed: int
    promises: list[str]
    workload: Workload
    entries: list[Happening]
    supply: Supply = CORPUS
    shrunk: "History | None" = None  # of a failure: the same failure, less the faults that it did not need
    causes: list[str] = []  # of a failure after an outage: the losses that it needs

    @property
    def planned(self) -> Schedule:
        return parse(self.schedule, self.seed, self.origin, self.supply)

    @property
    def command(self) -> str:
        return shlex.join(["lab", "trial", self.subject, self.schedule, "--seed", str(self.seed), *self.supply.options])


class Archive:
    """Turns histories into small JSON and back. `contents` gathers the JSON of what they share, by digest."""

    def __init__(self, contents: dict[str, str] | None = None) -> None:
        self.contents = contents or {}
        self._opened: dict[str, Any] = {}

    def save(self, value: Any) -> Any:
        """A history, or any part of one, with a digest in place of each shared value."""
        if isinstance(value, Shared):
            return self._keep(value)
        if isinstance(value, Observed):
            return msgspec.structs.replace(value, **self.save(msgspec.structs.asdict(value)))
        if isinstance(value, dict):
            return {name: self.save(part) for name, part in value.items()}
        return list(map(self.save, value)) if isinstance(value, list) else value

    def load(self, saved: dict[str, Any]) -> History:
        def entry(given: dict[str, Any]) -> dict[str, Any]:
            reading = given.get("reading") and Readout.of(given["reading"], lambda key: self._open(key, Output))
            return given | {"reading": reading}

        whole = {
            "workload": self._open(saved["workload"], Workload),
            "entries": list(map(entry, saved["entries"])),
            "shrunk": self.load(saved["shrunk"]) if saved.get("shrunk") else None,
        }
        return msgspec.convert(saved | whole, History)

    def _keep(self, value: Shared) -> str:
        if value.digest not in self.contents:
            self.contents[value.digest] = msgspec.json.encode(value).decode()
        return value.digest

    def _open(self, digest: str, kind: type[Shared]) -> Any:
        if digest not in self._opened:
            self._opened[digest] = _unpacked(kind, self.contents[digest])
        return self._opened[digest]
