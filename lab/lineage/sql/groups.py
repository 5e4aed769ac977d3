"""Nodes whose rows each stand for a group of rows: GROUP BY, aggregates, DISTINCT, and most set operations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lab.lineage.sql import edges, syntax
from lab.lineage.sql.functions import ORDER_DEPENDENT
from lab.lineage.sql.nodes import TOKEN, Edge, Node, Scope, aliased, same, select_list, slots, struct
from lab.lineage.sql.syntax import RESERVED, Tree, arguments, ascending, expression, text_of

MEMBER = f"{RESERVED}_member"
# For each, the order of tokens in which the first of the rows that tie is the extreme one.
EXTREMES = {
    **dict.fromkeys(("arg_max", "argmax", "max_by"), "DESCENDING"),
    **dict.fromkeys(("arg_min", "argmin", "min_by"), "ASCENDING"),
}


@dataclass
class Grouping:
    """The rows of `node` in groups. They are read from `clause`, where each has its `token`."""

    node: Node
    clause: str
    keys: Sequence[str]
    token: str = f"{MEMBER}.{TOKEN}"
    where: str = "true"
    sets: Sequence[Sequence[int]] | None = None  # places in `keys`; by default one set of them all
    having: str = "true"
    sums: Mapping[str, str] = field(default_factory=dict)  # for each sum, the condition that a value is missing
    subqueries: Sequence[Node] = ()  # those in the select list that are run for each group


def subquery_edges(subqueries: Sequence[Node]) -> tuple[dict[str, str], list[Edge]]:
    """What subqueries in a select list add to a row's token, and to its node's edges."""
    fields = {
        f"subquery{node.number}": f"(SELECT list({{{TOKEN}: {TOKEN}}} ORDER BY {TOKEN}) FROM {node.rows})"
        for node in subqueries
        if node.correlated
    }
    ways = [edges.listed(n, f".subquery{n.number}", {}) if n.correlated else edges.every(n) for n in subqueries]
    return fields, ways


def group(scope: Scope, names: Sequence[str], values: Sequence[str], by: Grouping) -> Node:
    keys = edges.key_names(by.keys)
    sets = [keys] if by.sets is None else [dict(list(keys.items())[place] for place in each) for each in by.sets]
    fields, of_subqueries = subquery_edges(by.subqueries)
    if len(sets) > 1 and keys:
        fields["absent"] = f"grouping({', '.join(keys)})"

    def grouped(where: str) -> str:
        named = keys | dict(zip(slots(len(values)), values, strict=True))
        named |= {f"{RESERVED}_{key}": value for key, value in fields.items()}
        listed = ", ".join(f"({', '.join(each)})" for each in sets)
        clause = f"GROUPING SETS ({listed})" if len(sets) > 1 else ", ".join(sets[0]) or "()"
        token = struct({key: key for key in keys} | {key: f"{RESERVED}_{key}" for key in fields})
        return (
            f"SELECT {select_list(slots(len(values)), token)} "
            f"FROM (SELECT {aliased(named) or 0} {by.clause} WHERE {where} GROUP BY {clause} HAVING {by.having})"
        )

    if scope.is_correlated(grouped(by.where)):
        fields["members"] = f"list({struct({TOKEN: by.token} | edges.flags(by.sums))} ORDER BY {by.token})"
        ways = [edges.listed(by.node, ".members", by.sums)]
    else:
        rows = f"{by.token} AS {TOKEN}", f"{by.clause} WHERE {by.where}"
        ways = [edges.matching(by.node, *rows, each, by.sums) for each in sets]
        for edge in ways if "absent" in fields else ():  # which has a bit for each key, set if its set lacks the key
            edge.of_rows = f"w.{TOKEN}.absent = {int(''.join('0' if key in edge.keys else '1' for key in keys), 2)}"
    node = scope.add(names, grouped(by.where), *ways, *of_subqueries)
    # Among few rows, an outer join leaves some unmatched that had a partner. They belong to no group.
    is_member = f"EXISTS (FROM {by.node.wanted} {RESERVED}_w WHERE {same([(f'{RESERVED}_w.{TOKEN}', by.token)])})"
    node.proof, node.reduces = grouped(f"({by.where}) AND {is_member}"), True
    return node


def distinct(scope: Scope, child: Node, having: str = "true", *more: str) -> Node:
    """One of each set of equal rows, with `more` aggregates. A column that only sorts them is taken from the first."""
    shown, hidden = child.slots[: len(child.names)], child.slots[len(child.names) :]
    values = [*shown, *(f"first({each} ORDER BY {TOKEN})" for each in hidden), *more]
    return group(scope, child.names, values, Grouping(child, f"FROM {child.rows} {MEMBER}", shown, having=having))


def untied(tree: Any, tokens: Sequence[str], scope: Scope) -> Any:
    """Expressions in which aggregates such as `first` and `list` take rows that tie in the order of their tokens."""

    def rule(call: Tree) -> Tree | None:
        name = syntax.function_name(call)
        if name not in ORDER_DEPENDENT or not call["arguments"]:  # WITHIN GROUP sorts by the value
            return None
        scope.graph.breaks_ties = True
        last = list(map(ascending, arguments(call)[:1] if call["distinct"] else map(expression, tokens)))
        if name in EXTREMES and not (call["distinct"] or call["order_bys"]["orders"]):
            value, by, *count = arguments(call)
            key = syntax.sort_key([ascending(by), *(order | {"type": EXTREMES[name]} for order in last)])
            key = f"CASE WHEN {text_of(by)} IS NOT NULL THEN {key} END"
            return syntax.with_arguments(call, value, expression(key), *count)
        return call | {"order_bys": call["order_bys"] | {"orders": call["order_bys"]["orders"] + last}}

    return syntax.rewrite(tree, rule)
