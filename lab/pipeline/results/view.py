"""Reading results: one output version of one feed, as of one commit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime

import polars as pl

from lab.errors import LabError, NotFound
from lab.feeds.contract import Contract
from lab.pipeline import outcomes, versions
from lab.pipeline.context import Context
from lab.pipeline.results.selection import Where, matching
from lab.store import entries as e
from lab.store import segments
from lab.store.ledger import aware
from lab.store.state import Feed, State, Version

LINEAGE = pl.Schema(
    {
        "artifact": pl.String(),
        "file": pl.String(),
        "record": pl.Int64(),
        "line": pl.Int64(),
        "batch": pl.String(),
        "attempt": pl.String(),
    }
)


def choose_publication(
    state: State,
    feed: Feed,
    version: Version,
    number: int | None,
    effective_on: date | None,
    received_by: datetime | None,
) -> e.Admitted | None:
    if number is not None:
        found = next((a for a in feed.admissions if a.publication == number and a.number in version.filled), None)
        if found is None:
            raise NotFound(f"{feed.name} has no publication {number} in {version.name}; see `lab publications`")
        return found
    standing = [a for a in feed.active.values() if a.publication and a.number in version.filled]
    if received_by:
        standing = [a for a in standing if state.batches[a.batch].received_at <= aware(received_by)]
    if effective_on:
        dated = (a for a in standing if a.effective and a.effective <= effective_on)
        standing = sorted(dated, key=lambda a: (a.effective, a.number))
    if not standing and (received_by or effective_on):
        raise NotFound(f"{feed.name} has no publication that was effective or received by then")
    return standing[-1] if standing else None


@dataclass
class View:
    """The parts that one snapshot of the ledger names. Files never change, so a view never does."""

    context: Context
    feed: str
    version: Version
    contract: Contract
    commit: int
    parts: list[e.Part] = field(default_factory=list)
    admission: e.Admitted | None = None  # of a replacement feed: the publication shown
    caveats: list[str] = field(default_factory=list)  # why these results are not the whole of the feed

    @classmethod
    def of(
        cls,
        context: Context,
        state: State,
        name: str,
        version: str | None = None,
        publication: int | None = None,
        effective_on: date | None = None,
        received_by: datetime | None = None,
    ) -> "View":
        feed = state.feed(name)
        chosen = feed.version(version)
        view = cls(context, name, chosen, context.contract(chosen.declared.contract), state.head)
        if chosen.declared.mode == "events":
            if publication is not None or effective_on or received_by:
                raise LabError(f"{name} is an event feed, and only a replacement feed has publications to choose from")
            view.parts = [chosen.filled[n].parts[0] for n in feed.active if n in chosen.filled]
            if missing := feed.missing(chosen):
                view.caveats.append(
                    f"Output version {chosen.name} of {name} is partial or outdated: it lacks records from "
                    f"{len(missing):,} of {len(feed.active):,} applied batches. `lab replay` brings it up to date."
                )
            return view
        view.admission = choose_publication(state, feed, chosen, publication, effective_on, received_by)
        latest = feed.published()
        if publication is None and latest and latest.number not in chosen.filled:
            view.caveats.append(f"Output version {chosen.name} of {name} is outdated: it lacks the latest publication.")
        if view.admission:
            filled = chosen.filled[view.admission.number]
            view.parts, subject = list(filled.parts), f"Publication {view.publication} of {name}"
            if filled.incomplete or not chosen.has(view.admission):
                view.caveats.append(f"{subject} is incomplete in {chosen.name}: some of its records are missing.")
            if view.admission.number not in feed.active:
                view.caveats.append(f"{subject} was withdrawn.")
        return view

    @property
    def publication(self) -> int | None:
        return self.admission.publication if self.admission else None

    @property
    def purged(self) -> list[e.Part]:
        return [part for part in self.parts if part.batch in self.context.state.purged and part.counts.accepted]

    @property
    def retained(self) -> list[e.Part]:
        return [part for part in self.parts if part.batch not in self.context.state.purged and part.counts.accepted]

    def purge_notice(self) -> list[str]:
        count = sum(part.counts.accepted for part in self.purged)
        notice = f"{count:,} records of {self.feed} were purged. They count in totals, and cannot be shown."
        return [notice] if count else []

    def require_publication(self) -> None:
        if self.version.declared.mode == "replace" and self.admission is None:
            raise NotFound(f"{self.feed} has no standing publication in {self.version.name}")

    def as_input(self) -> e.Input:
        batches = tuple(dict.fromkeys(part.batch for part in self.parts))
        return e.Input(feed=self.feed, version=self.version.name, publication=self.publication, batches=batches)

    def shape(self) -> pl.DataFrame:
        """No rows, in the columns of this version's outputs with `_record` and `_line`."""
        return segments.read(self.context.files, self.version.declared.shape)

    def sources(self, part: e.Part, near: pl.Series | None = None) -> Iterator[pl.LazyFrame]:
        """The typed records with a receipt here, untransformed; with `near`, only segments that hold those numbers."""
        files = self.context.files
        skipped = outcomes.load(files, part.skipped)
        for segment in self.context.state.readings[part.reading].segments:
            if near is not None and not near.is_between(segment.first, segment.last).any():
                continue
            omitted = skipped.filter(pl.col("_record").is_between(segment.first, segment.last))
            if omitted.height < segment.records:
                records = outcomes.without(segments.scan(files, segment.file), omitted)
                yield records.select("_record", "_line", *self.contract.columns)

    def outputs(self, part: e.Part) -> Iterator[pl.LazyFrame]:
        if part.outputs is None:
            return self.sources(part)
        return (segments.scan(self.context.files, file) for file in part.outputs)

    def lineage(self, part: e.Part) -> Mapping[str, pl.Expr]:
        received = self.context.state.batches[part.batch].received
        return {
            "artifact": pl.lit(received.artifact),
            "file": pl.lit(received.file),
            "record": pl.col("_record"),
            "line": pl.col("_line"),
            "batch": pl.lit(part.batch),
            "attempt": pl.lit(part.attempt),
        }

    def traced(self, where: Where | None = None) -> pl.DataFrame:
        """Output rows with their origin: `_batch`, `_attempt`, `_record` and `_line`."""
        shape = self.shape()
        wanted = matching(where or {}, shape.schema, self.contract)
        frames = [shape.with_columns(_batch=pl.lit(""), _attempt=pl.lit(""))]
        for part in self.retained:
            origin = {"_batch": pl.lit(part.batch), "_attempt": pl.lit(part.attempt)}
            frames += [f.filter(wanted).select(*shape.columns, **origin).collect() for f in self.outputs(part)]
        return pl.concat(frames)

    def records(self, where: Where | None = None) -> pl.DataFrame:
        return self.traced(where).drop("_batch", "_attempt", "_record", "_line")

    def receipts(self) -> pl.DataFrame:
        """A row for each event that has had its effect here. A key column is renamed if lineage uses its name."""
        key = [pl.col(name).alias(f"key_{name}" if name in LINEAGE else name) for name in self.contract.key]
        frames = [versions.no_records(self.contract).select(key).hstack(LINEAGE.to_frame())]
        for part in self.retained:
            frames += [frame.select(*key, **self.lineage(part)).collect() for frame in self.sources(part)]
        return pl.concat(frames)

    def partial_totals(self, part: e.Part) -> list[pl.DataFrame]:
        return [segments.read(self.context.files, part.totals)] if part.totals else []

    def totals(self) -> pl.DataFrame:
        none = versions.totals_of(self.shape(), self.contract)
        if none is None:
            raise LabError(f"output version {self.version.name} of {self.feed} declares no [totals]")
        return versions.combined([none, *(f for part in self.parts for f in self.partial_totals(part))], self.contract)
