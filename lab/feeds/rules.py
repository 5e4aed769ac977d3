"""What a well-typed value must also satisfy: its column's limits, and the contract's own expressions."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from lab.errors import ContractError
from lab.expressions import exact
from lab.feeds.terms import Terms, typed
from lab.feeds.values import schema
from lab.store.findings import Check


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
            choices = pl.Series(
                [typed(choice, column, contract.timezone) for choice in column.one_of], dtype=types[name]
            )
            shown = ", ".join(map(str, column.one_of[:10])) + (", ..." if len(choices) > 10 else "")
            yield Rule("one_of", [name], value.is_in(choices.implode()), f"is not one of {shown}")
        if column.pattern is not None:
            whole = value.str.contains(rf"\A(?:{column.pattern})\z")
            yield Rule("pattern", [name], whole, f"does not match the pattern {column.pattern}")


def own_rules(contract: Terms) -> tuple[list[Rule], list[Rule]]:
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
            holds = exact(holds, pl.Schema(schema(contract)), "skip") if contract.edition > 1 else holds
        except ContractError as error:
            raise ContractError(f"rules.{name}: {error}") from None
        rule = Rule(name, columns, holds, f"breaks the rule {name}")
        # A verdict that looks at other records must not depend on where a chunk happens to end.
        (by_record if separable else by_collection).append(rule)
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
