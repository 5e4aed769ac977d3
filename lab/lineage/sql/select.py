"""One SELECT, taken apart into its stages in the order in which SQL runs them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lab.lineage.sql import groups, stages, windows
from lab.lineage.sql.edges import held
from lab.lineage.sql.functions import SUMS, is_aggregate, is_unnest
from lab.lineage.sql.nodes import Node, Scope, select_list, slot, struct
from lab.lineage.sql.sources import expanded, output_name, plan_from
from lab.lineage.sql.stages import Sorting, split, with_subqueries
from lab.lineage.sql.syntax import (
    Tree,
    Unsupported,
    bare_name,
    column,
    expressions,
    function_name,
    order_text,
    ordinal,
    rewrite,
    text_of,
)


def modifier(query: Tree, kind: str) -> Tree | None:
    return next((each for each in query.get("modifiers", []) if each["type"] == f"{kind}_MODIFIER"), None)


def sorting_of(query: Tree, width: int, place_of: Callable[[Tree], int], scope: Scope) -> Sorting:
    """`place_of` finds the column that an ORDER BY expression means. ORDER BY ALL means the first `width`."""
    keys = []
    for order in (modifier(query, "ORDER") or {"orders": []})["orders"]:
        places = range(width) if order["expression"]["class"] == "STAR" else [place_of(order["expression"])]
        keys += [order_text(order | {"expression": column(slot(place))}) for place in places]
    cut = with_subqueries(modifier(query, "LIMIT") or {}, scope)
    percent = " %" if cut.get("limit_type") == "PERCENTAGE" else ""
    limit = f"LIMIT ({text_of(cut['limit'])}){percent}" if cut.get("limit") else ""
    return Sorting(tuple(keys), limit, f"OFFSET ({text_of(cut['offset'])})" if cut.get("offset") else "")


def contains(tree: Any, test: Callable[[Tree], bool]) -> bool:
    return any(map(test, expressions(tree)))


def with_aliases(tree: Any, aliases: Mapping[str, Tree], columns: set[str]) -> Any:
    """Expressions in which each name that is an alias, and none of `columns`, has given way to its expression."""

    def inlined(part: Tree) -> Tree | None:
        if part["class"] == "LAMBDA" and part["syntax_type"] == "LAMBDA_KEYWORD":
            bound = set(map(bare_name, expressions(part["lhs"])))
            return part | {"expr": with_aliases(part["expr"], aliases, columns | bound)}
        if part["class"] != "COLUMN_REF" or len(part["column_names"]) > 1 or bare_name(part) in columns:
            return None
        return aliases.get(bare_name(part))

    return rewrite(tree, inlined)


class Select:
    """The clauses of one SELECT, with every `*` and alias written out and every subquery planned."""

    def __init__(self, query: Tree, scope: Scope) -> None:
        self.query, self.scope = query, scope
        self.found = plan_from(query["from_table"], scope)
        self.inner = scope.inside(self.found.text)
        self.aliases: dict[str, Tree] = {}
        self.names: list[str] = []
        self.items: list[Tree] = []  # the select list, before its aliases and subqueries were followed
        self.formulas: list[Tree] = []  # the select list, then what only sorts or chooses rows
        self.places: dict[str, int] = {}
        for written in query["select_list"]:
            for item in expanded(self._by_name(written), self.found, scope):
                formula = self._resolved(item, as_value=True) | {"alias": ""}
                self.names.append(output_name(item) or text_of(written if written["class"] != "STAR" else item))
                if item["alias"] and written["alias"]:
                    self.places[item["alias"].lower()] = len(self.formulas)
                self.places.setdefault(self.names[-1].lower(), len(self.formulas))
                if item["alias"]:
                    self.aliases[item["alias"].lower()] = formula
                self.items.append(item | {"alias": ""})
                self.formulas.append(formula)
        self.where = self._condition(query.get("where_clause"))
        self.keys, self.sets = self._grouping()
        if expressions([self.formulas, self.keys, query.get("qualify")], "COLLATE"):
            raise Unsupported("COLLATE outside WHERE and ORDER BY", "Compare lower() or strip_accents() instead.")

    def plan(self) -> tuple[Node, Sorting]:
        """All but ORDER BY and LIMIT, which are left to the caller."""
        query, scope, names = self.query, self.scope, self.names
        sorting = sorting_of(query, len(names), self._place, scope)
        distinct = modifier(query, "DISTINCT")
        distinct_on = [slot(self._place(each)) for each in distinct["distinct_on_targets"]] if distinct else []

        formulas, titles, after_unnest = self.formulas, names, None
        if contains(formulas, is_unnest):
            shown = len(split(formulas[: len(names)], is_unnest)[0])
            formulas, after_unnest = split(formulas, is_unnest)
            titles = ["a column"] * shown
        qualify = [self._resolved(query["qualify"])] if query.get("qualify") else []
        if qualify or expressions(formulas, "WINDOW"):
            early, late = split([*formulas, *qualify], lambda part: part["class"] == "WINDOW")
            node = windows.windowed(scope, self._base(early), names, late, titles)
        else:
            node = self._base(formulas)
        if qualify:
            node = stages.chosen(scope, node, f"WHERE {slot(len(formulas))}", width=len(formulas))
        if after_unnest:
            node = stages.unnested(scope, node, names, after_unnest)
        if distinct_on:
            first = f"QUALIFY row_number() OVER (PARTITION BY {', '.join(distinct_on)} ORDER BY {sorting.order}) = 1"
            node, scope.graph.breaks_ties = stages.chosen(scope, node, first), True
        elif distinct:
            node = groups.distinct(scope, node)
        return node, sorting

    def _by_name(self, tree: Any) -> Any:
        """Write out `#2`, and refuse a table that is used as a value: its token would be part of it."""
        tables = {alias.lower() for alias, _ in self.found.tables} - self.found.names - self.aliases.keys()

        def named(part: Tree) -> Tree | None:
            if bare_name(part) in tables:
                raise Unsupported(f"the table {bare_name(part)} as a value", "Name its columns.")
            return [*self.found.star.values()][part["index"] - 1] if part["class"] == "POSITIONAL_REFERENCE" else None

        return rewrite(tree, named)

    def _resolved(self, tree: Tree, *, as_value: bool = False) -> Tree:
        planned = with_subqueries(self._by_name(tree), self.inner, as_value=as_value)
        if expressions(planned, "STAR"):
            raise Unsupported(f"a * inside {text_of(tree)}", "Name the columns.")
        resolved: Tree = with_aliases(planned, self.aliases, self.found.names)
        return resolved

    def _condition(self, tree: Tree | None) -> str:
        if tree is None:
            return "true"
        parts = tree["children"] if tree["type"] == "CONJUNCTION_AND" and expressions(tree, "STAR") else [tree]
        each_column = (each for part in parts for each in expanded(part, self.found, self.scope))
        return " AND ".join(f"({text_of(self._resolved(each))})" for each in each_column)

    def _place(self, tree: Tree) -> int:
        """Here, unlike elsewhere, a name by itself means the output before it means a table's column."""
        if (place := ordinal(tree)) is not None:
            return place
        if bare_name(tree) in self.places:
            return self.places[bare_name(tree)]
        if (formula := self._resolved(tree)) not in self.formulas:
            self.formulas.append(formula)
        return self.formulas.index(formula)

    def _grouping(self) -> tuple[list[Tree], list[list[int]]]:
        """The keys, and each grouping set as places among them. Without GROUP BY there is no set."""
        if self.query.get("aggregate_handling") == "FORCE_AGGREGATES":
            written = [each for each in self.formulas if self._varies(each) and not contains(each, is_aggregate)]
            sets = [list(range(len(written)))]
        else:
            written = [self._key(each) for each in self.query.get("group_expressions", [])]
            sets = self.query.get("group_sets", [])
        if contains(written, is_unnest):
            raise Unsupported("UNNEST in GROUP BY", "Unnest in a subquery, and group its rows.")
        keys = [key for place, key in enumerate(written) if key not in written[:place]]
        return keys, [sorted({keys.index(written[place]) for place in each}) for each in sets]

    def _key(self, tree: Tree) -> Tree:
        """One that repeats an item of the select list is that item, so that a subquery in it is planned once."""
        if (place := ordinal(tree)) is not None:
            return self.formulas[place]
        repeats_subquery = tree in self.items and expressions(tree, "SUBQUERY")
        return self.formulas[self.items.index(tree)] if repeats_subquery else self._resolved(tree)

    def _varies(self, formula: Tree) -> bool:
        reads_column = bool(expressions(formula, "COLUMN_REF"))
        return reads_column or any(node.correlated for node in self._subqueries([formula]))

    def _subqueries(self, trees: Sequence[Tree]) -> list[Node]:
        """The subqueries whose rows go into these expressions' values."""
        text = " ".join(map(text_of, expressions(list(trees), "SUBQUERY")))
        return list(dict.fromkeys(self.scope.graph.mentioned(text, "rows")))

    def _having(self) -> Tree | None:
        """Outside an aggregate, an alias here hides a column that is not grouped by."""
        grouped = {output_name(key).lower() for key in self.keys}

        def inlined(part: Tree) -> Tree | None:
            if is_aggregate(part) or part in self.keys:
                return self._resolved(part)
            if part["class"] == "SUBQUERY":
                planned: Tree = with_subqueries(part | {"child": None}, self.inner)
                return planned | {"child": rewrite(part["child"], inlined)}
            return self.aliases.get(bare_name(part)) if bare_name(part) not in grouped else None

        having: Tree | None = rewrite(self.query.get("having"), inlined)
        return having

    def _base(self, formulas: list[Tree]) -> Node:
        """FROM, WHERE, GROUP BY and HAVING, with these formulas as the select list."""
        having, selected, found = self._having(), self._subqueries(formulas), self.found
        calls = list(filter(is_aggregate, expressions(formulas)))
        if not (self.sets or having or calls):
            return self._joined(formulas, selected)[0]
        for_each_row = [node for node in self._subqueries([*calls, *self.keys]) if node in selected]
        members, token = self._joined([], for_each_row)
        values, having = groups.untied([formulas, having], found.tokens(), self.scope)
        by = groups.Grouping(members, found.clause, list(map(text_of, self.keys)), token, self.where, self.sets or [[]])
        by.having = text_of(having) if having else "true"
        sums = (call for call in calls if function_name(call) in SUMS and not self._subqueries([call]))
        by.sums = {text_of(call): windows.missing_condition(call, call["filter"]) for call in sums}
        by.subqueries = [node for node in selected if node not in for_each_row]
        return groups.group(self.scope, self.names, list(map(text_of, values)), by)

    def _joined(self, formulas: Sequence[Tree], subqueries: list[Node]) -> tuple[Node, str]:
        """The rows that FROM and WHERE give, and the token of each."""
        fields, edges = groups.subquery_edges(subqueries)
        sides = {f"side{place}": token for place, token in enumerate(self.found.tokens())}
        is_alone = len(sides) == 1 and not fields
        token, paths = (sides["side0"], [""]) if is_alone else (struct(sides | fields), [f".{side}" for side in sides])
        opening = map(held, (node for _, node in self.found.tables), paths)
        sql = f"SELECT {select_list(list(map(text_of, formulas)), token)} {self.found.clause} WHERE {self.where}"
        return self.scope.add(self.names, sql, *opening, *edges), token
