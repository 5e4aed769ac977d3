"""The FROM clause: its tables and joins, the columns that they put in scope, and what a `*` stands for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lab.errors import ContractError
from lab.lineage.sql import pivots
from lab.lineage.sql.nodes import MENTION, TOKEN, Node, Scope, aliased, select_list, slots
from lab.lineage.sql.stages import with_subqueries
from lab.lineage.sql.syntax import (
    RESERVED,
    Tree,
    Unsupported,
    column,
    expression,
    expressions,
    function_name,
    rewrite,
    table_text,
    text_of,
)
from lab.quoting import literal, quoted

JOINS = {"INNER": "", "LEFT": "LEFT", "RIGHT": "RIGHT", "FULL": "FULL", "OUTER": "FULL", "SEMI": "SEMI", "ANTI": "ANTI"}


@dataclass
class From:
    text: str = ""
    tables: list[tuple[str, Node]] = field(default_factory=list)  # each with its alias
    columns: list[Tree] = field(default_factory=list)  # a reference to each of theirs that a `*` could give
    star: dict[str, Tree] = field(default_factory=dict)  # for those that a bare `*` gives, what it gives
    names: set[str] = field(default_factory=set)  # of every column, in lower case

    @property
    def clause(self) -> str:
        return f"FROM {self.text}" if self.text else ""

    def tokens(self) -> list[str]:
        return [f"{quoted(alias)}.{RESERVED}_of{node.number}" for alias, node in self.tables]


def plan_from(table: Tree, scope: Scope) -> From:
    alias, hidden = table.get("alias"), list[str]()
    match table["type"]:
        case "EMPTY":
            return From()
        case "JOIN":
            return _join(table, scope)
        case "BASE_TABLE":
            alias, (node, hidden) = alias or table["table_name"], _named(table["qualified_name"]["path"], scope)
        case "SUBQUERY":
            node = scope.plan(table["subquery"]["node"])
        case "EXPRESSION_LIST":
            node = _values(table, scope)
        case "TABLE_FUNCTION":
            alias, node = alias or function_name(table["function"]), _generated(table, scope)
        case "PIVOT":
            everything = {"type": "SELECT_NODE", "select_list": [expression("*")], "from_table": table["source"]}
            node = pivots.plan(table, scope.plan(everything), scope)
        case other:
            raise Unsupported(f"a table of the kind {other}")
    alias = alias or f"{RESERVED}_t{node.number}"
    shown = distinct_names(node.names, table.get("column_name_alias", []), scope)
    names, columns = [*shown, *hidden], [column(alias, each) for each in shown]
    rows = f"(SELECT {', '.join([*slots(len(names)), TOKEN])} FROM {node.rows})"
    text = f"{rows} AS {quoted(alias)}({', '.join([*map(quoted, names), f'{RESERVED}_of{node.number}'])})"
    return From(text, [(alias, node)], columns, {text_of(each): each for each in columns}, set(map(str.lower, names)))


def distinct_names(names: Sequence[str], renamed: Sequence[str], scope: Scope) -> list[str]:
    """The names by which an outer query knows a subquery's columns."""
    names = [*renamed[: len(names)], *names[len(renamed) :]]
    if len({each.lower() for each in names}) == len(names):
        return names
    return scope.graph.describe(f"FROM (SELECT {', '.join(f'0 AS {quoted(each)}' for each in names)})").columns


def _named(path: list[str], scope: Scope) -> tuple[Node, list[str]]:
    """A CTE or an input, and the columns after its `names` that a `*` leaves out."""
    if len(path) == 1 and path[0].lower() in scope.ctes:
        return scope.ctes[path[0].lower()](), []
    if (found := scope.graph.tables.get(".".join(path).lower())) is None:
        raise ContractError(f"the query reads {'.'.join(path)}, which is no feed or calculation")
    hidden = list(found.origin) if scope.graph.origin_named else []
    values = [quoted(each) for each in (*found.columns, *hidden)]
    node = scope.add(found.columns, f"SELECT {select_list(values, TOKEN)} FROM {found.relation}")
    node.table = found.name
    return node, hidden


def _values(table: Tree, scope: Scope) -> Node:
    if expressions(table["values"], "SUBQUERY"):
        raise Unsupported("a subquery inside VALUES", "Put the subquery in the FROM clause, and use its columns.")
    width = len(table["values"][0])
    rows = ", ".join(f"({', '.join(map(text_of, row))}, {n})" for n, row in enumerate(table["values"]))
    sql = f"FROM (VALUES {rows}) t({', '.join(slots(width))}, {TOKEN})"
    return scope.add([f"col{place}" for place in range(width)], sql)


