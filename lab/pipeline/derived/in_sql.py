"""Calculations that are written in SQL. Only the result is stored; lineage is worked out from the pinned inputs."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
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
from lab.pipeline.derived.calculation import Calculation
from lab.pipeline.derived.contributors import NTH, Contributors, float_note, from_bytes
from lab.pipeline.derived.in_steps import StepsCalculation
from lab.pipeline.derived.inputs import Inputs, Pick, pick_of
from lab.pipeline.derived.stored import Stored, runs, zones_of
from lab.pipeline.results import pruning, sql
from lab.pipeline.results.relations import FeedRows, Scanner, querying
from lab.quoting import quoted
from lab.store.entries import Calculated
from lab.store.state import State
from lab.wording import counted

OUTPUT = "result"
SPARE_PLACES = 8


def opened(context: Context, entry: Calculated) -> Calculation:
    """Only steps store their inputs' origins. A run's definition would say so too, but a purge removes that."""
    has_steps = any(key.startswith("origin/") for key in entry.payloads)
    return StepsCalculation(context, entry) if has_steps else SqlCalculation(context, entry)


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


class Sandbox:
    """A query on a connection that can read its inputs' files and nothing else. Those last as long as the query."""

    def __init__(self, run: Stored, timezone: str, extra_places: int | None = None) -> None:
        scanner, tree = Scanner(run.context.files, engine.connect()), read(run.source, run.definition.parameters)
        scanner.extra_places = extra_places
        engine.set_zone(scanner.connection, timezone)
        self.feeds: dict[str, FeedRows] = {}
        tables = {}
        for path, places in sql.mentions(tree).items():
            if view := run.views.get(source := ".".join(path)):
                feed = self.feeds[source] = FeedRows(scanner, view, pruning.needed(view, tree, places))
                table, rows = feed.table(source), feed.outputs
                if path[-1] == "records" and source != view.feed.lower():  # there, `*` takes in the origin too
                    table = replace(table, columns=[*table.columns, *table.origin], origin=())
            else:
                stored, output = run.inner[source]
                table = scanner.result(source, stored.file(f"output/{output}"))
                rows = table.relation
            sql.define(scanner.connection, path, f"SELECT {', '.join(map(quoted, table.columns))} FROM {rows}")
            tables[source] = table
        spill = TemporaryDirectory(prefix="lab-")
        paths = [*map(str, scanner.paths.values()), *scanner.patterns(scanner.paths)]
        engine.confine(scanner.connection, paths, spill.name)
        is_new = not run.entry.payloads
        self.query = Query(scanner.connection, run.source, tables, run.definition.parameters, limited=is_new)
        weakref.finalize(self.query, scanner.paths.clear)
        weakref.finalize(self.query, spill.cleanup)


