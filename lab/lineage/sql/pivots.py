"""PIVOT, which groups rows, and UNPIVOT, which makes several of one. DuckDB does both; this adds the tokens."""

from lab.lineage.sql.edges import held, key_names, matching
from lab.lineage.sql.groups import untied
from lab.lineage.sql.nodes import TOKEN, Node, Scope, select_list, slots, struct
from lab.lineage.sql.syntax import (
    OPEN_PIVOT,
    RESERVED,
    Tree,
    Unsupported,
    expression,
    expressions,
    parse,
    rewrite,
    table_text,
    text_of,
)
from lab.quoting import literal, quoted


def plan(pivot: Tree, child: Node, scope: Scope) -> Node:
    if child.correlated or expressions(pivot | {"source": None}, "SUBQUERY"):
        raise Unsupported("a PIVOT or UNPIVOT that is correlated, or holds a subquery")
    alias = quoted(pivot["source"]["alias"] or pivot["source"].get("table_name") or f"{RESERVED}_pivoted")

    def rows(*added: str) -> str:
        return f"(SELECT {', '.join([child.titled, *added])} FROM {child.rows}) {alias}"

    def table(*added: str, **changed: object) -> str:
        source = parse(f"FROM {rows(*added)}")["from_table"]
        return table_text(pivot | {"alias": "", "column_name_alias": [], "source": source} | changed)

    def without_token(star: Tree) -> Tree | None:
        if star["class"] != "STAR":
            return None
        matched = scope.describe(f"SELECT {text_of(star)} FROM {rows()}").columns
        return expression(f"COLUMNS([{', '.join(map(literal, matched))}])")

    ons = [_with_values(each, rows(), scope) for each in pivot["pivots"]]
    names = scope.describe(f"FROM {table(pivots=ons)}").columns
    if pivot["unpivot_names"]:
        token = struct({"own": TOKEN, "name": quoted(ons[0]["unpivot_names"][0])})
        unpivoted = table(TOKEN, pivots=rewrite(ons, without_token))
        sql = f"SELECT {select_list(list(map(quoted, names)), token)} FROM {unpivoted}"
        return scope.add(names, sql, held(child, ".own"))

    used = expressions([pivot["aggregates"], [each["pivot_expressions"] for each in ons]], "COLUMN_REF")
    taken = {part["column_names"][-1].lower() for part in used}
    groups = pivot["groups"] or [each for each in child.names if each.lower() not in taken]
    constant = f"{RESERVED}_all"  # as a group, it keeps the token from being taken for one
    aggregates = untied(pivot["aggregates"], [TOKEN], scope)
    pivoted = table(TOKEN, f"0 AS {constant}", pivots=ons, groups=[*groups, constant], aggregates=aggregates)
    columns, keys = slots(len(names)), key_names(map(quoted, groups))
    token = struct(dict(zip(keys, columns, strict=False)))
    numbered = f"(SELECT * EXCLUDE ({constant}) FROM {pivoted}) t({', '.join(columns)})"
    edge = matching(child, TOKEN, f"FROM {rows(TOKEN)}", keys, {})
    node = scope.add(names, f"SELECT {select_list(columns, token)} FROM {numbered}", edge)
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