def _generated(table: Tree, scope: Scope) -> Node:
    """The rows of `range` or `unnest` have no records of their own. A subquery that sets their bounds chooses rows."""
    table = table | {"function": with_subqueries(table["function"], scope)}
    names = scope.describe(f"FROM {table_text(table)}").columns
    numbered = table | {"alias": "", "column_name_alias": [], "with_ordinality": "WITH_ORDINALITY"}
    width = len(names) - (table["with_ordinality"] == "WITH_ORDINALITY")
    rows = f"{table_text(numbered)} {RESERVED}_generated({', '.join(slots(width))}, {TOKEN})"
    values = [*slots(width), TOKEN][: len(names)]
    return scope.add(names, f"SELECT {select_list(values, TOKEN)} FROM {rows}")


def _join(join: Tree, scope: Scope) -> From:
    kind, way = join["join_type"], join["ref_type"]
    if kind not in JOINS or way not in ("REGULAR", "CROSS", "NATURAL", "ASOF"):
        raise Unsupported(f"a {way if kind in JOINS else kind} join")
    left = plan_from(join["left"], scope)
    right = plan_from(join["right"], scope.inside(left.text))
    ours, theirs = ({output_name(each).lower(): key for key, each in side.star.items()} for side in (left, right))
    common = [each for each in ours if each in theirs] if way == "NATURAL" else join["using_columns"]
    condition = f"USING ({', '.join(map(quoted, common))})" if common else ""
    if join["condition"]:
        condition = f"ON {text_of(with_subqueries(join['condition'], scope.inside(f'{left.text}, {right.text}')))}"
    word = f"{'ASOF' if way == 'ASOF' else ''} {JOINS[kind]} JOIN" if condition else "CROSS JOIN"
    if kind in ("SEMI", "ANTI"):  # the right side only chooses rows
        whole = MENTION.sub(rf"{RESERVED}_whole\2", right.text)
        return replace(left, text=f"({left.text} {word} {whole} {condition})")
    # The column that USING makes of two stands where the left one did.
    star = left.star | right.star
    for first, second in ((ours[n], theirs[n]) for n in map(str.lower, common) if n in ours and n in theirs):
        other = star.pop(second)
        both = expression(f"coalesce({text_of(star[first])}, {text_of(other)})") | {"alias": output_name(star[first])}
        star[first] = {"FULL": both, "RIGHT": other}.get(JOINS[kind], star[first])
    text = f"({left.text} {word} {right.text} {condition})"
    return From(text, left.tables + right.tables, left.columns + right.columns, star, left.names | right.names)


def output_name(item: Tree) -> str:
    """The name of an item that has an alias, or is a column; otherwise nothing."""
    return str(item["alias"] or (item["column_names"][-1] if item["class"] == "COLUMN_REF" else ""))


def expanded(item: Tree, found: From, scope: Scope) -> list[Tree]:
    """The expressions that one with `*` or COLUMNS stands for, so that none of them takes in a token."""
    stars = expressions(item, "STAR")
    if not stars:
        return [item]
    if any(part["type"] == "OPERATOR_UNPACK" for part in expressions(item)):
        raise Unsupported("*COLUMNS", "Name the columns.")
    if stars[0] is not item and not stars[0]["columns"]:
        raise Unsupported(f"a * inside {text_of(item)}", "Name the columns, or use COLUMNS.")
    if (table := stars[0]["relation_name"].lower()) not in ("", *(alias.lower() for alias, _ in found.tables)):
        raise Unsupported(f"{table}.* on a struct or an outer table", "Name the fields.")
    # DuckDB says which columns it takes, and their names, given tables in which each column holds its own reference.
    labelled = defaultdict[str, dict[str, str]](dict)
    for each in found.columns:
        labelled[each["column_names"][0]][quoted(output_name(each))] = literal(text_of(each))
    tables = ", ".join(f"(SELECT {aliased(labels)}) {quoted(alias)}" for alias, labels in labelled.items())
    pattern = f"AS {quoted(item['alias'])}" if item["alias"] else ""
    taken = scope.graph.describe(f"SELECT {text_of(stars[0] | {'replace_list': []})} {pattern} FROM {tables}")
    meant = {text_of(each): each for each in found.columns} if table else found.star
    replaced = {each["key"].lower(): each["value"] for each in stars[0]["replace_list"]}
    named = ((meant[key], name) for key, name in zip(taken.fetchall()[0], taken.columns, strict=True) if key in meant)
    return [_in_place(item, replaced.get(output_name(one).lower(), one)) | {"alias": name} for one, name in named]


def _in_place(item: Tree, of_star: Tree) -> Tree:
    filled: Tree = rewrite(item, lambda part: of_star if part["class"] == "STAR" else None)
    return filled
