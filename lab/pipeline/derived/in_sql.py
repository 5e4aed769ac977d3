"""Calculations that are written in SQL. Only the result is stored; lineage is worked out from the pinned inputs."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from tempfile import TemporaryDirectory

import duckdb
import polars as pl

from lab.errors import ContractError, Damaged, LabError, Refused
from lab.lineage.engine import same_rows
from lab.lineage.sql import engine
from lab.lineage.sql.bound import roundings
from lab.lineage.sql.functions import require_repeatable
from lab.lineage.sql.nodes import TOKEN
from lab.lineage.sql.query import Query, read
from lab.lineage.sql.syntax import parse
from lab.lineage.sql.trail import Trail
from lab.pipeline.context import Context
from lab.pipeline.derived.contributors import NTH, from_bytes
from lab.pipeline.derived.in_steps import InSteps
from lab.pipeline.derived.inputs import Inputs, Pick, pick_of, view_of
from lab.pipeline.derived.stored import (
    Contributors,
    Definition,
    Parameter,
    Stored,
    UncommittedRun,
    float_note,
    runs,
    zones_of,
)
from lab.pipeline.results import pruning, sql
from lab.pipeline.results.relations import FeedRows, Scanner, querying
from lab.pipeline.results.view import View
from lab.quoting import quoted
from lab.store.state import State

OUTPUT = "result"
SPARE_PLACES = 8


def method_of(stored: Stored) -> "InSql | InSteps":
    return InSql(stored) if stored.definition.language == "sql" else InSteps(stored)


def tables_of(
    context: Context, state: State, text: str, inputs: Inputs, feed: str | None = None, version: str | None = None
) -> tuple[dict[str, Pick], dict[str, tuple[Stored, str]]]:
    """What each table of a query stands for; and for those that are calculations, the run and its output.

    As in `lab sql`, `feed` is the one that `records` means, and `version` is an output version of that feed.
    """
    with engine.failing_clearly():
        named, default = sql.mentions(parse(text)), sql.default_feed(state, feed, version)
    given = {source.lower(): pick_of(source, pick) for source, pick in inputs.items()}
    if unknown := given.keys() - {".".join(path) for path in named}:
        raise ContractError(f"the query reads no table {min(unknown)}")
    picks, results = dict[str, Pick](), {}
    for path in named:
        source, of_feed = ".".join(path), sql.view_named(state, path, default)
        pick = given.get(source)
        asked = (pick["feed"].lower(), *(() if of_feed else path[1:])) if pick else path
        if of_feed and of_feed[1] in ("", "records") and (pick is None or pick["feed"].lower() == source):
            picks[source] = (pick or pick_of(source, source)) | {"feed": of_feed[0].name}
            if version and of_feed[0] is default:
                picks[source].setdefault("version", version)
        elif pick and not runs(state, pick["feed"]):
            picks[source] = pick
        elif output := sql.output_named(context, state, asked):
            picks[source], results[source] = {"feed": output[0].id if "@" in asked[0] else output[0].name}, output
        elif of_feed:
            raise ContractError(f"{source} is a view with no lineage of its own; query the table {of_feed[0].name}")
        else:
            raise sql.no_table(state, source)
    return picks, results


def run(
    context: Context,
    state: State,
    text: str,
    inputs: Inputs,
    parameters: dict[str, Parameter],
    timezone: str | None,
    favoured: pl.DataFrame | None = None,
    widening: bool = False,
) -> UncommittedRun:
    """The `favoured` rows win any tie that the last LIMIT cuts through."""
    with querying(context.files):
        picks, results = tables_of(context, state, text, inputs)
        views = {source: view_of(context, state, pick) for source, pick in picks.items() if source not in results}
        read_runs = {source: stored for source, (stored, _) in results.items()}
        box = partial(Sandbox, context, text, parameters, views, results, limited=True)
        zone = timezone or sql.zone_for(zones_of(views.values(), read_runs.values()), lambda: box("UTC").query.plan)
        result = exact(partial(box, zone), widening).query.result(favoured)
    definition = Definition(
        "",
        parameters,
        list(views),
        language="sql",
        results={source: (stored.id, output) for source, (stored, output) in results.items()},
        duckdb=duckdb.__version__,
        timezone=zone,
        timezone_named=bool(timezone),
        picks=dict(picks),
    )
    return UncommittedRun(text, definition, views, {f"output/{OUTPUT}": result}, read=read_runs)


def exact(sandbox: Callable[..., "Sandbox"], widening: bool) -> "Sandbox":
    """The query, in a form that reads no clock and rounds nothing unasked; or a refusal.

    To judge a figure that release 0.2.0 stored, `widening` gives the columns so many places that only zeros are cut.
    """
    box = sandbox()
    require_repeatable(box.query.plan)
    box = sandbox(extra_places=0) if any(roundings(box.query.plan)) else box
    if refusals := list(roundings(box.query.plan)):
        box = sandbox(extra_places=SPARE_PLACES) if widening else box
        if any(cut.kept < refusal.had for cut in roundings(box.query.plan) for refusal in refusals):
            raise refusals[0]
    return box


class Sandbox:
    """A query on a connection that can read its inputs' files and nothing else. Those last as long as the query."""

    def __init__(
        self,
        context: Context,
        text: str,
        parameters: Mapping[str, Parameter],
        views: Mapping[str, View],
        results: Mapping[str, tuple[Stored, str]],
        timezone: str,
        *,
        extra_places: int | None = None,
        limited: bool = False,
    ) -> None:
        scanner, tree = Scanner(context.files, engine.connect()), read(text, parameters)
        scanner.extra_places = extra_places
        engine.set_zone(scanner.connection, timezone)
        self.feeds: dict[str, FeedRows] = {}
        tables = {}
        for path, places in sql.mentions(tree).items():
            if (source := ".".join(path)) in views:
                feed = self.feeds[source] = FeedRows(
                    scanner, views[source], pruning.needed(views[source], tree, places)
                )
                table, rows = feed.table(source), feed.outputs
                if path[-1] == "records" and source != feed.view.feed.lower():  # there, `*` takes in the origin too
                    table = replace(table, columns=[*table.columns, *table.origin], origin=())
            else:
                stored, output = results[source]
                table = scanner.result(source, stored.file(f"output/{output}"))
                rows = table.relation
            sql.define(scanner.connection, path, f"SELECT {', '.join(map(quoted, table.columns))} FROM {rows}")
            tables[source] = table
        spill = TemporaryDirectory(prefix="lab-")
        paths = [*map(str, scanner.paths.values()), *scanner.patterns(scanner.paths)]
        engine.confine(scanner.connection, paths, spill.name)
        self.query = Query(scanner.connection, text, tables, parameters, limited=limited)
        weakref.finalize(self.query, scanner.paths.clear)
        weakref.finalize(self.query, spill.cleanup)


