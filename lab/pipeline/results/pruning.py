"""Leaving unread, and so unchecked, the parts of a feed whose periods a query's WHERE rules out."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta

import duckdb
import polars as pl

from lab.lineage.sql.syntax import Tree, ask, everything, expressions, text_of
from lab.lineage.versions import period_label
from lab.pipeline.results.view import View
from lab.store.entries import Part

SLACK = timedelta(days=2)  # a period is in the feed's time zone, and a literal may be in any other
FROM_BELOW = {"COMPARE_GREATERTHAN", "COMPARE_GREATERTHANOREQUALTO", "COMPARE_EQUAL"}
FROM_ABOVE = {"COMPARE_LESSTHAN", "COMPARE_LESSTHANOREQUALTO", "COMPARE_EQUAL"}


def needed(view: View, query: Tree, mentions: list[Tree]) -> set[Part] | None:
    """The parts that can matter, given every place where the query names the feed. None stands for all."""
    period = view.contract.totals.period if view.contract.totals else None
    if period is None:
        return None
    selects = [part for part in everything(query) if any(part.get("from_table") is table for table in mentions)]
    if len(selects) != len(mentions) or any(table["column_name_alias"] for table in mentions):
        return None
    label = period_label("day", pl.Date(), period.every, "UTC")
    parts: set[Part] = set()
    for select in selects:
        first, last = "", "~"
        for is_lower, day in _bounds(select["where_clause"], period.column, select["from_table"]):
            bound = pl.DataFrame({"day": [day - SLACK if is_lower else day + SLACK]}).select(label).item()
            first, last = (max(first, bound), last) if is_lower else (first, min(last, bound))
        parts.update(p for p in view.retained if not p.periods or (p.periods[0] <= last and first <= p.periods[1]))
    return parts


def _bounds(condition: Tree | None, column: str, table: Tree) -> Iterator[tuple[bool, date]]:
    """Each day that the condition keeps the column at or after (True), or at or before (False)."""
    if condition is None:
        return
    spellings = [[column.lower()], [(table["alias"] or table["table_name"]).lower(), column.lower()]]
    limits: list[tuple[Tree, bool, Tree]] = []
    if condition["type"] == "CONJUNCTION_AND":
        for child in condition["children"]:
            yield from _bounds(child, column, table)
    elif condition["class"] == "BETWEEN":
        limits = [(condition["input"], True, condition["lower"]), (condition["input"], False, condition["upper"])]
    elif condition["class"] == "COMPARISON":
        sides = ((True, FROM_BELOW), (False, FROM_ABOVE))
        limits = [
            (condition["left"], lower, condition["right"]) for lower, kinds in sides if condition["type"] in kinds
        ]
    for subject, is_lower, limit in limits:
        is_column = [each.lower() for each in subject.get("column_names", [])] in spellings
        if is_column and all(part["class"] in ("CONSTANT", "CAST", "TYPE") for part in expressions(limit)):
            with suppress(duckdb.Error):  # the query itself will say what is wrong with it
                day = ask(f"SELECT CAST({text_of(limit)} AS DATE)")[0][0]
                if isinstance(day, date) and 1000 < day.year < 9999:
                    yield is_lower, day
