"""The stages that follow a select list, other than windows: QUALIFY, UNNEST, DISTINCT ON, ORDER BY and LIMIT."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lab.lineage.sql.edges import held
from lab.lineage.sql.functions import is_aggregate, is_unnest
from lab.lineage.sql.nodes import TOKEN, Node, Scope, among, select_list, slot, struct
from lab.lineage.sql.syntax import Tree, Unsupported, arguments, column, expressions, parse, rewrite, text_of


def with_subqueries(tree: Any, scope: Scope, *, as_value: bool = False) -> Any:
    """Expressions in which each subquery reads its node. Unless `as_value`, they are conditions, and read it whole."""

    def planned(part: Tree) -> Tree | None:
        if part["class"] != "SUBQUERY":
            return None
        node = scope.plan(part["subquery"]["node"])
        query = parse(f"SELECT {node.titled} FROM {node.rows if as_value else node.whole}")
        return part | {"subquery": part["subquery"] | {"node": query}, "child": rewrite(part["child"], planned)}

    return rewrite(tree, planned)


def split(formulas: Sequence[Tree], is_late: Callable[[Tree], bool]) -> tuple[list[Tree], list[Tree]]:
    """Part formulas into what a node below can compute, and what remains to be done with that node's columns."""
    early: list[Tree] = []

    def lowered(part: Tree) -> Tree | None:
        if part["class"] == "LAMBDA" and part["syntax_type"] == "LAMBDA_KEYWORD":
            return part
        inside = list(expressions(part))
        if any(map(is_late, inside)):
            return None
        if not any(each["class"] in ("COLUMN_REF", "SUBQUERY", "WINDOW") or is_aggregate(each) for each in inside):
            return part
        if (part := part | {"alias": ""}) not in early:
            early.append(part)
        return column(slot(early.index(part)))

    late = rewrite(list(formulas), lowered)
    return early, late


def unnested(scope: Scope, child: Node, names: Sequence[str], formulas: Sequence[Tree]) -> Node:
    calls = [part for part in expressions(list(formulas)) if is_unnest(part)]
    if any(len(call["arguments"]) > 1 or any(map(is_unnest, expressions(call["arguments"]))) for call in calls):
        raise Unsupported("a recursive or nested UNNEST", "Unnest one level in each subquery.")
    lists = [text_of(arguments(call)[0]) for call in calls]
    if any(dtype.id == "struct" for dtype in scope.describe(f"SELECT {', '.join(lists)} FROM {child.rows}").types):
        raise Unsupported("UNNEST of a struct", "Name its fields.")
    longest = f"greatest({', '.join(f'len({each})' for each in lists)})"
    token = struct({"own": TOKEN, "place": f"unnest(range({longest}))"})
    sql = f"SELECT {select_list([text_of(each) for each in formulas], token)} FROM {child.rows}"
    return scope.add(names, sql, held(child, ".own"))


def chosen(scope: Scope, child: Node, clause: str, *, width: int | None = None) -> Node:
    """The rows that a WHERE or QUALIFY clause keeps, where that choice cannot be made again from those rows alone."""
    columns = select_list(child.slots[:width], TOKEN)
    node = scope.add(child.names, f"SELECT {columns} FROM {child.rows} {clause}", held(child))
    node.proof = f"SELECT {columns} FROM {child.rows}"
    if node.correlated:  # what is wanted for one outer row may not have been chosen for another
        node.proof = among(f"({node.proof})", node.whole)
    return node


@dataclass(frozen=True)
class Sorting:
    """ORDER BY, LIMIT and OFFSET, over a node's slots."""

    keys: Sequence[str] = ()
    limit: str = ""
    offset: str = ""

    @property
    def order(self) -> str:
        """Rows that tie stand in the order of their tokens, and so of their records."""
        return ", ".join([*self.keys, TOKEN])

    def of(self, child: Node) -> str:
        return f"FROM {child.rows} ORDER BY {self.order} {self.limit} {self.offset}"


def ordered(scope: Scope, child: Node, sorting: Sorting) -> Node:
    """The token starts with the row's place, so that later stages break their ties in this order."""
    if sorting == Sorting():
        return child
    scope.graph.breaks_ties |= bool(sorting.limit or sorting.offset)
    shown = child.slots[: len(child.names)]
    token = struct({"place": f"row_number() OVER (ORDER BY {sorting.order})", "own": TOKEN})
    rows = f"(SELECT {select_list(shown, token)} FROM ({sorting.of(child)}))"
    node = scope.add(child.names, f"FROM {rows} ORDER BY {TOKEN}", held(child, ".own"))
    places = node.whole if node.correlated else f"(SELECT DISTINCT * FROM {node.wanted})"
    node.proof = (
        f"SELECT {select_list([f'r.{each}' for each in shown], f'w.{TOKEN}')} "
        f"FROM {child.rows} r JOIN {places} w ON r.{TOKEN} IS NOT DISTINCT FROM w.{TOKEN}.own"
    )
    node.reduces = bool(sorting.limit)
    return node
