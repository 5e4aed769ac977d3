"""The tables that SQL can name in one snapshot of the ledger. Only those that a query names are built."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from itertools import accumulate, chain, pairwise
from typing import Any, TypeAlias

import duckdb
import polars as pl
from duckdb import DuckDBPyConnection

from lab.errors import ContractError, LabError, Refused
from lab.lineage.sql import engine
from lab.lineage.sql.bound import LABEL, depends_on_zone, plan_of, roundings
from lab.lineage.sql.functions import GENERATORS
from lab.lineage.sql.nodes import TOKEN, InputTable
from lab.lineage.sql.query import ORIGIN, Query, names_origin, runs_as_written, with_values
from lab.lineage.sql.syntax import RESERVED, Tree, everything, function_name, parse, query_text, table_text, words
from lab.pipeline.context import Context
from lab.pipeline.derived.stored import Stored, runs, zones_of
from lab.pipeline.results import pruning, tables
from lab.pipeline.results.relations import FeedRows, Scanner, querying
from lab.pipeline.results.view import View
from lab.quoting import literal, quoted
from lab.store.state import Feed, State
from lab.wording import warn

Path: TypeAlias = tuple[str, ...]  # a table's name with its schema, if it has one, in lower case

FRAME = f"{RESERVED}_frame"
VIEWS = ("records", "totals", "receipts", "lineage", "batches", "attempts")
DATABASES = ("memory", "system", "temp")  # DuckDB would take a schema of such a name for its own database


def mentions(query: Tree) -> dict[Path, list[Tree]]:
    """Each table that a query names, with the places where it stands. Where a CTE is in scope, its name is no table."""
    found: dict[Path, list[Tree]] = defaultdict(list)

    def search(part: Any, ctes: set[Path]) -> None:
        if isinstance(part, dict):
            if part.get("type") == "RECURSIVE_CTE_NODE":
                ctes = ctes | {(part["cte_name"].lower(),)}
            for cte in part.get("cte_map", {"map": []})["map"]:
                search(cte["value"], ctes)
                ctes = ctes | {(cte["key"].lower(),)}
            if part.get("type") == "BASE_TABLE":
                path = tuple(each.lower() for each in part["qualified_name"]["path"])
                if path not in ctes:
                    found[path].append(part)
            part = [each for key, each in part.items() if key != "cte_map"]
        for each in part if isinstance(part, list) else ():
            search(each, ctes)

    search(query, set())
    return found


def output_named(context: Context, state: State, path: Path) -> tuple[Stored, str] | None:
    """`value`, `"value@2"`, or `value.output`."""
    found = [entry for entry in runs(state) if path[0] in (entry.name.lower(), entry.id.lower())]
    if not found or len(path) > 2:
        return None
    if len(spellings := {entry.name for entry in found}) > 1:
        raise Refused(f"SQL cannot tell the calculations {' and '.join(sorted(spellings))} apart")
    stored = Stored(context, found[-1])
    asked = next((each for each in stored.names("output") if (each.lower(),) == path[1:]), ".".join(path[1:]))
    return stored, stored.output_name(asked or None)


def view_named(state: State, path: Path, default: Feed | None) -> tuple[Feed, str] | None:
    """`payments.totals`, or `totals` of the default feed. The view "" is the table that has the feed's own name."""
    feed = next((feed for feed in state.feeds.values() if feed.name.lower() == path[-2:][0]), None)
    if len(path) == 1 and feed:
        return feed, ""
    feed = feed if len(path) > 1 else default
    return (feed, path[-1]) if feed and path[-1] in VIEWS and path[:-2] in ((), ("memory",)) else None


def default_feed(state: State, feed: str | None, version: str | None) -> Feed | None:
    """The feed whose views need no prefix: the one that is named, or the only one."""
    if feed:
        return state.feed(feed)
    if version and len(state.feeds) != 1:
        raise LabError("name the feed whose output version you mean")
    return next(iter(state.feeds.values())) if len(state.feeds) == 1 else None