class SqlCalculation(Calculation):
    def compute(self, favoured: pl.DataFrame | None, widening: bool) -> None:
        """The `favoured` rows win any tie that the last LIMIT cuts through."""
        with querying(self.context.files):
            zone = sql.zone_for(zones_of([], [self]), lambda: Sandbox(self, "UTC").query.plan)
            self.tables = {f"output/{OUTPUT}": self._exact(zone, widening).query.result(favoured)}
        self.definition.timezone, self.definition.duckdb = zone, duckdb.__version__

    def _exact(self, zone: str, widening: bool = True) -> Sandbox:
        """The query, in a form that reads no clock and rounds nothing unasked; or a refusal.

        To judge a figure of release 0.2.0, `widening` gives the columns so many places that only zeros are cut.
        """
        box = Sandbox(self, zone)
        require_repeatable(box.query.plan)
        box = Sandbox(self, zone, extra_places=0) if any(roundings(box.query.plan)) else box
        if refusals := list(roundings(box.query.plan)):
            box = Sandbox(self, zone, SPARE_PLACES) if widening else box
            if any(cut.kept < refusal.had for cut in roundings(box.query.plan) for refusal in refusals):
                raise refusals[0]
        return box

    @contextmanager
    def _as_it_ran(self) -> Iterator[Sandbox]:
        """Release 0.2.0 had no zone, and let a query round."""
        with querying(self.context.files):
            yield self._exact(self.timezone) if self.definition.timezone else Sandbox(self, "UTC")

    @cached_property
    def _read(self) -> dict[str, tuple[Calculation, str]]:
        return {source: (opened(self.context, run.entry), output) for source, (run, output) in self.inner.items()}

    def _differs_in(self, zone: str) -> str | None:
        """How today's rules differ from a run of release 0.2.0, if they do."""
        was = self.result
        try:
            with querying(self.context.files):
                now = self._exact(zone).query.result(was)
        except (Damaged, Refused):
            raise
        except LabError as refusal:
            return f"today's refuse it, since {refusal}"
        return None if same_rows(was, now) else "today's give another figure."

    @cached_property
    def _miscalculated(self) -> str | None:
        """Why the stored figure does not follow from the text, if it was rounded unasked or read the clock."""
        how = None if self.definition.timezone else self._differs_in("UTC")
        return how and f"{self.id} was stored under rules that let a query round or read the clock, and {how}"

    @cached_property
    def changed(self) -> str | None:
        if self.purged or self.definition.timezone:
            return None
        if self._miscalculated:
            return self._miscalculated
        for zone in sorted(zones_of([], [self]) - {"UTC"}):
            if self._differs_in(zone):
                return f"{self.id} ran in UTC, and gives another figure in its feed's time zone, {zone}."
        inner = (run.id for run, _ in self._read.values() if run.changed)
        return next((f"{self.id} read {each}, whose figure today's rules change." for each in inner), None)

    def approximate(self, output: str) -> list[str]:
        with self._as_it_ran() as box:
            return self._approximate(box.query)

    def _approximate(self, query: Query) -> list[str]:
        floats = ((source, name) for source, (run, output) in self._read.items() for name in run.approximate(output))
        return query.approximate(floats)

    def contributors(self, output: str, rows: pl.Series) -> Contributors:
        with self._as_it_ran() as box:
            trail = Trail(box.query, self.result, rows)
            tokens, notes = trail.contributors(), self._notes(box.query, trail)
        feeds = {source: feed for source, feed in box.feeds.items() if source in tokens}
        own = {source: (feed.view, feed.identities(tokens[source])) for source, feed in feeds.items()}
        read = {source: each for source, each in self._read.items() if source in tokens}
        inner = {name: run.contributors(of, tokens[name]) for name, (run, of) in read.items() if tokens[name].len()}

        def proves() -> bool:
            for run in (self, *(run for run, _ in self._read.values())):
                if isinstance(run, SqlCalculation) and run._miscalculated:
                    raise Refused(f"{run._miscalculated} It is not proved; see `lab refresh {run.name}`.")
            given = {source: from_bytes(*own[source]).with_columns(feed.token()) for source, feed in feeds.items()}
            for source, (run, of) in read.items():
                given[source] = run.output(of)[tokens[source]].with_columns(tokens[source].alias(TOKEN))
            with querying(self.context.files):
                return all(each.proves() for each in inner.values()) and trail.proves(given)

        found = Contributors(dict(own), proves, notes, box.query.read_by_conditions)
        for source, each in inner.items():
            found.origins |= {f"{source}/{name}": origin for name, origin in each.origins.items()}
            found.notes += [f"In {source}: {note}" for note in each.notes]
            found.conditions += [f"{source}/{name}" for name in each.conditions]
        return found

    def _notes(self, query: Query, trail: Trail) -> list[str]:
        notes = [float_note(column) for column in self._approximate(query)]
        notes += [f"{total} left out {counted(count, 'missing value')}." for total, count in trail.missing().items()]
        for table, times in trail.repeated().items():
            often = "twice" if times == 2 else f"up to {times:,} times"
            notes.append(f"A join repeats rows of {table}, so a record that is listed once counts {often} in a sum.")
        notes += [self.changed] if self.changed else []
        if chose := ", ".join(query.read_by_conditions):
            notes.append(f"Conditions read {chose}. Records that only chose rows are not listed.")
        return notes

    def ends(self, source: str, batch: str, records: pl.Series | None) -> pl.DataFrame:
        with self._as_it_ran() as box:
            if source in box.feeds:
                table, stopped, items = source, [], _tokens(box.feeds[source], batch, records)
            else:
                table = next(each for each in self._read if source.startswith(f"{each}/"))
                run, output = self._read[table]
                ends = run.ends(source.removeprefix(f"{table}/"), batch, records)
                stopped = [ends.filter(pl.col("outcome") != "emitted").with_columns(step=f"{table}/" + pl.col("step"))]
                items = ends.filter(outcome="emitted", step=output).select("record", item="row")
            result = self.result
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


def _tokens(feed: FeedRows, batch: str, records: pl.Series | None) -> pl.DataFrame:
    """Each row of these records, as its `record` and its `item`. One in a part that was not read has no item."""
    scans = (scan for part in feed.view.only({batch}).retained for scan in feed.view.scan(part, {}, records))
    rows = pl.concat(scan.select("_batch", "_record").collect() for scan in (feed.view.no_rows().lazy(), *scans))
    item = feed.token() if batch in feed.before else pl.lit(None, pl.Int64)
    return rows.with_columns(NTH).select(record="_record", item=item)
