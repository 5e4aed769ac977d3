"""What a well-typed value must also satisfy, and the problems of the records that fail."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from lab.errors import ContractError
from lab.expressions import exact
from lab.feeds.terms import Terms, typed
from lab.feeds.values import schema
from lab.store.findings import Check

PROBLEMS = pl.Schema(
    {"record": pl.Int64, "line": pl.Int64} | dict.fromkeys(("column", "rule", "value", "message"), pl.String)
)
MAX_PROBLEMS = 200_000
MAX_VALUE_CHARS = 1000


class Problems:
    """Keeps a file's first `MAX_PROBLEMS` problems, and counts all. They quote cells, so none enters the ledger."""

    def __init__(self) -> None:
        self._count, self._room = 0, MAX_PROBLEMS
        self._found: list[pl.DataFrame] = []
        self._failed: list[pl.Series] = []

    def add(self, found: pl.DataFrame, column: str | None = None, rule: str = "", message: str = "") -> None:
        """`found` is in file order. It has `_record`, `_line`, `value`, and whichever of the rest is not given."""
        if found.is_empty():
            return
        self._count += found.height
        self._failed.append(found["_record"].drop_nulls())
        self._found.append(
            found.head(self._room).select(
                record="_record",
                line="_line",
                column="column" if "column" in found else pl.lit(column, pl.String),
                rule=pl.lit(rule) if rule else "rule",
                value=pl.col("value").str.head(MAX_VALUE_CHARS),
                message=pl.lit(message) if message else "message",
            )
        )
        if sum(map(len, self._found)) > 2 * self._room:
            self._found = [self._first()]

    def take(self) -> tuple[pl.DataFrame, pl.Series]:
        """The problems that were added since the last call and are kept, and the numbers of all records with any."""
        if not self._found:
            return PROBLEMS.to_frame(), pl.Series(dtype=pl.Int64)
        kept, failed = self._first(), pl.concat(self._failed).unique()
        self._found, self._failed, self._room = [], [], self._room - kept.height
        return kept, failed

    def checks(self) -> Iterator[Check]:
        if self._count > MAX_PROBLEMS:
            message = f"the file has {self._count:,} problems, of which the first {MAX_PROBLEMS:,} are kept"
            yield Check("problems", "note", message, str(self._count), f"at most {MAX_PROBLEMS}")

    def _first(self) -> pl.DataFrame:
        return pl.concat(self._found).sort("line", "record", maintain_order=True, nulls_last=True).head(self._room)


@dataclass(frozen=True)
class Rule:
    """`holds` is false for a breach. Null is unknown, and breaks no rule."""

    name: str
    columns: list[str]
    holds: pl.Expr
    message: str

    def failure(self, error: Exception) -> Check:
        """polars quotes cells in its messages, so only the kind of error is kept."""
        return Check(self.name, "reject", f"the rule {self.name} failed on these records ({type(error).__name__})")


def is_delete(contract: Terms) -> pl.Expr:
    """Over typed records: whether each deletes its key. It is never null."""
    if not (delete := contract.changes.delete):
        return pl.lit(False)
    return pl.col(delete.column).is_in(typed_values(contract, delete.column, delete.values).implode()).fill_null(False)


def typed_values(contract: Terms, name: str, values: list[Any]) -> pl.Series:
    """Values that a contract gives for a column."""
    column = contract.columns[name]
    return pl.Series([typed(value, column, contract.timezone) for value in values], dtype=schema(contract)[name])


def column_rules(contract: Terms) -> Iterator[Rule]:
    types = schema(contract)
    for name, column in contract.columns.items():
        value = pl.col(name)
        if column.min is not None:
            least = pl.lit(typed(column.min, column, contract.timezone), types[name])
            yield Rule("min", [name], value >= least, f"is below the minimum of {column.min}")
        if column.max is not None:
            most = pl.lit(typed(column.max, column, contract.timezone), types[name])
            yield Rule("max", [name], value <= most, f"is above the maximum of {column.max}")
        if column.one_of is not None:
            choices = typed_values(contract, name, column.one_of)
            shown = ", ".join(map(str, column.one_of[:10])) + (", ..." if len(choices) > 10 else "")
            yield Rule("one_of", [name], value.is_in(pl.lit(choices).implode()), f"is not one of {shown}")
        if column.pattern is not None:
            whole = value.str.contains(rf"\A(?:{column.pattern})\z")
            yield Rule("pattern", [name], whole, f"does not match the pattern {column.pattern}")


def own_rules(contract: Terms, *, exactly: bool = True) -> tuple[list[Rule], list[Rule]]:
    """The contract's `rules`: those that judge a record by itself, and those that need the whole collection."""
    by_record: list[Rule] = []
    by_collection: list[Rule] = []
    for name, source in contract.rules.items():
        try:
            holds = eval(f"(\n{source}\n)", {"pl": pl})
            if not isinstance(holds, pl.Expr):
                raise TypeError(f"it gives a {type(holds).__name__}")
            types = pl.DataFrame(schema=schema(contract)).select(holds).dtypes
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise ContractError(f"rules.{name} is not a polars expression over the columns: {cause}") from None
        if types != [pl.Boolean]:
            raise ContractError(f"rules.{name} must give one column of true and false, and gives {types}")
        try:
            separable = holds.meta.is_row_separable()
        except pl.exceptions.PolarsError:
            raise ContractError(f'rules.{name} must name each column as pl.col("name") and call no Python') from None
        columns = list(dict.fromkeys(holds.meta.root_names()))
        try:
            holds = exact(holds, pl.Schema(schema(contract)), "skip") if exactly else holds
        except ContractError as error:
            raise ContractError(f"rules.{name}: {error}") from None
        if separable and contract.changes.delete:
            holds |= is_delete(contract)
        # A verdict that looks at other records must not depend on where a chunk happens to end.
        (by_record if separable else by_collection).append(Rule(name, columns, holds, f"breaks the rule {name}"))
    return by_record, by_collection


def check_expressions(contract: Terms) -> None:
    patterns = [(f"columns.{name}.pattern", column.pattern) for name, column in contract.columns.items()]
    for where, pattern in patterns + [("file.skip_rows", pattern) for pattern in contract.file.skip_rows]:
        try:
            if pattern is not None:
                pl.Series([""]).str.contains(pattern)
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("error: regex parse error:")[2].split("error: ")[-1].partition("\n")[0]
            raise ContractError(f"{where} is not a usable regular expression: {cause}") from None
    own_rules(contract)
