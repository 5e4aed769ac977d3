"""The feed contract: what a delivery must look like, how it is totalled and when it is refused."""

from datetime import time
from typing import Any, Literal

from msgspec import Struct, field


class Section(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Trailer(Section):
    total: str | None = None
    count: str | None = None
    required: bool = True


class Unpivot(Section):
    """A column-per-thing file: each undeclared header becomes a value of `names`, and its cell one of `values`."""

    names: str
    values: str


class File(Section):
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    trailer: Trailer | None = None
    unpivot: Unpivot | None = None


class Reference(Section):
    """A value must be in `column` of another feed's current records that match `where`, when it is applied."""

    feed: str
    column: str
    where: dict[str, str | int | bool] = {}


class Column(Section):
    type: Literal["text", "integer", "decimal", "date", "timestamp", "boolean", "float"]
    header: str | list[str] | None = None
    required: bool = True
    null: list[str] = []
    scale: int | None = None
    min: Any = None
    max: Any = None
    one_of: list[Any] | None = None
    pattern: str | None = None
    references: Reference | None = None


class Period(Section):
    column: str
    every: Literal["day", "month", "quarter", "year"]


class Totals(Section):
    sum: str
    by: list[str] = []
    period: Period | None = None


class Group(Section):
    """Records that share `by` are applied together or not at all; with `balance`, that column must sum to zero."""

    by: list[str]
    balance: str | None = None


class Policy(Section):
    max_invalid: int | str = 0
    on_breach: Literal["reject", "hold"] = "reject"
    records: tuple[int, int] | None = None
    overlap: Literal["hold", "duplicate", "new"] = "hold"
    on_failure: Literal["reject", "incomplete", "keep"] = "reject"
    late: Literal["apply", "hold", "reject"] | None = None
    required_keys: dict[str, list[Any]] = {}


class Calendar(Section):
    every: Literal["day", "business_day", "week", "month"] = "business_day"
    due: time = time(23, 59)
    holidays: str | None = None
    effective: str | None = None


class Transform(Section):
    """Python source that defines `transform(records)`. Loading a contract turns `file` into `source`."""

    source: str | None = None
    file: str | None = None


class Contract(Section):
    name: str
    columns: dict[str, Column]
    mode: Literal["events", "replace"] = "events"
    key: list[str] = []
    timezone: str = "UTC"
    file: File = field(default_factory=File)
    totals: Totals | None = None
    policy: Policy = field(default_factory=Policy)
    rules: dict[str, str] = {}
    groups: list[Group] = []
    calendar: Calendar | None = None
    transform: Transform | None = None
