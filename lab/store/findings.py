"""What a supplier stated, what was measured and what was concluded. These enter the ledger, so none holds a cell."""

from datetime import date
from typing import Literal

from msgspec import Struct

Action = Literal["pass", "note", "hold", "reject"]


class Control(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A supplier's statement about one delivery."""

    records: int | None = None
    total: str | None = None
    sha256: str | None = None
    business_date: date | None = None
    sequence: int | None = None
    file: str | None = None
    supplier_id: str | None = None
    pages: int | None = None
    snapshot: str | None = None
    first_date: date | None = None  # with `last_date`, the days that a window is the whole truth for
    last_date: date | None = None


class Check(Struct, frozen=True, omit_defaults=True, gc=False):
    """One rule's verdict on one collection, with both sides of the comparison."""

    rule: str
    action: Action
    message: str = ""
    found: str | None = None
    expected: str | None = None


def verdict(rule: str, passed: bool, message: str, found: object, expected: object, action: Action = "hold") -> Check:
    """A check that calls for `action` unless it passed. Both sides are kept either way."""
    return Check(rule, "pass" if passed else action, "" if passed else message, str(found), str(expected))


class ColumnMeasure(Struct, frozen=True, omit_defaults=True, gc=False):
    """Counts over one column's valid records. `zeros` is None where the column is not a number."""

    nulls: int = 0
    zeros: int | None = None
    absent: bool = False  # the file lacks this optional column
    inferred: str | None = None  # the decimal mark or date order that its cells called for, where none was declared


class Measurements(Struct, frozen=True, omit_defaults=True, gc=False):
    """A whole collection in figures. `total` is the exact sum of the summed column over valid records."""

    records: int = 0
    invalid: int = 0
    total: str | None = None
    columns: dict[str, ColumnMeasure] = {}
    respelled: bool = False  # the first edition of the reading rules may have given some record other values
    currency: str | None = None  # a digest of the currency sign or code in the summed column's cells, if they have one
    title: str | None = None  # a digest of the rows above the header, if there are any
    opening: str | None = None  # a digest of the oldest row, if its amount is its own running balance