def define(connection: DuckDBPyConnection, path: Path, query: str, kind: str = "VIEW") -> None:
    """A name without a schema is temporary, so that no feed's schema can collide with it."""
    if len(path) == 1:
        connection.execute(f"CREATE OR REPLACE TEMP {kind} {quoted(path[0])} AS {query}")
        return
    connection.execute(f"CREATE SCHEMA IF NOT EXISTS memory.{quoted(path[-2])}")
    connection.execute(f"CREATE OR REPLACE {kind} memory.{quoted(path[-2])}.{quoted(path[-1])} AS {query}")


def zone_for(zones: set[str], plan: Callable[[], Tree]) -> str:
    """The one time zone of a query's inputs. If they have several, the query must be one that needs none."""
    if len(zones) > 1 and (not (bound := plan()) or depends_on_zone(bound)):
        raise LabError(f"the query reads timestamps of {' and '.join(sorted(zones))}; name its zone with --timezone")
    return min(zones) if len(zones) == 1 else "UTC"


class Catalogue:
    """Views for queries that are not stored."""

    def __init__(self, context: Context, state: State, feed: str | None, version: str | None) -> None:
        self.context, self.state, self.version = context, state, version
        self.default = default_feed(state, feed, version)
        self.connection = engine.connect()
        self.scanner = Scanner(context.files, self.connection)
        self.traceable: dict[str, InputTable] = {}
        self._views: dict[str, View] = {}
        self._runs: dict[str, Stored] = {}

    def whole(self, timezone: str | None = None) -> DuckDBPyConnection:
        """The connection with every table, for queries that are not seen here and so cannot be judged."""
        self.scanner.extra_places = 0
        self._add_all()
        engine.define_quotient(self.connection)
        views = [view for view in self._views.values() if self.default is None or view.feed == self.default.name]
        if len(zones := {timezone} if timezone else zones_of(views, [])) > 1:
            warn("The feeds' time zones differ, so SQL has UTC until you SET TimeZone.")
        engine.set_zone(self.connection, min(zones) if len(zones) == 1 else "UTC")
        return self.connection

    def _paths(self) -> list[Path]:
        feeds = list(self.state.feeds.values())
        paths: list[Path] = [(feed.name.lower(), view) for feed in feeds for view in VIEWS]
        paths += [(view,) for view in VIEWS if self.default] + [(feed.name.lower(),) for feed in feeds]
        latest = {entry.name.lower(): entry for entry in runs(self.state)}
        for entry in (entry for entry in runs(self.state) if entry.id not in self.context.state.purged):
            outputs = Stored(self.context, entry).names("output")
            for title in [entry.id, *([entry.name] if entry is latest[entry.name.lower()] else [])]:
                paths += [(title.lower(), output.lower()) for output in outputs if len(outputs) > 1]
                paths += [(title.lower(),)] if len(outputs) == 1 or "result" in outputs else []
        return list(dict.fromkeys(paths))

    def _add_all(self) -> None:
        for path in self._paths():
            with suppress(Refused, NoSuchView):  # names that differ only in case, or a view that a feed lacks
                self.add(path)

    def add(self, path: Path, query: Tree | None = None, places: Iterable[Tree] = ()) -> bool:
        """Define a name, if it is one of the store's. `places` are where `query` has it."""
        if named := view_named(self.state, path, self.default):
            rows = self._of_feed(*named, ".".join(path), query, list(places))
            if isinstance(rows, str):
                define(self.connection, path, rows)
            else:
                self.connection.register(FRAME, rows)
                define(self.connection, path, f"FROM {self.scanner.relation(f'FROM {FRAME}')}", "TABLE")
                self.connection.unregister(FRAME)
        elif output := output_named(self.context, self.state, path):
            stored, title = output
            table = self.scanner.result(".".join(path), stored.file(f"output/{title}"))
            self.traceable[table.name] = table
            define(self.connection, path, f"SELECT * EXCLUDE ({TOKEN}) FROM {table.relation}")
            if query and stored.id not in self._runs:
                warn(*stored.caveats)
            self._runs[stored.id] = stored
        return bool(named or output)

    def _view(self, feed: Feed) -> View:
        if feed.name not in self._views:
            view = View.of(self.context, self.state, feed.name, self.version if feed is self.default else None)
            warn(*view.caveats, *view.purge_notice())
            self._views[feed.name] = view
        return self._views[feed.name]

    def _of_feed(self, feed: Feed, kind: str, title: str, query: Tree | None, places: list[Tree]) -> str | pl.DataFrame:
        if kind in ("batches", "attempts"):
            return (tables.batches if kind == "batches" else tables.attempts)(self.state, feed.name)
        if feed.current is None:
            raise NoSuchView(f"nothing has been applied to {feed.name} yet, so it has only batches and attempts")
        view = self._view(feed)
        if kind == "totals":
            if view.contract.totals is None:
                raise NoSuchView(f"output version {view.version.name} of {feed.name} declares no [totals]")
            return view.totals()
        if kind in ("lineage", "receipts"):
            every = (View.of(self.context, self.state, feed.name, each) for each in feed.versions)
            lineage = " UNION ALL BY NAME ".join(FeedRows(self.scanner, each).lineage() for each in every)
            left_out = "EXCLUDE (transformation, artifact, file, line)" if kind == "receipts" else ""
            return f"SELECT * {left_out} FROM ({lineage})"
        rows = FeedRows(self.scanner, view, pruning.needed(view, query, places) if query else None)
        if kind == "records":
            return rows.select(*ORIGIN)
        self.traceable[title] = rows.table(title)
        return rows.select(*(ORIGIN if query and names_origin(query) else ()))

    def run(self, text: str, parameters: Iterable[object], timezone: str | None = None) -> pl.DataFrame:
        given = list(parameters)
        with querying(self.context.files):
            try:
                query = deepcopy(parse(text))
            except (ContractError, RecursionError):  # it is no single SELECT, so what it names is not known
                self.whole(timezone)
                *earlier, last = statements(text) or [text]
                for statement in earlier:
                    self.connection.execute(self._judged(statement, []))
                return self._frame(self._judged(last, given), given)
            if query == parse("SHOW TABLES"):
                names = sorted(path[0] for path in self._paths() if len(path) == 1)
                return pl.Series("name", names, pl.String).to_frame()
            engine.define_quotient(self.connection, text)
            named = mentions(query)
            found = self._add_named(query, named)
            clashing = (path for path in found if path[0] in DATABASES and len(path) == 2)
            for place in (place for path in clashing for place in named[path]):
                place["qualified_name"]["path"].insert(0, "memory")
                place["catalog_name"] = "memory"
                text = query_text(query)
            is_traceable = found and len(self.traceable) == len(found) and not given

            def planned() -> Tree:
                with suppress(ContractError, duckdb.Error):
                    return self._plan(query, given)
                with suppress(ContractError, duckdb.Error):  # the stages list the values of a PIVOT, so they have one
                    return Query(self.connection, text, self.traceable).plan if is_traceable else {}
                return {}

            plan, zones = planned(), zones_of(self._views.values(), self._runs.values())
            engine.set_zone(self.connection, timezone or zone_for(zones, lambda: plan))
            if not plan or any(roundings(plan)):
                self.scanner.extra_places = 0
                self._add_named(query, named)
                if refusal := next(roundings(planned()), None):
                    raise refusal
            if not runs_as_written(query) and is_traceable:
                with suppress(ContractError):
                    return Query(self.connection, text, self.traceable).result()
            return self._frame(text, given)

    def _judged(self, statement: str, given: list[object]) -> str:
        """A statement of a script, unless the query in it would round."""
        plan: Tree = {}
        with suppress(ContractError, duckdb.Error, RecursionError):  # it has none, or will fail by itself
            plan = self._plan(deepcopy(query_in(statement)), given)
        if refusal := next(roundings(plan), None):
            raise refusal
        return statement

    def _plan(self, query: Tree, given: list[object]) -> Tree:
        """With labels for the tables' rows, and with the parameters that may have decimal places."""
        spelt = {str(n): literal(value) for n, value in enumerate(given, 1) if isinstance(value, str)}
        spelt |= {str(n): f"{value:f}" for n, value in enumerate(given, 1) if isinstance(value, Decimal)}
        query = with_values(query, spelt)
        for place in chain(*mentions(query).values()):
            rows, alias = self.connection.sql(f"FROM {table_text(place)}"), place["alias"] or place["table_name"]
            typed = zip(rows.columns, rows.types, strict=True)
            labels = ", ".join(f"CAST('{LABEL}' AS {dtype}) AS {quoted(name)}" for name, dtype in typed)
            place.clear()
            place.update(parse(f"FROM (SELECT {labels}) {quoted(alias)}")["from_table"])
        return plan_of(self.connection, query_text(query))

    def _add_named(self, query: Tree, named: Mapping[Path, list[Tree]]) -> list[Path]:
        """Define the store's tables that a query names, and return those."""
        found = []
        for path in named:
            places = [place for other in named if other[-1] == path[-1] for place in named[other]]
            own = path[-1:] if set(path[:-1]) <= {"main", *DATABASES} else path  # `main.sales` is `sales`
            if added := next((each for each in dict.fromkeys([path, own]) if self.add(each, query, places)), None):
                found.append(added)
            elif _is_plain_name(path) and not _looks_around(query):
                raise no_table(self.state, path[0])
        if _looks_around(query):
            self._add_all()
        return found

    def _frame(self, text: str, parameters: list[object]) -> pl.DataFrame:
        relation = self.connection.sql(text, params=parameters)
        return pl.DataFrame() if relation is None else engine.frame_of(relation)


