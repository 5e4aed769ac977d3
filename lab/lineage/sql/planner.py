"""From a query's tree to its nodes: CTEs, set operations, and each SELECT in them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from lab.lineage.sql import groups
from lab.lineage.sql.edges import held
from lab.lineage.sql.nodes import TOKEN, Node, Scope, same, select_list, slot, slots, struct
from lab.lineage.sql.select import Select, sorting_of
from lab.lineage.sql.stages import Sorting, ordered, unnested
from lab.lineage.sql.syntax import Tree, Unsupported, column, everything, expression, ordinal, query_text, text_of
from lab.quoting import quoted


def plan(query: Tree, scope: Scope) -> Node:
    node, sorting = plan_unsorted(query, scope)
    return ordered(scope, node, sorting)


def plan_unsorted(query: Tree, scope: Scope) -> tuple[Node, Sorting]:
    for cte in query.get("cte_map", {"map": []})["map"]:
        planned = cache(partial(_cte, cte["value"], scope))  # when it is first read
        scope = replace(scope, ctes={**scope.ctes, cte["key"].lower(): planned})
    if query["type"] == "SELECT_NODE":
        return Select(query, scope).plan()
    if query["type"] != "SET_OPERATION_NODE":
        raise Unsupported(f"a query of the kind {query['type']}")
    branches = [scope.plan(child) for child in query["children"]]
    node = _set_operation(query, branches, scope)

    def place_of(tree: Tree) -> int:
        if (place := ordinal(tree)) is not None:
            return place
        wanted = (tree["column_names"][-1] if tree["class"] == "COLUMN_REF" else text_of(tree)).lower()
        for names in ([each.lower() for each in branch.names] for branch in (node, *branches)):
            if wanted in names:
                return names.index(wanted)
        raise Unsupported(f"ORDER BY {text_of(tree)} after a set operation", "Sort by a column's name or number.")

    return node, sorting_of(query, len(node.names), place_of, scope)


def _cte(cte: Tree, scope: Scope) -> Node:
    query, renamed = cte["query_node"], cte["aliases"]
    node = _recursive(query, renamed, scope) if query["type"] == "RECURSIVE_CTE_NODE" else scope.plan(query)
    node.names, node.shared = [*renamed[: len(node.names)], *node.names[len(renamed) :]], True
    return node


def _recursive(query: Tree, renamed: Sequence[str], scope: Scope) -> Node:
    """One that reads no input, such as a calendar, has no records behind it."""
    own = query["cte_name"]
    tables = {part["table_name"].lower() for part in everything(query) if part.get("type") == "BASE_TABLE"}
    if own.lower() not in tables:
        children = {"children": [query["left"], query["right"]], "setop_all": query["union_all"]}
        return scope.plan(query | children | {"type": "SET_OPERATION_NODE", "setop_type": "UNION"})
    if tables != {own.lower()} or query["key_targets"]:
        raise Unsupported(f"a recursive CTE that reads a table ({own})")
    columns = f"({', '.join(map(quoted, renamed))})" if renamed else ""
    rows = f"(WITH RECURSIVE {quoted(own)}{columns} AS ({query_text(query)}) FROM {quoted(own)})"
    names = scope.describe(f"FROM {rows}").columns
    listed = ", ".join(slots(len(names)))
    return scope.add(names, f"SELECT *, row_number() OVER (ORDER BY {listed}) AS {TOKEN} FROM {rows} t({listed})")


def _set_operation(query: Tree, branches: Sequence[Node], scope: Scope) -> Node:
    kind, keeps_repeats = query["setop_type"], query["setop_all"]
    both = _appended(branches, scope, by_name=kind == "UNION_BY_NAME")
    if kind.startswith("UNION"):
        return both if keeps_repeats else groups.distinct(scope, both)
    left, right = (f"count({TOKEN}.branch{place})" for place in range(2))
    if kind == "INTERSECT":
        repeats = f"least({left}, {right})"
    else:
        # The right side only chooses rows, so it is read whole.
        others = ", ".join(
            f"CAST({each} AS {dtype}) AS {each}" for each, dtype in zip(both.slots, both.types, strict=True)
        )
        equal = same([(f"o.{each}", f"{groups.MEMBER}.{each}") for each in both.slots])
        right = f"max((SELECT count(*) FROM (SELECT {others} FROM {branches[1].whole}) o WHERE {equal}))"
        repeats = f"{left} - {right}" if keeps_repeats else f"CASE WHEN {right} = 0 THEN 1 END"
        both = _appended(branches, scope, only_first=True)
    node = groups.distinct(scope, both, f"{repeats} > 0", *([repeats] if keeps_repeats else []))
    if not keeps_repeats:
        return node
    return unnested(scope, node, both.names, [*map(column, both.slots), expression(f"unnest(range({node.slots[-1]}))")])


def _appended(branches: Sequence[Node], scope: Scope, *, by_name: bool = False, only_first: bool = False) -> Node:
    """UNION ALL. With `only_first` the other branches give no row, and only have their say in the columns' types."""
    names = branches[0].names
    if by_name:
        spelled = [each for branch in branches for each in branch.names]
        lowered = [each.lower() for each in spelled]
        names = [each for place, each in enumerate(spelled) if each.lower() not in lowered[:place]]
    selects, edges = [], []
    for number, branch in enumerate(branches):
        own = [each.lower() for each in branch.names]
        places = [own.index(each.lower()) if each.lower() in own else None for each in names]
        places = places if by_name else list(range(len(names)))
        values = ["NULL" if place is None else f"b.{slot(place)}" for place in places]
        if only_first and number:
            selects.append(f"SELECT {select_list(values, 'NULL')} FROM {branch.whole} b WHERE false")
            continue
        token = struct({f"branch{each}": f"b.{TOKEN}" if each == number else "NULL" for each in range(len(branches))})
        selects.append(f"SELECT {select_list(values, token)} FROM {branch.rows} b")
        edges.append(held(branch, f".branch{number}"))
    return scope.add(names, " UNION ALL ".join(selects), *edges)
