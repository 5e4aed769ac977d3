"""PIVOT, which groups rows, and UNPIVOT, which makes several of one. DuckDB does both; this adds the tokens."""

from lab.lineage.sql.edges import Held, Matching
from lab.lineage.sql.functions import ORDER_DEPENDENT
from lab.lineage.sql.nodes import TOKEN, Node, Scope, select_list, slots, struct
from lab.lineage.sql.syntax import (
    OPEN_PIVOT,
    RESERVED,
    Tree,
    Unsupported,
    ascending,
    column,
    expression,
    expressions,
    function_name,
    parse,
    rewrite,
    table_text,
    text_of,
)
from lab.quoting import literal, quoted


def plan(pivot: Tree, child: Node, scope: Scope) -> Node:
    if child.correlated or any(part["class"] == "SUBQUERY" for part in expressions(pivot | {"source": None})):
        raise Unsupported("a PIVOT or UNPIVOT that is correlated, or holds a subquery")
    alias = quoted(pivot["source"]["alias"] or pivot["source"].get("table_name") or f"{RESERVED}_pivoted")
    named = ", ".join(f"{each} AS {quoted(title)}" for each, title in zip(child.slots, child.names, strict=True))
    rows = f"(SELECT {named}, {TOKEN} FROM {child.rows}) {alias}"
    bare = pivot | {"alias": "", "column_name_alias": []}
    return (_unpivot if pivot["unpivot_names"] else _pivot)(bare, child, rows, scope)


def _over(pivot: Tree, rows: str) -> str:
    return table_text(pivot | {"source": parse(f"FROM {rows}")["from_table"]})


def _pivot(pivot: Tree, child: Node, rows: str, scope: Scope) -> Node:
    def untied(call: Tree) -> Tree | None:
        if function_name(call) not in ORDER_DEPENDENT or call["distinct"]:
            return None
        scope.graph.breaks_ties = True
        return call | {
            "order_bys": call["order_bys"] | {"orders": [*call["order_bys"]["orders"], ascending(column(TOKEN))]}
        }

    used = expressions([pivot["aggregates"], [each["pivot_expressions"] for each in pivot["pivots"]]])
    taken = {part["column_names"][-1].lower() for part in used if part["class"] == "COLUMN_REF"}
    groups = pivot["groups"] or [each for each in child.names if each.lower() not in taken]
    pivot = pivot | {"pivots": [_with_values(each, rows, scope) for each in pivot["pivots"]]}
    names = scope.describe(f"FROM {_over(pivot, f'(SELECT * EXCLUDE ({TOKEN}) FROM {rows})')}").columns
    # A constant group keeps the token from being taken for one.
    constant = f"{RESERVED}_all"
    pivot = pivot | {"groups": [*groups, constant], "aggregates": rewrite(pivot["aggregates"], untied)}
    table = _over(pivot, f"(SELECT *, 0 AS {constant} FROM {rows}) {rows.rpartition(') ')[2]}")
    columns = slots(len(names))
    keys = {f"{RESERVED}_key{place}": each for place, each in enumerate(groups)}
    token = struct(dict(zip(keys, columns, strict=False)))
    pivoted = f"(SELECT * EXCLUDE ({constant}) FROM {table}) t({', '.join(columns)})"
    sql = f"SELECT {select_list(columns, token)} FROM {pivoted}"
    members = ", ".join([*(f"{quoted(each)} AS {key}" for key, each in keys.items()), TOKEN])
    edge = Matching(child, f"SELECT {members} FROM {rows}", {"true": list(keys)})
    node = scope.add(names, sql, edge)
    node.reduces = True
    return node


def _with_values(on: Tree, rows: str, scope: Scope) -> Tree:
    """A PIVOT that lists no values takes those that are there, as text and in order."""
    if on["pivot_enum"] != OPEN_PIVOT:
        return on
    value = f"CAST({text_of(on['pivot_expressions'][0])} AS VARCHAR)"
    found = scope.describe(f"SELECT DISTINCT {value} AS v FROM {rows} WHERE v IS NOT NULL ORDER BY v").fetchall()
    if not found:
        raise Unsupported("a PIVOT over no values", "List them with IN.")
    values = ", ".join(literal(each) for (each,) in found)
    listed: Tree = parse(f"PIVOT t ON c IN ({values})")["from_table"]["pivots"][0]
    return listed | {"pivot_expressions": [expression(value)]}


def _unpivot(pivot: Tree, child: Node, rows: str, scope: Scope) -> Node:
    names = scope.describe(f"FROM {_over(pivot, f'(SELECT * EXCLUDE ({TOKEN}) FROM {rows})')}").columns
    (on,) = pivot["pivots"]

    def without_token(star: Tree) -> Tree | None:
        if star["class"] != "STAR":
            return None
        matched = scope.describe(f"SELECT {text_of(star)} FROM (SELECT * EXCLUDE ({TOKEN}) FROM {rows})").columns
        return expression(f"COLUMNS([{', '.join(map(literal, matched))}])")

    entries = rewrite(on["entries"], without_token)
    table = _over(pivot | {"pivots": [on | {"entries": entries}]}, rows)
    token = struct({"own": TOKEN, "name": quoted(on["unpivot_names"][0])})
    sql = f"SELECT {select_list(list(map(quoted, names)), token)} FROM {table}"
    return scope.add(names, sql, Held(child, ".own"))
