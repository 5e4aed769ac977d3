"""One query over some tables: its nodes, its result, and what can be said of it without running it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import duckdb
import polars as pl
from duckdb.sqltypes import DuckDBPyType

from lab.errors import ContractError
from lab.lineage.sql import planner
from lab.lineage.sql.bound import FLOAT, LABEL, ColumnSources, plan_of
from lab.lineage.sql.engine import define_quotient, frame_of, is_float, portable
from lab.lineage.sql.functions import require_repeatable
from lab.lineage.sql.nodes import TOKEN, Graph, InputTable, Node, Scope, same, select_list
from lab.lineage.sql.stages import Sorting, ordered
from lab.lineage.sql.syntax import RESERVED, Tree, Unsupported, everything, expression, parse
from lab.quoting import literal

ORIGIN = ("_batch", "_record", "_line")
Parameters = Mapping[str, str | int | bool]


def read(text: str, parameters: Parameters) -> Tree:
    """A query's tree with its parameters in place, if the query is one that can be stored."""
    if RESERVED in text.lower() or f"{RESERVED}_" in str(parameters):
        raise ContractError(f"names that start with {RESERVED} are reserved")
    tree = parse(text)
    require_repeatable(tree)
    used = {part["identifier"] for part in everything(tree) if part.get("class") == "PARAMETER"}
    if missing := used - parameters.keys():
        raise ContractError(f"the query needs a value for ${min(missing)}; give it as a parameter (--set NAME=TEXT)")
    if unknown := parameters.keys() - used:
        raise ContractError(f"the query has no parameter ${min(unknown)}")
    return with_values(tree, {name: literal(value) for name, value in parameters.items()})


def with_values(query: Tree, values: Mapping[str, str]) -> Tree:
    """A copy of a tree, with SQL in place of these parameters."""

    def filled(part: Tree) -> Tree:
        is_given = part.get("class") == "PARAMETER" and part["identifier"] in values
        return expression(values[part["identifier"]]) | {"alias": part["alias"]} if is_given else part

    return filled(json.loads(json.dumps(query), object_hook=filled))


def names_origin(query: Tree) -> bool:
    references = (part["column_names"][-1] for part in everything(query) if part.get("class") == "COLUMN_REF")
    return any(each.lower() in ORIGIN for each in references)


def runs_as_written(query: Tree) -> bool:
    """DuckDB has no columns that `*` leaves out, and does not yet take QUALIFY beside GROUP BY ALL. The stages do."""
    by_all = (part for part in everything(query) if part.get("aggregate_handling") == "FORCE_AGGREGATES")
    return not names_origin(query) and not any(select["qualify"] for select in by_all)


