"""What a feed contract can say: what a delivery must look like, how it is totalled and when it is refused."""

import math
import unicodedata
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from lab import zones

EXACT = ("integer", "decimal")
NUMERIC = (*EXACT, "float")
TEMPORAL = ("date", "timestamp")
DIGITS = 28  # of the 38 that a decimal has, so ten billion records can be summed without overflow
MAX_COLUMNS = 4096
MAX_SCALE = 18
EDITION = 3  # the latest of the rules for reading a file; see `Terms.edition`
EVERY_SHEET = "*"  # which no sheet can be called
COUNTED_TIMES = ("epoch", "epoch_ms", "epoch_us", "epoch_ns", "spreadsheet")  # formats in which a time is a number

Names = Annotated[list[str], Meta(min_length=1)]
Values = Annotated[list[Any], Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Header = str | Annotated[int, Meta(ge=1, le=MAX_COLUMNS)] | Names  # a name, a position from 1, or alternative names


class Section(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Trailer(Section, frozen=True):
    total: str | None = None
    count: str | None = None
    required: bool = True


class Unpivot(Section, frozen=True):
    """A column-per-thing file: each undeclared header becomes a value of `names`, and its cell one of `values`."""

    names: str
    values: str


class Balance(Section, frozen=True):
    """A column of the file that has the running balance `of` a declared one. It is checked, and is in no record."""

    header: Header
    of: str


class File(Section, frozen=True):
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    trailer: Trailer | None = None
    unpivot: Unpivot | None = None
    sheet: str | None = None
    header_rows: Annotated[int, Meta(ge=0, le=10)] = 1
    skip_rows: list[str] = []
    min_fields: Annotated[int, Meta(ge=1)] | None = None
    language: str | None = None
    balance: Balance | None = None
    repeated_hour: Literal["earlier", "later"] | None = None


class Reference(Section, frozen=True):
    """A value must be in `column` of another feed's current records that match `where`, when it is applied."""

    feed: str
    column: str
    where: dict[str, str | int | bool] = {}


class Sign(Section, frozen=True):
    """Marks that say which way an amount goes: in the column `header`, or else beside the number. "" is no mark."""

    negative: Names
    positive: list[str] = field(default_factory=lambda: [""])
    header: Header | None = None


class Column(Section, frozen=True):
    """Once parsed, `min`, `max` and `one_of` hold JSON values: exact decimals, dates and times are strings."""

    type: Literal["text", "integer", "decimal", "date", "timestamp", "boolean", "float"]
    header: Header | None = None
    required: bool = True
    null: list[str] = []
    scale: Annotated[int, Meta(ge=0, le=MAX_SCALE)] | None = None
    min: Any = None
    max: Any = None
    one_of: Values | None = None
    pattern: str | None = None
    references: Reference | None = None
    minus: Header | None = None
    plus: Header | None = None
    sign: Sign | None = None
    format: str | None = None

    @property
    def second_header(self) -> Header | None:
        """Of the file's column that completes this one's value, if any does."""
        return self.minus or self.plus or (self.sign.header if self.sign else None)


class ColumnSource(NamedTuple):
    """A column of the file that the declared `column` reads. It is found by `position`, from 0, or by `names`."""

    column: str
    names: list[str]
    position: int | None = None


def second(name: str) -> str:
    """What the cells are called that complete a column: its other side, or its sign marks."""
    return f"_second_{name}"


class Period(Section, frozen=True):
    column: str
    every: Literal["day", "month", "quarter", "year"]


class Totals(Section, frozen=True):
    sum: str
    by: list[str] = []
    period: Period | None = None


class Group(Section, frozen=True):
    """Records that share `by` are applied together or not at all; with `balance`, that column must sum to zero."""

    by: Names
    balance: str | None = None


class Delete(Section, frozen=True):
    """A record with one of these `values` in `column` deletes its key. Once parsed, they are JSON values."""

    column: str
    values: Values


class ChangesSection(Section, frozen=True):
    order: str | None = None
    delete: Delete | None = None


class WindowSection(Section, frozen=True):
    column: str


class Policy(Section, frozen=True):
    max_invalid: Count | str = 0
    on_breach: Literal["reject", "hold"] = "reject"
    records: tuple[Count, Count] | None = None
    overlap: Literal["hold", "duplicate", "new"] = "hold"
    on_failure: Literal["reject", "incomplete", "keep"] = "reject"
    late: Literal["apply", "hold", "reject"] | None = None
    required_keys: dict[str, list[Any]] = {}
    not_all_null: list[str] = []
    control: bool = False
    may_lack: list[str] = []


class Calendar(Section, frozen=True):
    every: Literal["day", "business_day", "week", "month"] = "business_day"
    due: time = time(23, 59)
    holidays: str | None = None
    effective: str | None = None
    lag: Annotated[int, Meta(ge=0, le=366)] = 0


class Transform(Section, frozen=True):
    """Python source that defines `transform(records)`. Loading a contract turns `file` into `source`."""

    source: str | None = None
    file: str | None = None


class Terms(Section, frozen=True):
    """All that a contract says. `Contract` adds the ways to get one that is known to make sense.

    `edition` is not the author's to set. A store's contracts keep the one that they were retained with, so that an
    artifact always gives the records that it gave then, whatever later releases would make of its cells.
    """

    name: str
    columns: dict[str, Column]
    mode: Literal["events", "replace", "changes", "window"] = "events"
    key: list[str] = []
    timezone: str = "UTC"
    file: File = field(default_factory=File)
    totals: Totals | None = None
    policy: Policy = field(default_factory=Policy)
    rules: dict[str, str] = {}
    groups: list[Group] = []
    calendar: Calendar | None = None
    transform: Transform | None = None
    changes: ChangesSection = field(default_factory=ChangesSection)
    window: WindowSection | None = None
    edition: int = 2

    def encode(self) -> bytes:
        """Canonical JSON: layout, comments and spelled-out defaults make no difference; the columns' order does."""
        said = {key: value for key, value in _without_defaults(self).items() if key != "edition"}
        return msgspec.json.encode(said | ({"edition": self.edition} if self.edition > 1 else {}))

    @property
    def latest_edition(self) -> int:
        """The third edition changed only serial dates. Other contracts stay in the second, and so encode as before."""
        return EDITION if any(column.format == "spreadsheet" for column in self.columns.values()) else 2

    def sources(self) -> dict[str, ColumnSource]:
        """The columns that are sought in a file, under the names that their cells go by."""
        unpivot, sources = self.file.unpivot, {}
        for name, column in self.columns.items():
            if unpivot and name in (unpivot.names, unpivot.values):
                continue
            for cells, header in ((name, column.header or name), (second(name), column.second_header)):
                if isinstance(header, int):
                    sources[cells] = ColumnSource(name, [], header - 1)
                elif header:
                    sources[cells] = ColumnSource(name, [header] if isinstance(header, str) else header)
        return sources

    def summed(self) -> str | None:
        """The declared column that a supplier's total refers to."""
        if self.totals and self.totals.sum in self.columns and self.columns[self.totals.sum].type in EXACT:
            return self.totals.sum
        return self.file.trailer.total if self.file.trailer else None


_fields = cache(msgspec.structs.fields)  # which evaluates a class's annotations at each call


def _without_defaults(value: Any) -> Any:
    """msgspec omits a default only if it is the very same object, and a string that was parsed is not."""
    if isinstance(value, Section):
        given = ((field, getattr(value, field.name)) for field in _fields(type(value)))
        return {field.name: _without_defaults(item) for field, item in given if not _is_default(field, item)}
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    return [_without_defaults(item) for item in value] if isinstance(value, list) else value


def _is_default(field: msgspec.structs.FieldInfo, value: Any) -> bool:
    return bool(value == (field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()))


def fold(header: str) -> str:
    """What two spellings of one header share."""
    return " ".join(unicodedata.normalize("NFKC", header).casefold().split())


def typed(value: Any, column: Column, timezone: str) -> Any:
    """A value written in a contract, as its column's type. Raises ValueError or ArithmeticError if it is none."""
    text = str(value)
    match column.type:
        case "text" if isinstance(value, str):
            return value
        case "boolean" if isinstance(value, bool):
            return value
        case "integer" if -(2**63) <= Decimal(text) < 2**63 and Decimal(text) % 1 == 0:
            return int(Decimal(text))
        case "decimal":
            number = Decimal(text).quantize(Decimal(10) ** -(column.scale or 0), context=Context(prec=DIGITS))
            if number == Decimal(text):
                return number
        case "float" if math.isfinite(float(text)):
            return float(text)
        case "date":
            return date.fromisoformat(text)
        case "timestamp":
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or zones.zone(timezone)).astimezone(UTC)
    raise ValueError(text)


def spelled(value: Any) -> Any:
    """A typed value in the one form that survives JSON."""
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.isoformat() if isinstance(value, date) else value
