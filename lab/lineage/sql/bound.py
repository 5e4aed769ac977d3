"""A query as DuckDB has bound it: names resolved, macros written out, and a type for every expression.

A plan is the JSON of `json_serialize_plan`, before any optimising. There an expression names a column by its place
among those that the operator's children give.
"""

import json
from collections.abc import Sequence
from typing import TypeAlias

import duckdb

from lab.lineage.sql.syntax import RESERVED, Tree, Unsupported, everything
from lab.quoting import literal

Made: TypeAlias = frozenset[str]  # what a value is made from: the labels of input columns, and FLOAT

LABEL = f"{RESERVED}_column"  # starts a constant that stands in for a column of an input
FLOAT = "a float"
NOTHING: Made = frozenset()


def plan_of(connection: duckdb.DuckDBPyConnection, sql: str) -> Tree:
    found = connection.execute(f"SELECT json_serialize_plan({literal(sql)}, optimize := false)").fetchall()
    if (answer := json.loads(found[0][0]))["error"]:
        raise Unsupported(f"a form whose plan DuckDB does not give ({answer['error_message'].splitlines()[0]})")
    plan: Tree = answer["plans"][0]
    return plan


class ColumnSources:
    """What each of a plan's `columns` is made from. Whatever only chooses or sorts rows goes into no value."""

    def __init__(self, plan: Tree) -> None:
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
        made = [self._of(each, read) for each in (*operator.get("groups", ()), *operator.get("expressions", ()))]
        match kind:
            case "CTE_REF":
                return self._ctes[operator["cte_index"]]
            case "PROJECTION" | "AGGREGATE_AND_GROUP_BY":
                return made + [NOTHING] * len(operator.get("grouping_functions", ()))
            case "WINDOW" | "UNNEST":
                return read + made
            case "UNION" | "EXCEPT" | "INTERSECT":
                return _merged(sides)
            case "EXPRESSION_GET":  # VALUES
                return _merged([[self._of(each, read) for each in row] for row in operator["expressions"]])
            case "GET":  # range() or unnest()
                return [NOTHING.union(*read)] * len(operator["column_indexes"]) + _kept(
                    read, operator["projected_input"]
                )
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
            text = str(value["value"].get("value"))
            return frozenset([text]) if text.startswith(LABEL) else _floats(value["value"]["type"])
        # AND and OR state no type, and DuckDB makes even INTERVAL 1 DAY through a float.
        if value.get("return_type", {"id": "BOOLEAN"})["id"] in ("BOOLEAN", "INTERVAL"):
            return NOTHING
        operands = [*value.get("children", ()), *(check["then_expr"] for check in value.get("case_checks", ()))]
        operands += [value[key] for key in ("child", "else_expr") if value.get(key)]
        # Inside a lambda, places name its own parameters.
        return self._of(operands, read) | self._of(value.get("lambda_expr", []), ()) | _floats(value["return_type"])


def _floats(dtype: Tree) -> Made:
    return frozenset(FLOAT for part in everything(dtype) if part.get("id") in ("FLOAT", "DOUBLE"))


def _merged(sides: Sequence[Sequence[Made]]) -> list[Made]:
    return [NOTHING.union(*column) for column in zip(*sides, strict=False)]


def _kept(columns: Sequence[Made], places: Sequence[int]) -> list[Made]:
    return [columns[place] for place in places]