class InSql:
    def __init__(self, stored: Stored) -> None:
        self.stored = stored

    @cached_property
    def _inner(self) -> dict[str, tuple["InSql | InSteps", str]]:
        runs_read = {source: self.stored.inner(source) for source in self.stored.definition.results}
        return {source: (method_of(stored), output) for source, (stored, output) in runs_read.items()}

    def _sandbox(self, timezone: str | None = None) -> Sandbox:
        """As the run had it, or by today's rules in a `timezone`. Release 0.2.0 had no zone, and let it round."""
        stored, definition = self.stored, self.stored.definition
        views = {source: stored.view(source) for source in definition.inputs}
        results = {source: stored.inner(source) for source in definition.results}
        zone = timezone or definition.timezone
        box = partial(Sandbox, stored.context, stored.source, definition.parameters, views, results, zone or "UTC")
        return exact(box, widening=True) if zone else box()

    def _differs_in(self, timezone: str) -> str | None:
        """How today's rules differ from a run of release 0.2.0, if they do."""
        was = self.stored.output(OUTPUT)
        try:
            with querying(self.stored.context.files):
                now = self._sandbox(timezone).query.result(was)
        except (Damaged, Refused):
            raise
        except LabError as refusal:
            return f"today's refuse it, since {refusal}"
        return None if same_rows(was, now) else "today's give another figure."

    @cached_property
    def miscalculated(self) -> str | None:
        """Why the stored figure does not follow from the text, if it was rounded unasked or read the clock."""
        how = None if self.stored.definition.timezone else self._differs_in("UTC")
        return how and f"{self.stored.id} was stored under rules that let a query round or read the clock, and {how}"

    @cached_property
    def changed(self) -> str | None:
        """Why today's rules would give another figure from the same inputs, if they would."""
        run = self.stored
        if run.definition.timezone or self.miscalculated:
            return self.miscalculated
        for zone in sorted(zones_of([], [run]) - {"UTC"}):
            if self._differs_in(zone):
                return f"{run.id} ran in UTC, and gives another figure in its feed's time zone, {zone}."
        inner = (method.stored.id for method, _ in self._inner.values() if method.changed)
        return next((f"{run.id} read {each}, whose figure today's rules change." for each in inner), None)

    def approximate(self, output: str) -> list[str]:
        with querying(self.stored.context.files):
            return self._approximate(self._sandbox().query)

    def _approximate(self, query: Query) -> list[str]:
        return query.approximate(
            (source, name) for source, (run, of) in self._inner.items() for name in run.approximate(of)
        )

    def contributors(self, output: str, rows: pl.Series) -> Contributors:
        with querying(self.stored.context.files):
            box = self._sandbox()
            trail = Trail(box.query, self.stored.output(output), rows)
            tokens, notes = trail.contributors(), self._notes(box.query, trail)
        own = {
            source: (feed.view, feed.identities(tokens[source]))
            for source, feed in box.feeds.items()
            if source in tokens
        }
        inner = {
            source: method.contributors(of, tokens[source])
            for source, (method, of) in self._inner.items()
            if source in tokens and tokens[source].len()
        }

        def proves() -> bool:
            for run in (self, *(method for method, _ in self._inner.values())):
                if run.miscalculated:
                    raise Refused(f"{run.miscalculated} It is not proved; see `lab refresh {run.stored.name}`.")
            given = {source: from_bytes(*own[source]).with_columns(box.feeds[source].token()) for source in own}
            for source in self._inner.keys() & tokens.keys():
                stored, of = self.stored.inner(source)
                given[source] = stored.output(of)[tokens[source]].with_columns(tokens[source].alias(TOKEN))
            with querying(self.stored.context.files):
                return all(each.proves() for each in inner.values()) and trail.proves(given)

        through = {f"{source}/{each}": origin for source in inner for each, origin in inner[source].origins.items()}
        notes += [f"In {source}: {note}" for source, each in inner.items() for note in each.notes]
        conditions = [f"{source}/{own}" for source, each in inner.items() for own in each.conditions]
        return Contributors(own | through, proves, notes, box.query.read_by_conditions + conditions)

    def _notes(self, query: Query, trail: Trail) -> list[str]:
        notes = [float_note(column) for column in self._approximate(query)]
        for total, count in trail.missing().items():
            notes.append(f"{total} left out {count:,} missing value{'' if count == 1 else 's'}.")
        for table, times in trail.repeated().items():
            often = "twice" if times == 2 else f"up to {times:,} times"
            notes.append(f"A join repeats rows of {table}, so a record that is listed once counts {often} in a sum.")
        notes += [self.changed] if self.changed else []
        if query.read_by_conditions:
            notes.append(
                f"Conditions read {', '.join(query.read_by_conditions)}. Records that only chose rows are not listed."
            )
        return notes

    def reached(self, source: str, batch: str, records: Sequence[int] | pl.Series | None) -> pl.DataFrame:
        with querying(self.stored.context.files):
            box, result = self._sandbox(), self.stored.output(OUTPUT)
            if source in self.stored.definition.inputs:
                table, stopped, items = source, [], self._tokens(box.feeds[source], batch, records)
            else:
                table = next(each for each in self._inner if source.startswith(f"{each}/"))
                method, output = self._inner[table]
                ends = method.reached(source.removeprefix(f"{table}/"), batch, records)
                stopped = [
                    ends.filter(pl.col("outcome") != "emitted").with_columns(step=pl.lit(f"{table}/") + pl.col("step"))
                ]
                items = ends.filter(outcome="emitted", step=output).select("record", item="row")
            trail = Trail(box.query, result, pl.int_range(result.height, eager=True))
            rows = items.join(trail.reached(table, items["item"].drop_nulls().unique()), on="item", how="left")
        arrived = pl.col("row").is_not_null()
        doubt = ", though a condition may have read it" if table in box.query.read_by_conditions else ""
        ends = rows.select(
            "record",
            outcome=pl.when(arrived).then(pl.lit("emitted")).otherwise(pl.lit("filtered_out")),
            step=pl.when(arrived).then(pl.lit(OUTPUT)).otherwise(pl.lit("query")),
            detail=pl.when(~arrived).then(pl.lit(f"in no row of the result{doubt}")),
            row="row",
        )
        return pl.concat([ends, *stopped])

    def _tokens(self, feed: FeedRows, batch: str, records: Sequence[int] | pl.Series | None) -> pl.DataFrame:
        """Each row of these records, as its `record` and its `item`. One in a part that was not read has no item."""
        view, numbers = feed.view, None if records is None else pl.Series(records, dtype=pl.Int64)
        scans = (scan for part in view.only({batch}).retained for scan in view.scan(part, {}, numbers))
        rows = pl.concat(scan.select("_batch", "_record").collect() for scan in (view.no_rows().lazy(), *scans))
        item = feed.token() if batch in feed.before else pl.lit(None, pl.Int64)
        return rows.with_columns(NTH).select(record="_record", item=item)
