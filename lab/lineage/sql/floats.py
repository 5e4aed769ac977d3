"""Which columns went through a float on their way, and so are approximate whatever their type is now."""

import json
from contextlib import suppress

import duckdb
from duckdb.sqltypes import DuckDBPyType

from lab.lineage.sql.nodes import Derivation, Graph, Node
from lab.lineage.sql.syntax import Tree, arguments, expressions, function_name, text_of

FORMATTING = {"format", "printf", "concat", "concat_ws", "||", "row"}


def is_float(dtype: DuckDBPyType) -> bool:
    return dtype.id in ("float", "double")


def through_float(graph: Graph, node: Node, place: int) -> bool:
    if is_float(node.types[place]):
        return True
    if node.derivation is None:
        return place in node.approximate
    formula = node.derivation.formulas[place]
    for part in expressions(formula):
        if part["class"] == "COLUMN_REF":
            *table, own = (each.lower() for each in part["column_names"])
            named = [read for read in node.derivation.reads if read[1].lower() == own]
            if any(through_float(graph, child, at) for alias, _, child, at in named if table in ([], [alias.lower()])):
                return True
        if any(_gives_float(graph, node.derivation, each) for each in _converted(part)):
            return True
    return any(through_float(graph, subquery, 0) for subquery in graph.mentioned(json.dumps(formula), "rows"))


def _converted(part: Tree) -> list[Tree]:
    """The operands that an expression turns into another type."""
    if part["class"] == "CAST":
        return [part["child"]]
    return arguments(part) if function_name(part) in FORMATTING else []


def _gives_float(graph: Graph, derivation: Derivation, part: Tree) -> bool:
    for clause in derivation.clauses:
        with suppress(duckdb.Error):
            return is_float(graph.describe(f"SELECT {text_of(part)} {clause}", derivation.outer).types[0])
    return False
