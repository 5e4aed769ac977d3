"""A query as DuckDB has bound it: names resolved, macros written out, and a type for every expression.

A plan is the JSON of `json_serialize_plan`, before any optimising. There an expression names a column by its place
among those that the operator's children give.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import MAX_PREC, Context, Decimal
from itertools import pairwise
from typing import TypeAlias

import duckdb

from lab.lineage.sql.functions import SUMS
from lab.lineage.sql.syntax import RESERVED, Tree, Unsupported, called, everything, words
from lab.quoting import literal

Made: TypeAlias = frozenset[tuple[int, ...]]  # what a value is made from: input columns, as (node, place), and FLOAT

LABEL = f"{RESERVED}_column"  # starts a constant that stands in for a column of an input; its node and place may follow
FLOAT = (-1, -1)
NOTHING: Made = frozenset()
MAX_SCALE = 18
EXACTLY = Context(MAX_PREC)
INTERPOLATING = {"median", "quantile_cont", "mad"}  # of decimals, these keep the scale and cut off the rest


def plan_of(connection: duckdb.DuckDBPyConnection, sql: str) -> Tree:
    """For SQL as `query_text` spells it. Its casts become TRY_CAST, which tells them from those that DuckDB adds."""
    encoded = sql.encode()
    cuts = [0, *(start for start, word in words(sql) if word == "CAST"), len(encoded)]
    marked = b"TRY_".join(encoded[start:end] for start, end in pairwise(cuts)).decode()
    found = connection.execute(f"SELECT json_serialize_plan({literal(marked)}, optimize := false)").fetchall()
    if (answer := json.loads(found[0][0]))["error"]:
        raise Unsupported(f"a form whose plan DuckDB does not give ({answer['error_message'].splitlines()[0]})")
    plan: Tree = answer["plans"][0]
    return plan


class Rounding(Unsupported):
    """DuckDB would keep fewer places of a value than it has, though the text does not ask for that."""

    def __init__(self, had: int, kept: int, function: str = "") -> None:
        self.had, self.kept = had, kept
        decimal = f"::DECIMAL(38, {had})"
        if function:
            cut = f"{function}(), which DuckDB would cut to {kept} decimal places"
            super().__init__(cut, f"Give it more, as in {function}(amount{decimal}).")
        else:
            advice = f"Cast the values that it meets, as in sum(amount){decimal}, or round it yourself."
            super().__init__(f"a value of scale {had} where DuckDB would round it to scale {kept}", advice)


def roundings(plan: Tree) -> Iterator[Rounding]:
    """Each cast that DuckDB has added and that drops places, and each median whose places the text has not chosen."""
    for call in everything(plan):
        if called(call) == "__cast" and not call["function_data"]["try_cast"]:
            scales = zip(_places(call), _scales(call["return_type"]), strict=False)
            yield from (Rounding(had, kept) for had, kept in scales if had > kept)
        is_cut = called(call) in INTERPOLATING and "DECIMAL" in json.dumps(call["return_type"])
        if is_cut and not call["children"][0].get("function_data", {}).get("try_cast"):
            kept = _scales(call["return_type"])[0]
            yield Rounding(kept + 2, kept, called(call))


def _scales(dtype: Tree) -> list[int]:
    """The places of each exact number in a type."""
    numbers = (part for part in everything(dtype) if re.fullmatch(r"DECIMAL|\w*INT(EGER)?", str(part.get("id"))))
    return [(part.get("type_info") or {}).get("scale", 0) for part in numbers]


def _places(cast: Tree) -> list[int]:
    """The same for what is cast. A constant needs only those up to its last digit: 0.500, or a parameter's '0.5'."""
    dtype, constant = cast["arguments"][0], cast["children"][0].get("value", {}).get("value")
    if dtype["id"] == "VARCHAR" and cast["return_type"]["id"] == "DECIMAL" and "value" not in cast["children"][0]:
        return [MAX_SCALE]  # a column of text may spell any number
    with suppress(ArithmeticError, TypeError):
        if dtype["id"] in ("VARCHAR", "DECIMAL"):
            number = Decimal(constant).scaleb(-sum(_scales(dtype)), EXACTLY).normalize(EXACTLY)
            return [-number.as_tuple().exponent]  # type: ignore[operator]
    return _scales(dtype)