class Query:
    """`tables` has each input by its name in lower case. The connection must have a view of that name too."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        text: str,
        tables: Mapping[str, InputTable],
        parameters: Parameters | None = None,
        limited: bool = False,
    ) -> None:
        self.connection, self.text, self.parameters = connection, text, dict(parameters or {})
        tree = read(text, self.parameters)
        # In DuckDB 2.0.1 this optimiser fails on an aggregate of a correlated aggregate.
        connection.execute("SET disabled_optimizers = 'join_elimination'")
        define_quotient(connection, text)
        self.graph = Graph(connection, tables, names_origin(tree), limited)
        self._can_run_text = runs_as_written(tree)
        self.root, self.sorting = self._plan(tree)
        self.names = self._named(f"FROM {self.root.rows}").columns
        if refusal := next((node.refusal for node in self.root.below if node.refusal), None):
            raise Unsupported(refusal)

    def _plan(self, tree: Tree) -> tuple[Node, Sorting]:
        scope = Scope(self.graph, planner.plan)
        try:
            root, sorting = planner.plan_unsorted(tree, scope)
        except duckdb.Error as error:
            if not self._can_run_text:
                raise
            self._as_written()  # so that a mistake is reported in the user's own words
            raise Unsupported(f"a form that could not be taken apart ({str(error).splitlines()[0]})") from error
        if self._can_run_text:
            written = self._as_written()
            if written.types != root.types[: len(root.names)]:
                raise Unsupported("a form whose columns could not be followed")
            root.names = written.columns
        if sorting.offset:  # equal rows on either side of it could not be told apart by their values
            return ordered(scope, root, sorting), Sorting()
        return root, sorting

    def _as_written(self) -> duckdb.DuckDBPyRelation:
        return self.connection.sql(self.text, params=self.parameters or None)

    def _named(self, rows: str) -> duckdb.DuckDBPyRelation:
        return self.graph.describe(f"FROM (SELECT {self.root.titled} {rows})")

    def result(self, favoured: pl.DataFrame | None = None) -> pl.DataFrame:
        """The query runs as written, unless its answer depends on ties. Those then fall in the records' order.

        The `favoured` rows win any tie that the last LIMIT cuts through.
        """
        root, sorting = self.root, self.sorting
        if favoured is not None and sorting.limit:
            loses = f"NOT EXISTS (FROM {self.register(favoured)} w WHERE {same(self.exact_columns)})"
            rows = f"FROM {root.rows} r ORDER BY {', '.join([*sorting.keys, loses, TOKEN])} {sorting.limit}"
            return frame_of(self._named(rows))
        if self.graph.breaks_ties or not self._can_run_text:
            return frame_of(self._named(f"FROM {root.rows}" if sorting == Sorting() else sorting.of(root)))
        frame = frame_of(self._as_written())
        frame.columns = self.names
        return frame

    @property
    def shown(self) -> list[tuple[str, DuckDBPyType]]:
        """The slot and type of each column of the result."""
        return list(zip(self.root.slots[: len(self.names)], self.root.types, strict=False))

    @property
    def exact_columns(self) -> list[tuple[str, str]]:
        """Each column of a computed row `r` with that of a stored row `w`, but for the floats."""
        return [(portable(f"r.{each}", dtype), f"w.{each}") for each, dtype in self.shown if not is_float(dtype)]

    def register(self, result: pl.DataFrame) -> str:
        """Rows of a result as a relation that compares with the root's, with their numbers as `row`."""
        stored = result.rename({title: each for title, (each, _) in zip(result.columns, self.shown, strict=True)})
        stored = stored.with_columns(pl.col(pl.Int128, pl.UInt128).cast(pl.String), row=pl.int_range(pl.len()))
        self.connection.register(f"{RESERVED}_stored", stored)
        typed = (
            f"CAST({each} AS {dtype}) AS {each}" if portable(each, dtype) == each and dtype.id != "null" else each
            for each, dtype in self.shown
        )
        return f"(SELECT {', '.join(typed)}, row FROM {RESERVED}_stored)"

    @property
    def read_by_conditions(self) -> list[str]:
        """The tables that conditions read: their rows chose others, and are in no value for that."""
        read = {each for node in self.root.below for each in self.graph.mentioned(node.sql, "whole")}
        for node in reversed(self.graph.nodes):  # a node mentions only earlier ones
            if node in read:
                read.update(self.graph.mentioned(node.sql))
        return sorted({node.table for node in read if node.table})

    @cached_property
    def plan(self) -> Tree:
        return self._bound(self.sorting.of(self.root))

    def _bound(self, sql: str) -> Tree:
        """Stages as DuckDB binds them, with a label in place of each input's column, so that no file is in the plan."""
        labelled = {}
        for node in (node for node in self.graph.nodes if node.table):
            labels = [f"CAST('{LABEL} {node.number} {place}' AS {dtype})" for place, dtype in enumerate(node.types)]
            labelled[node.number] = f"(SELECT {select_list(labels, 'CAST(0 AS BIGINT)')})"
        return plan_of(self.connection, replace(self.graph, kept=labelled).expand(sql))

    def summed(self, stage: Node) -> list[Node]:
        """For each sum or mean, the first table that it reads. A later one, such as rates, is meant to repeat."""
        sums = ColumnSources(self._bound(stage.sql)).summed["grouping" if stage.reduces else "window"]
        return [self.graph.nodes[min(read)[0]] for made in sums if (read := made - {FLOAT})]

    def approximate(self, stored: Iterable[tuple[str, str]] = ()) -> list[str]:
        """The columns that went through a float: here, or as a (table, column) before that was `stored`."""
        leaves = [(node, column) for table, column in stored for node in self.graph.nodes if node.table == table]
        floats = {FLOAT, *((node.number, node.names.index(column)) for node, column in leaves)}
        return [name for name, made in zip(self.names, ColumnSources(self.plan).columns, strict=False) if made & floats]
