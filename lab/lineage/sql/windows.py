"""Windows: the rows that each one reads, and an order in which no two rows tie."""

from collections.abc import Sequence

from lab.lineage.sql import edges
from lab.lineage.sql.functions import ORDER_DEPENDENT, SUMS
from lab.lineage.sql.nodes import TOKEN, Edge, Node, Scope, select_list, struct
from lab.lineage.sql.syntax import (
    Tree,
    Unsupported,
    arguments,
    ascending,
    bare_name,
    called,
    column,
    expression,
    expressions,
    order_text,
    rewrite,
    sort_key,
    text_of,
    with_arguments,
)

RANKS = {"row_number", "rank", "dense_rank", "rank_dense", "percent_rank", "cume_dist", "ntile"}
NEIGHBOURS = {"lag", "lead"}
ENDS = {"first_value", "last_value", "nth_value", "first", "last"}
BY_TOKEN = [ascending(column(TOKEN))]


def _frame_is_partition(window: Tree) -> bool:
    if window["exclude_clause"] in ("GROUP", "TIES"):
        return False
    bounds = {window["start"], window["end"]} - {"UNBOUNDED_PRECEDING", "UNBOUNDED_FOLLOWING"}
    return not bounds or (not window["orders"] and bounds == {"CURRENT_ROW_RANGE"})


def _reads_partition(window: Tree) -> bool:
    return called(window) in RANKS or (called(window) not in NEIGHBOURS | ENDS and _frame_is_partition(window))


def _untied(window: Tree) -> Tree:
    """The same window, in which rows that tie come in the order of their tokens wherever that order matters."""
    name = called(window)
    if name == "fill":
        raise Unsupported("the window function fill")
    if name == "row_number" and window["orders"] and not window["arg_orders"]:
        return window | {"orders": [ascending(expression(sort_key(window["orders"] + BY_TOKEN)))]}
    if name in NEIGHBOURS | {"row_number", "ntile"}:
        return window | {
            key: window[key] + BY_TOKEN for key in ("orders", "arg_orders") if key == "orders" or window[key]
        }
    if name in RANKS:
        return window
    counts_rows = "ROWS" in window["start"] + window["end"] and not _frame_is_partition(window)
    has_peers = window["exclude_clause"] in ("GROUP", "TIES")
    if counts_rows and has_peers:
        raise Unsupported("a ROWS frame with EXCLUDE GROUP or EXCLUDE TIES")
    if counts_rows:
        window = window | {"orders": window["orders"] + BY_TOKEN}
    if name not in ENDS | ORDER_DEPENDENT or (counts_rows and not window["arg_orders"] and not window["distinct"]):
        return window
    if window["distinct"]:
        return window | {"arg_orders": window["arg_orders"] or [ascending(arguments(window)[0])]}
    if _frame_is_partition(window) and not window["arg_orders"]:
        return window | {
            "orders": window["orders"] + BY_TOKEN,
            "start": "UNBOUNDED_PRECEDING",
            "end": "UNBOUNDED_FOLLOWING",
        }
    return window | {"arg_orders": (window["arg_orders"] or window["orders"]) + BY_TOKEN}


def _over_frame(window: Tree, call: str) -> str:
    """Another aggregate over the same frame."""
    frame = ("partitions", "orders", "start", "end", "start_expr", "end_expr", "exclude_clause")
    return text_of(expression(f"{call} OVER ()") | {key: window[key] for key in frame})


def _edge(child: Node, window: Tree, keys: dict[str, str], sums: dict[str, str]) -> Edge:
    """`keys` has each expression that any window partitions by."""
    own = {name: key for name, key in keys.items() if key in map(text_of, window["partitions"])}
    partition = edges.matching(child, "*", f"FROM {child.whole}", own, sums)
    member = struct({each: each for each in (TOKEN, *edges.flags(sums))})
    if _reads_partition(window):
        return partition
    if called(window) in NEIGHBOURS | ENDS:
        value, *rest = arguments(window)
        read = f"CASE WHEN {text_of(value)} IS NOT NULL THEN {member} END" if window["ignore_nulls"] else member
        return edges.read(partition, f"[{text_of(with_arguments(window, expression(read), *rest[:1]))}]")
    if window["exclude_clause"] in ("GROUP", "TIES"):
        return edges.read(partition, _over_frame(window, f"list({member})"))
    order = ", ".join([*own, *map(order_text, window["orders"]), TOKEN])
    return edges.framed(partition, order, *(_over_frame(window, f"{end}({edges.POSITION})") for end in ("min", "max")))


def _what_it_reads(window: Tree) -> str:
    """The same for two windows that read the same rows."""
    if _reads_partition(window):
        return repr([text_of(each) for each in window["partitions"]])
    return text_of(window) if called(window) in NEIGHBOURS | ENDS else _over_frame(window, "count(*)")


def missing_condition(call: Tree, filtered: Tree | None) -> str:
    """When a row adds nothing to a sum because its value is missing."""
    return f"({text_of(arguments(call)[0])} IS NULL{f' AND {text_of(filtered)}' if filtered else ''})"


def windowed(scope: Scope, child: Node, names: Sequence[str], formulas: Sequence[Tree], titles: Sequence[str]) -> Node:
    """Compute formulas over a node. The first have `titles`, and are values. The rest only choose and sort rows."""
    untied = rewrite(list(formulas), lambda part: _untied(part) if part["class"] == "WINDOW" else None)
    scope.graph.breaks_ties |= untied != list(formulas)
    alike: dict[str, tuple[Tree, dict[str, str]]] = {}
    for title, value in zip(titles, untied, strict=False):
        for window in expressions(value, "WINDOW"):
            _, sums = alike.setdefault(_what_it_reads(window), (window, {}))
            if called(window) in SUMS:
                label = f"{called(window)}() in {title}"
                missing = missing_condition(window, window["filter_expr"])
                sums[label] = f"{sums[label]} OR {missing}" if label in sums else missing
    used = [window for window, _ in alike.values()]
    keys = edges.key_names(dict.fromkeys(text_of(each) for window in used for each in window["partitions"]))
    columns = select_list(list(map(text_of, untied)), struct({"own": TOKEN} | keys))
    ways = (_edge(child, window, keys, sums) for window, sums in alike.values())
    node = scope.add(names, f"SELECT {columns} FROM {child.rows}", edges.held(child, ".own"), *ways)
    if used and node.correlated:
        node.refusal = "a window in the select list of a correlated subquery"
    if not all(map(_reads_partition, used)):
        node.proof = f"SELECT {columns} FROM ({_with_placeholders(child, untied)})"
    return node


def _with_placeholders(child: Node, formulas: Sequence[Tree]) -> str:
    """The recomputed rows, and the others with their values blanked: `lag(x, 2)` must still count the row between."""
    placing: set[str] = set()
    for window in expressions(list(formulas), "WINDOW"):
        values = [] if window["ignore_nulls"] else window["arguments"][:1]
        others = window | {"arguments": window["arguments"][len(values) :]}
        placing |= set(map(bare_name, expressions(others)))
    blanked = select_list([each if each in placing else "NULL" for each in child.slots], f"r.{TOKEN}")
    rest = f"{child.whole} r ANTI JOIN {child.rows} p ON r.{TOKEN} IS NOT DISTINCT FROM p.{TOKEN}"
    return f"FROM {child.rows} UNION ALL SELECT {blanked} FROM {rest}"