class NoSuchView(LabError):
    """A feed does not have this view yet."""


def no_table(state: State, title: str) -> LabError:
    known = ", ".join([*state.feeds, *dict.fromkeys(entry.name for entry in runs(state))]) or "none"
    advice = f" Say whose, as in FEED.{title}." if title in VIEWS else ""
    return LabError(f"the query reads {title}, which is no feed or calculation; this store has {known}.{advice}")


def statements(script: str) -> list[str]:
    encoded = script.encode()
    cuts = [-1, *(start for start, word in words(script) if word == ";"), len(encoded)]
    return [text for start, end in pairwise(cuts) if words(text := encoded[start + 1 : end].decode())]


def query_in(statement: str) -> Tree:
    """The query that a statement is, or ends with as CREATE TABLE and INSERT do, or has in brackets as COPY does."""
    encoded, tokens = statement.encode(), words(statement)
    depths = list(accumulate(((word == "(") - (word == ")") for _, word in tokens), initial=0))  # before each token
    for first, (start, _) in enumerate(tokens):
        opening = next((tokens[n][1] for n in range(first, len(tokens)) if tokens[n][1] != "("), "")
        if opening.lower() in ("select", "with", "from"):
            end = next((tokens[n][0] for n in range(first, len(tokens)) if depths[n + 1] < depths[first]), None)
            with suppress(ContractError):
                return parse(encoded[start:end].decode())
    raise ContractError("the statement holds no query")


def _is_plain_name(path: Path) -> bool:
    """As opposed to a file's, which DuckDB would read."""
    return len(path) == 1 and "." not in path[0]


def _looks_around(query: Tree) -> bool:
    """Whether a query may ask which tables there are, or name one in a string."""
    for part in everything(query):
        if part.get("type") == "SHOW_REF" and not part.get("query"):
            return True
        if part.get("type") == "TABLE_FUNCTION" and function_name(part["function"]) not in GENERATORS:
            return True
    return any(path[0].startswith(("information_schema", "pg_", "duckdb_", "sqlite_")) for path in mentions(query))