def depends_on_zone(plan: Tree) -> bool:
    """Whether it spells an instant, or does more with one than to compare it and pass it on."""
    for part in everything(plan):
        if part.get("expression_class") in ("BOUND_FUNCTION", "BOUND_CONSTANT") and "COMPARE" not in part["type"]:
            types = json.dumps([part.get(key) for key in ("arguments", "return_type", "value")])
            stands_in = any(_label(child) for child in part.get("children", ()))
            if "WITH TIME ZONE" in types and not stands_in:
                return True
    return False


class ColumnSources:
    """What each of a plan's `columns` is made from. Whatever only chooses or sorts rows goes into no value."""

    def __init__(self, plan: Tree) -> None:
        # The same for each sum or mean of the outermost grouping and window that has one.
        self.summed: dict[str, list[Made]] = {"grouping": [], "window": []}
        self._ctes: dict[int, list[Made]] = {}
        self.columns = self._given_by(plan)

    def _given_by(self, operator: Tree) -> list[Made]:
        kind, children = operator["type"].removeprefix("LOGICAL_"), operator["children"]
        if kind in ("MATERIALIZED_CTE", "RECURSIVE_CTE"):
            first = self._ctes[operator["table_index"]] = self._given_by(children[0])
            second = self._given_by(children[1])
            return second if kind == "MATERIALIZED_CTE" else _merged([first, second])
        sides = [self._given_by(child) for child in children]
        read = [column for side in sides for column in side]
        if kind == "EXPRESSION_GET":  # VALUES, whose expressions come in rows
            return _merged([[self._of(each, read) for each in row] for row in operator["expressions"]])
        made = [self._of(each, read) for each in (*operator.get("groups", ()), *operator.get("expressions", ()))]
        if sums := [self._of(each, read) for each in operator.get("expressions", ()) if called(each) in SUMS]:
            self.summed["grouping" if "groups" in operator else "window"] = sums
        match kind:
            case "CTE_REF":
                return self._ctes[operator["cte_index"]]
            case "PROJECTION" | "AGGREGATE_AND_GROUP_BY":
                return made + [NOTHING] * len(operator.get("grouping_functions", ()))
            case "WINDOW" | "UNNEST":
                return read + made
            case "UNION" | "EXCEPT" | "INTERSECT":
                return _merged(sides)
            case "GET":  # range() or unnest()
                generated = [NOTHING.union(*read)] * len(operator["column_indexes"])
                return generated + _kept(read, operator["projected_input"])
            case "PIVOT":
                keys, types = operator["bound_pivot"]["group_count"], operator["bound_pivot"]["types"]
                return read[:keys] + [NOTHING.union(*read[keys:])] * (len(types) - keys)
        if "join_type" not in operator:
            return _kept(read, operator.get("projection_map", ())) or read
        left, right = (
            _kept(side, operator[f"{name}_projection_map"]) or side
            for name, side in zip(("left", "right"), sides, strict=True)
        )
        return left + {"SEMI": [], "ANTI": [], "MARK": [NOTHING]}.get(operator["join_type"], right)

    def _of(self, value: Tree | list[Tree], read: Sequence[Made]) -> Made:
        if isinstance(value, list):
            return NOTHING.union(*(self._of(each, read) for each in value))
        if value["type"] == "BOUND_REF":
            return read[value["index"]] if value["index"] < len(read) else NOTHING
        if value["type"] == "VALUE_CONSTANT":
            return _label(value) or _floats(value["value"]["type"])
        # AND and OR state no type, and DuckDB makes even INTERVAL 1 DAY through a float.
        if value.get("return_type", {"id": "BOOLEAN"})["id"] in ("BOOLEAN", "INTERVAL"):
            return NOTHING
        operands = [*value.get("children", ()), *(check["then_expr"] for check in value.get("case_checks", ()))]
        operands += [value[key] for key in ("child", "else_expr") if value.get(key)]
        # Inside a lambda, places name its own parameters.
        return self._of(operands, read) | self._of(value.get("lambda_expr", []), ()) | _floats(value["return_type"])


def _label(value: Tree) -> Made:
    text = str(value.get("value", {}).get("value"))
    return frozenset([tuple(map(int, text.split()[1:]))]) if text.startswith(LABEL) else NOTHING


def _floats(dtype: Tree) -> Made:
    return frozenset(FLOAT for part in everything(dtype) if part.get("id") in ("FLOAT", "DOUBLE"))


def _merged(sides: Sequence[Sequence[Made]]) -> list[Made]:
    return [NOTHING.union(*column) for column in zip(*sides, strict=False)]


def _kept(columns: Sequence[Made], places: Sequence[int]) -> list[Made]:
    return [columns[place] for place in places]
