"""Nodes whose rows each stand for a group of rows: GROUP BY, aggregates, DISTINCT, and most set operations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lab.lineage.sql.edges import Every, Listed, Matching
from lab.lineage.sql.nodes import TOKEN, Edge, Node, Scope, flag, same, select_list, slot, slots, struct
from lab.lineage.sql.syntax import RESERVED

MEMBER = f"{RESERVED}_member"


@dataclass
class Members:
    """The rows that are grouped: a FROM clause, a condition, and each row's token as one of `node`."""

    node: Node
    clause: str
    token: str = TOKEN
    where: str = "true"


@dataclass
class Grouping:
    keys: Sequence[str]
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
    return fields, [Listed(node, f".subquery{node.number}") if node.correlated else Every(node) for node in subqueries]


def group(scope: Scope, names: Sequence[str], values: Sequence[str], members: Members, by: Grouping) -> Node:
    keys = {f"{RESERVED}_key{place}": key for place, key in enumerate(by.keys)}
    aliases = list(keys)
    sets = [aliases] if by.sets is None else [[aliases[place] for place in each] for each in by.sets]
    member = {TOKEN: members.token} | {flag(place): missing for place, missing in enumerate(by.sums.values())}
    fields, edges = subquery_edges(by.subqueries)
    if len(sets) > 1 and keys:
        fields["absent"] = f"grouping({', '.join(aliases)})"

    def grouped(where: str) -> str:
        named = keys | {slot(place): value for place, value in enumerate(values)}
        named |= {f"{RESERVED}_{key}": value for key, value in fields.items()}
        listed = ", ".join(f"({', '.join(each)})" for each in sets)
        clause = f"GROUPING SETS ({listed})" if len(sets) > 1 else ", ".join(sets[0]) or "()"
        token = struct({key: key for key in keys} | {key: f"{RESERVED}_{key}" for key in fields})
        inner = ", ".join(f"{value} AS {alias}" for alias, value in named.items()) or "0"
        return (
            f"SELECT {select_list(slots(len(values)), token)} "
            f"FROM (SELECT {inner} {members.clause} WHERE {where} GROUP BY {clause} HAVING {by.having})"
        )

    if scope.is_correlated(grouped(members.where)):
        fields["members"] = f"list({struct(member)} ORDER BY {members.token})"
        edge: Edge = Listed(members.node, ".members", sums=list(by.sums))
    else:
        columns = ", ".join(f"{value} AS {alias}" for alias, value in (keys | member).items())
        told_apart = {_is_of_set(each, aliases) if "absent" in fields else "true": each for each in sets}
        rows = f"SELECT {columns} {members.clause} WHERE {members.where}"
        edge = Matching(members.node, rows, told_apart, sums=list(by.sums))
    node = scope.add(names, grouped(members.where), edge, *edges)
    # Among few rows, an outer join leaves some unmatched that had a partner. They belong to no group.
    agrees = same([(f"{RESERVED}_w.{TOKEN}", members.token)])
    is_member = f"EXISTS (FROM {members.node.wanted} {RESERVED}_w WHERE {agrees})"
    node.proof, node.reduces = grouped(f"({members.where}) AND {is_member}"), True
    return node


def _is_of_set(keys: Sequence[str], every: Sequence[str]) -> str:
    """`grouping` has a bit for each key, set if the key is not in the row's grouping set."""
    return f"w.{TOKEN}.absent = {int(''.join('0' if key in keys else '1' for key in every), 2)}"


def members_of(node: Node) -> Members:
    return Members(node, f"FROM {node.rows} {MEMBER}", f"{MEMBER}.{TOKEN}")


def distinct(scope: Scope, child: Node, having: str = "true") -> Node:
    """One of each set of equal rows. A column that only sorts them is taken from the first."""
    shown, hidden = child.slots[: len(child.names)], child.slots[len(child.names) :]
    values = [*shown, *(f"first({each} ORDER BY {TOKEN})" for each in hidden)]
    return group(scope, child.names, values, members_of(child), Grouping(shown, having=having))
