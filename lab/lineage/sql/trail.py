"""From rows of a stored result down to the rows behind them, back up again, and the proof."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import polars as pl

from lab.errors import Refused
from lab.lineage.sql.edges import flags
from lab.lineage.sql.engine import frame_of, is_float
from lab.lineage.sql.nodes import MEMBERS, TOKEN, WANTED, Edge, Node, among, same, select_list
from lab.lineage.sql.query import Query
from lab.lineage.sql.syntax import RESERVED
from lab.quoting import quoted


class Trail:
    """The way from some rows of a query's stored `result` down to its tables. A connection holds one at a time."""

    def __init__(self, query: Query, result: pl.DataFrame, rows: pl.Series) -> None:
        self.query, self.graph, self.root = query, query.graph, query.root
        self.nodes = self.root.below
        self._numbers = count()
        self._floats = [(f"r.{each}", f"w.{each}") for each, dtype in query.shown if is_float(dtype)]
        self._found: dict[Edge, str] = {}  # the tokens that each edge leads to
        self._links: dict[Edge, str] = {}
        self._members: dict[Edge, str] = {}
        self._keep_what_is_read_again()
        self.located = self._locate(result, rows)
        arriving = {self.root: [self.located]}
        for node in self.nodes:
            tokens = " UNION ALL ".join(f"SELECT {TOKEN} FROM {each}" for each in arriving[node])
            self._create(tokens, node.wanted, "VIEW")
            for edge in node.edges:
                arriving.setdefault(edge.child, []).append(self._follow(node, edge))

    def _follow(self, node: Node, edge: Edge) -> str:
        wanted, members = f"(FROM {node.wanted} w WHERE {edge.of_rows})", ""
        if edge.members:
            narrowed = self._narrow(wanted, [(f"m.{key}", f"w.{TOKEN}.{key}") for key in edge.keys])
            members = self._members[edge] = f"(FROM ({edge.members}) m WHERE {narrowed})"
        links, children = (sql.replace(WANTED, wanted).replace(MEMBERS, members) for sql in (edge.links, edge.children))
        children = children or f"SELECT * EXCLUDE (parent) FROM ({links})"
        self._links[edge], self._found[edge] = links, self._create(children, kind="VIEW" if edge.in_token else "TABLE")
        return self._found[edge]

    def contributors(self) -> dict[str, pl.Series]:
        """For each table whose rows go into values, the tokens of those that went into these rows, in order."""
        found = {}
        for table in dict.fromkeys(node.table for node in self.nodes if node.table):
            tokens = " UNION ALL ".join(f"FROM {node.wanted}" for node in self.nodes if node.table == table)
            found[table] = self.query.connection.sql(tokens).pl().to_series().sort().unique(maintain_order=True)
        return found

    def missing(self) -> dict[str, int]:
        """For each sum or mean on the way that left out missing values, how many."""
        counts: Counter[str] = Counter()
        for node in self.nodes:
            flagged = defaultdict[str, list[str]](list)  # a row may be in a group of each grouping set
            for edge in node.edges:
                for label, flag in zip(edge.sums, flags(edge.sums), strict=True):
                    flagged[label].append(f"SELECT {TOKEN} FROM {self._found[edge]} WHERE {flag}")
            for label, rows in flagged.items():
                counts[label] += self._one(f"SELECT count(DISTINCT {TOKEN}) FROM ({' UNION ALL '.join(rows)})")[0]
        return dict(+counts)

    def repeated(self) -> dict[str, int]:
        """For each table with a row that joins have put into one sum more than once, the most times that they did."""
        most: dict[str, int] = {}
        for node, edge in ((each, edge) for each in self.nodes for edge in each.edges):
            is_summed = edge.members and (node.reduces or edge.sums)  # a window is judged by its partitions
            for path, source in _joined(edge.child) if is_summed else ():
                token = f"{TOKEN}{path}"
                if not self._one(f"SELECT count({token}) > count(DISTINCT {token}) FROM {self._found[edge]}")[0]:
                    continue
                rows = among(self._members[edge], self._found[edge])
                uses = f"SELECT count({token}) AS uses FROM ({rows}) GROUP BY {', '.join([*edge.keys, token])}"
                for table in (each.table for each in self.query.summed(node) if each.table and each in source.below):
                    (times,) = self._one(self.graph.expand(f"SELECT max(uses) FROM ({uses})"))
                    most[table] = max(most.get(table, 0), times)
        return {table: times for table, times in most.items() if times > 1}

    def reached(self, table: str, tokens: pl.Series) -> pl.DataFrame:
        """Each of some rows of a table (`item`), with each of the result's rows that it went into (`row`)."""
        self.query.connection.register(f"{RESERVED}_items", tokens.alias("item").to_frame())
        reached: dict[Node, str] = {}
        for node in reversed(self.nodes):
            ways = [
                f"SELECT item, l.parent AS {TOKEN} FROM ({self._links[edge]}) l "
                f"JOIN {reached[edge.child]} r ON l.{TOKEN} IS NOT DISTINCT FROM r.{TOKEN}"
                for edge in node.edges
                if edge.child in reached
            ]
            if node.table == table:
                ways = [f"SELECT item, item AS {TOKEN} FROM {RESERVED}_items"]
            if ways:
                reached[node] = self._create(f"SELECT DISTINCT * FROM ({' UNION ALL '.join(ways)})")
        if self.root not in reached:
            return pl.DataFrame(schema={"item": tokens.dtype, "row": pl.Int64})
        pairs = f"{reached[self.root]} r JOIN {self.located} l ON l.{TOKEN} IS NOT DISTINCT FROM r.{TOKEN}"
        return frame_of(self.query.connection.sql(f"SELECT DISTINCT item, row FROM {pairs} ORDER BY ALL"))

    def proves(self, given: Mapping[str, pl.DataFrame]) -> bool:
        """Whether the rows come out again when values are computed from `given` alone.

        That has the contributors of each table, with their TOKEN. Conditions still read the whole of the tables.
        """
        for node in (node for node in reversed(self.nodes) if not node.correlated):
            query = node.recomputed
            if node.table:
                self.query.connection.register(f"{RESERVED}_given", given[node.table])
                table = self.graph.tables[node.table]
                columns = zip((*table.columns, *table.origin), node.types, strict=False)
                values = [f"CAST({quoted(each)} AS {dtype})" for each, dtype in columns]
                query = among(f"(SELECT {select_list(values, TOKEN)} FROM {RESERVED}_given)", node.wanted)
            self._create(self.graph.expand(query, proving=True), node.proven)
        agrees = f"r.{TOKEN} IS NOT DISTINCT FROM w.{TOKEN} AND {self._agrees}"
        return not self._one(f"SELECT count(*) FROM {self.located} w ANTI JOIN {self.root.proven} r ON {agrees}")[0]

    def _keep_what_is_read_again(self) -> None:
        """A grouping beneath another grouping or a window would be run for each of them, so it is run once."""
        beneath: set[Node] = set()
        for node in self.nodes:
            if not all(edge.in_token for edge in node.edges):
                beneath.update(node.below[1:])
        for node in reversed(self.nodes):
            if node in beneath and node.reduces and not node.correlated and node.number not in self.graph.kept:
                self.graph.kept[node.number] = self._create(node.sql, f"{RESERVED}_kept{node.number}")

    @property
    def _agrees(self) -> str:
        """Floats need only be close: their sums depend on the order of addition."""
        close = [
            f"({a} IS NOT DISTINCT FROM {b} OR abs({a} - {b}) <= 1e-9 * greatest(least(abs({a}), abs({b})), 1))"
            for a, b in self._floats
        ]
        return " AND ".join([same(self.query.exact_columns), *close])

    def _locate(self, result: pl.DataFrame, rows: pl.Series) -> str:
        """The token of each chosen row, found by its values. Of several equal rows, the nth is the query's nth."""
        shown = self.root.slots[: len(self.root.names)]
        columns = ", ".join(shown)
        every = self.query.register(result)
        self.query.connection.register(f"{RESERVED}_chosen", rows.cast(pl.Int64).alias("row").to_frame())
        chosen = f"({every} SEMI JOIN {RESERVED}_chosen USING (row))"
        equal = f"{every} r SEMI JOIN (FROM {chosen}) w ON {same([(f'r.{each}', f'w.{each}') for each in shown])}"
        classes = self._create(f"SELECT {columns}, list(row ORDER BY row) AS rows FROM {equal} GROUP BY {columns}")

        distance = [f"abs({a} - {b})" for a, b in self._floats]
        order = ", ".join([*distance, *(f"r.{key}" for key in self.query.sorting.keys), f"r.{TOKEN}"])
        computed = f"(FROM {self.root.whole} r WHERE {self._narrow(classes, self.query.exact_columns)})"
        nth = f"row_number() OVER (PARTITION BY rows[1] ORDER BY {order})"
        placed = f"SELECT w.* EXCLUDE (rows), r.{TOKEN}, rows[{nth}] AS row"
        matched = f"({placed} FROM {computed} r JOIN {classes} w ON {self._agrees})"
        located = self._create(f"FROM {matched} SEMI JOIN {RESERVED}_chosen USING (row)")
        if self._one(f"SELECT count(*) FROM {located}")[0] != rows.len():
            raise Refused("the query does not give these rows again from the same inputs, so they cannot be explained")
        return located

    def _narrow(self, wanted: str, pairs: Sequence[tuple[str, str]]) -> str:
        """Where every wanted row has the same value, say so as a constant. Each distinct count takes memory."""
        pairs = pairs[:16]
        counts = "".join(f", count(DISTINCT {value}), count({value})" for _, value in pairs)
        rows, *counted = self._one(f"SELECT count(*){counts} FROM {wanted} w")
        conditions = ["true" if rows else "false"]
        for (expression_, value), distinct, present in zip(pairs, counted[::2], counted[1::2], strict=True):
            if not present:
                conditions.append(f"{expression_} IS NULL")
            elif distinct == 1 and present == rows:
                variable = f"{RESERVED}_value{next(self._numbers)}"
                self.query.connection.execute(f"SET VARIABLE {variable} = (SELECT {value} FROM {wanted} w LIMIT 1)")
                conditions.append(f"{expression_} = getvariable('{variable}')")
        return " AND ".join(conditions)

    def _create(self, query: str, name: str = "", kind: str = "TABLE") -> str:
        made = name or f"{RESERVED}_{kind.lower()}{next(self._numbers)}"
        self.query.connection.execute(f"CREATE OR REPLACE TEMP {kind} {made} AS {self.graph.expand(query)}")
        return made

    def _one(self, query: str) -> tuple[Any, ...]:
        return self.query.connection.execute(query).fetchall()[0]


def _joined(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """The tables and groups whose tokens are held inside this node's, each with the path to its token."""
    held = [edge for edge in node.edges if edge.path is not None]
    if path and not held:
        yield path, node
    for edge in held:
        yield from _joined(edge.child, f"{path}{edge.path}")
