"""The FROM clause: its tables and joins, the columns that they put in scope, and what a `*` stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lab.errors import ContractError
from lab.lineage.sql import pivots
from lab.lineage.sql.nodes import TOKEN, Node, Scope, select_list, slots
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
from lab.quoting import quoted

JOINS = {"INNER": "", "LEFT": "LEFT", "RIGHT": "RIGHT", "FULL": "FULL", "OUTER": "FULL", "SEMI": "SEMI", "ANTI": "ANTI"}


@dataclass
class FromItem:
    """One table in a FROM clause. `hidden` are the columns after `names`, which a `*` leaves out."""

    node: Node
    alias: str
    names: list[str]
    hidden: Sequence[str] = ()

    @property
    def token(self) -> str:
        return f"{RESERVED}_of{self.node.number}"

    def text(self, mention: str) -> str:
        columns = [*map(quoted, (*self.names, *self.hidden)), self.token]
        values = ", ".join([*slots(len(columns) - 1), TOKEN])
        return f"(SELECT {values} FROM {mention}) AS {quoted(self.alias)}({', '.join(columns)})"


@dataclass
class From:
    text: str = ""
    whole: str = ""  # the same, but reading every row even in a proof
    sources: list[FromItem] = field(default_factory=list)
    star: list[Tree] = field(default_factory=list)  # a reference to each column that `*` gives

    @classmethod
    def of(cls, source: FromItem) -> "From":
        star = [column(source.alias, each) for each in source.names]
        return cls(source.text(source.node.rows), source.text(source.node.whole), [source], star)

    @property
    def clause(self) -> str:
        return f"FROM {self.text}" if self.text else ""

    @property
    def names(self) -> set[str]:
        return {each.lower() for source in self.sources for each in (*source.names, *source.hidden)}

    def tokens(self) -> list[str]:
        return [f"{quoted(source.alias)}.{source.token}" for source in self.sources]


def plan_from(table: Tree, scope: Scope) -> From:
    if table["type"] == "EMPTY":
        return From()
    return _join(table, scope) if table["type"] == "JOIN" else From.of(_source(table, scope))


def _source(table: Tree, scope: Scope) -> FromItem:
    alias, renamed = table["alias"], table.get("column_name_alias", [])
    match table["type"]:
        case "BASE_TABLE":
            return _named(table, alias or table["table_name"], renamed, scope)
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
    return FromItem(node, alias or f"{RESERVED}_t{node.number}", distinct_names(node.names, renamed, scope))


def distinct_names(names: Sequence[str], renamed: Sequence[str], scope: Scope) -> list[str]:
    """The names by which an outer query knows a subquery's columns."""
    names = [*renamed[: len(names)], *names[len(renamed) :]]
    if len({each.lower() for each in names}) == len(names):
        return names
    return scope.graph.describe(f"FROM (SELECT {', '.join(f'0 AS {quoted(each)}' for each in names)})").columns


def _named(table: Tree, alias: str, renamed: Sequence[str], scope: Scope) -> FromItem:
    path = table["qualified_name"]["path"]
    if len(path) == 1 and path[0].lower() in scope.ctes:
        node = scope.ctes[path[0].lower()]()
        return FromItem(node, alias, distinct_names(node.names, renamed, scope))
    if (found := scope.graph.tables.get(".".join(path).lower())) is None:
        raise ContractError(f"the query reads {'.'.join(path)}, which is no feed or calculation")
    hidden = found.origin if scope.graph.origin_named else ()
    values = [quoted(each) for each in (*found.columns, *hidden)]
    node = scope.add(found.columns, f"SELECT {select_list(values, TOKEN)} FROM {found.relation}")
    node.table = found.name
    return FromItem(node, alias, distinct_names(node.names, renamed, scope), hidden)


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
    common = [each.lower() for each in join["using_columns"]]
    if way == "NATURAL":
        common = [_last(each) for each in left.star if _last(each) in map(_last, right.star)]
    condition = f"USING ({', '.join(map(quoted, common))})" if common else ""
    if join["condition"]:
        condition = f"ON {text_of(with_subqueries(join['condition'], scope.inside(f'{left.text}, {right.text}')))}"
    word = f"{'ASOF' if way == 'ASOF' else ''} {JOINS[kind]} JOIN" if condition else "CROSS JOIN"
    whole = f"({left.whole} {word} {right.whole} {condition})"
    if kind in ("SEMI", "ANTI"):
        return From(f"({left.text} {word} {right.whole} {condition})", whole, left.sources, left.star)
    # The column that USING makes of two stands where the left one did.
    star = [_merged(each, right, kind) if _last(each) in common else each for each in left.star]
    star += [each for each in right.star if _last(each) not in common]
    return From(f"({left.text} {word} {right.text} {condition})", whole, left.sources + right.sources, star)


def _last(reference: Tree) -> str:
    return output_name(reference).lower()


def _merged(left: Tree, right: From, kind: str) -> Tree:
    other = next(each for each in right.star if _last(each) == _last(left))
    if kind in ("FULL", "OUTER"):
        return expression(f"coalesce({text_of(left)}, {text_of(other)})") | {"alias": output_name(left)}
    return other if kind == "RIGHT" else left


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
    each_in_place = [
        rewrite(item | {"alias": ""}, lambda part, one=one: one if part["class"] == "STAR" else None)  # type: ignore[misc]
        | {"alias": output_name(one)}
        for one in _columns(stars[0], found, scope)
    ]
    if item["alias"]:
        names = scope.describe(f"SELECT {text_of(stars[0])} AS {quoted(item['alias'])} FROM {_blank(found)}").columns
        return [each | {"alias": alias} for each, alias in zip(each_in_place, names, strict=True)]
    return each_in_place


def _blank(found: From) -> str:
    """A table with the names that `*` gives, for asking DuckDB which of them a pattern matches."""
    return f"(SELECT {', '.join(f'0 AS {quoted(each)}' for each in dict.fromkeys(map(output_name, found.star)))})"


def _columns(star: Tree, found: From, scope: Scope) -> list[Tree]:
    if star["expr"]:
        matched = scope.describe(f"SELECT {text_of(star)} FROM {_blank(found)}").columns
        return [each for wanted in matched for each in found.star if output_name(each) == wanted]
    references = found.star
    if table := star["relation_name"].lower():
        source = next((source for source in found.sources if source.alias.lower() == table), None)
        if source is None:
            raise Unsupported(f"{table}.* on a struct or an outer table", "Name the fields.")
        references = [column(source.alias, each) for each in source.names]
    excluded = {("", each.lower()) for each in star["exclude_list"]}
    excluded |= {(each["table"].lower(), each["column"].lower()) for each in star["qualified_exclude_list"]}
    replaced = {each["key"].lower(): each["value"] for each in star["replace_list"]}
    renamed = {
        (each["key"]["table"].lower(), each["key"]["column"].lower()): each["value"] for each in star["rename_list"]
    }
    columns = []
    for reference in references:
        own = _last(reference)
        spellings = [(reference.get("column_names", [""])[0].lower(), own), ("", own)]
        if not excluded.intersection(spellings):
            alias = next((renamed[each] for each in spellings if each in renamed), output_name(reference))
            columns.append(replaced.get(own, reference) | {"alias": alias})
    return columns
