"""Reading results: one output version of one feed, as of one commit."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from itertools import groupby, product
from typing import Any, TypedDict

import polars as pl

from lab.errors import LabError, NotFound
from lab.feeds.contract import Contract
from lab.pipeline.context import Context
from lab.pipeline.results.selection import Where, among, in_totals, matching, period_span
from lab.pipeline.settling import skips, versions
from lab.store import entries as e
from lab.store import merged, segments
from lab.store.ledger import BEHIND, aware
from lab.store.state import Batch, Feed, State, Version
from lab.wording import counted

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
ORIGIN = ("_batch", "_attempt", "_record", "_line")
NAMED = 3  # batches in one caveat


class Choice(TypedDict, total=False):
    """Which results to read. The defaults are the current version, the latest publication and the latest commit."""

    version: str | None
    publication: int | None
    as_of: int | datetime | None  # a commit, or the time of publication
    effective_on: date | None
    received_by: datetime | None


def origin(part: e.Part) -> dict[str, pl.Expr]:
    return {"_batch": pl.lit(part.batch), "_attempt": pl.lit(part.attempt)}


def by_file(values: list[str]) -> pl.Expr:
    """For rows that `merged.read` gave: the value that goes with each one's file."""
    return pl.lit(pl.Series(values)).gather("_file")


def unresolved(feed: Feed, shown: Container[str] = ()) -> list[str]:
    """Refused batches that no later publication has made moot, and unapplied corrections of those that are `shown`."""
    published = feed.published()

    def matters(batch: Batch) -> bool:
        if batch.to_supersede and batch.to_supersede.id in shown:
            return True
        return bool(batch.decision) and (not published or batch.history[-1][0].at >= feed.admitted_at[published.number])

    refused = [batch for batch in feed.batches if batch.waiting and matters(batch)]
    said = [
        f"{batch.label} of {feed.name} is {batch.status} and unresolved, so these results lack it."
        + (f" It is meant to correct {batch.to_supersede.label}." if batch.to_supersede else "")
        for batch in refused[-NAMED:]
    ]
    if (more := len(refused) - len(said)) > 0:
        said.append(f"The same goes for {counted(more, 'earlier batch')}; see `lab batches {feed.name}`.")
    return said


def set_aside(state: State, feed: str, parts: Sequence[e.Part]) -> list[str]:
    if not (lacking := [part for part in parts if part.counts.set_aside]):
        return []
    records, names = counted(sum(part.counts.set_aside for part in lacking), "record"), labels(state, lacking)
    return [f"These results lack {records} of {feed}, set aside as invalid or conflicting, from {names}."]


def labels(state: State, parts: Sequence[e.Part]) -> str:
    names = ", ".join(state.batches[part.batch].label for part in parts[-NAMED:])
    return names + (f" and {counted(len(parts) - NAMED, 'earlier batch')}" if len(parts) > NAMED else "")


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
    gaps: list[str] = field(default_factory=list)  # why these results are not all that has been applied
    waiting: list[str] = field(default_factory=list)  # what has been delivered, and refused or set aside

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
        view.gaps = [BEHIND] if context.ledger.behind() else []
        if chosen.publishes:
            view._publish(feed, publication, effective_on, received_by)
        elif publication is not None or effective_on or received_by:
            raise LabError(f"{name} is no replacement feed, and only those have publications to choose from")
        else:
            view.parts = [chosen.filled[n].own for n in feed.active if n in chosen.filled]
            if missing := feed.missing(chosen):
                applied = counted(len(feed.active), "applied batch")
                view.gaps.append(
                    f"Output version {chosen.name} of {name} is partial or outdated: it lacks records from "
                    f"{len(missing):,} of {applied}. `lab replay` brings it up to date."
                )
        view.waiting = unresolved(feed, {part.batch for part in view.parts})
        said_to_be_incomplete = view.admission and chosen.filled[view.admission.number].incomplete
        view.waiting += [] if said_to_be_incomplete else set_aside(state, name, view.parts)
        return view

    def _publish(self, feed: Feed, number: int | None, effective_on: date | None, received_by: datetime | None) -> None:
        """Show the publication with that number, or else the latest standing one that meets the times given."""
        version, name, latest = self.version, self.feed, feed.published()
        if number is not None:
            found = [a for a in feed.admissions if a.publication == number and a.number in version.filled]
            if not found:
                raise NotFound(f"{name} has no publication {number} in {version.name}; see `lab publications`")
        else:
            found = [a for a in feed.active.values() if a.publication and a.number in version.filled]
            if received_by:
                found = [a for a in found if self.context.state.batches[a.batch].received_at <= aware(received_by)]
            if effective_on:
                dated = (a for a in found if a.effective and a.effective <= effective_on)
                found = sorted(dated, key=lambda a: (a.effective, a.number))
            if not found and (received_by or effective_on):
                raise NotFound(f"{name} has no publication that was effective or received by then")
            if latest and latest.number not in version.filled:
                self.gaps += [f"Output version {version.name} of {name} is outdated: it lacks the latest publication."]
        if found:
            self.admission, filled = found[-1], version.filled[found[-1].number]
            self.parts, subject = list(filled.parts), f"Publication {self.publication} of {name}"
            if filled.incomplete or not version.has(self.admission):
                self.gaps.append(f"{subject} is incomplete in {version.name}: some of its records are missing.")
            if self.admission.number not in feed.active:
                self.gaps.append(f"{subject} was withdrawn.")

    @classmethod
    def chosen(cls, context: Context, name: str, choice: Choice) -> "View":
        options: dict[str, Any] = dict(choice)
        return cls.of(context, context.ledger.as_of(options.pop("as_of", None)), name, **options)

    @property
    def publication(self) -> int | None:
        return self.admission.publication if self.admission else None

    @property
    def groups(self) -> list[str]:
        """The columns that name one total."""
        return versions.groups(self.contract)

    @property
    def caveats(self) -> list[str]:
        count = sum(part.counts.accepted for part in self.parts if not self.keeps_totals(part))
        records = counted(count, f"record of {self.feed} has", f"records of {self.feed} have")
        notice = f"{records} since been withdrawn and purged, and {'is' if count == 1 else 'are'} in no total."
        return [*self.gaps, *([notice] if count else []), *self.waiting]

    @property
    def purged(self) -> list[e.Part]:
        return [part for part in self.parts if part.batch in self.context.state.purged and part.counts.accepted]

    @property
    def retained(self) -> list[e.Part]:
        return [part for part in self.parts if part.batch not in self.context.state.purged and part.counts.accepted]

    def purge_notice(self) -> list[str]:
        count = sum(part.counts.accepted for part in self.purged if self.keeps_totals(part))
        fate = "was purged. It counts" if count == 1 else "were purged. They count"
        return [f"{counted(count, 'record')} of {self.feed} {fate} in totals, and cannot be shown."] if count else []

    def left_out(self, where: Where | None = None) -> list[str]:
        """What a result over the selected rows lacks, because it was purged."""
        parts = list(self.candidates(where or {}, self.purged))
        count = sum(part.counts.accepted for part in parts)
        records = counted(count, f"record of {self.feed} that was", f"records of {self.feed} that were")
        return [f"This leaves out {records} purged, from {labels(self.context.state, parts)}."] if parts else []

    def keeps_totals(self, part: e.Part) -> bool:
        return e.totals_owner(part.batch) not in self.context.state.purged

    def only(self, batches: Container[str]) -> "View":
        return replace(self, parts=[part for part in self.parts if part.batch in batches])

    def require_publication(self) -> None:
        if self.version.publishes and self.admission is None:
            raise NotFound(f"{self.feed} has no standing publication in {self.version.name}")

    def as_input(self) -> e.Input:
        batches = tuple(dict.fromkeys(part.batch for part in self.parts))
        return e.Input(feed=self.feed, version=self.version.name, publication=self.publication, batches=batches)

    def shape(self) -> pl.DataFrame:
        """No rows, in the columns of this version's outputs with `_record` and `_line`."""
        return self.context.shape(self.version.declared.shape)

    def sources(self, part: e.Part, near: pl.Series | None = None) -> Iterator[pl.LazyFrame]:
        """The typed records with a receipt here, untransformed; with `near`, only segments that hold those numbers."""
        files = self.context.files
        skipped = skips.load(files, part.skipped)
        for segment in self.context.state.readings[part.reading].segments:
            if near is not None and not near.is_between(segment.first, segment.last).any():
                continue
            omitted = skipped.filter(pl.col("_record").is_between(segment.first, segment.last))
            if omitted.height < segment.records:
                records = skips.without(segments.scan(files, segment.file), omitted)
                yield records.select("_record", "_line", *self.contract.columns)

    def files(self, part: e.Part, *, transformed: bool) -> list[str]:
        """For SQL: the files of a part's outputs, or of its typed records with the skipped ones still among them."""
        if transformed:
            return list(part.outputs or ())
        return [segment.file for segment in self.context.state.readings[part.reading].segments]

    def outputs(self, part: e.Part, near: pl.Series | None = None) -> Iterator[pl.LazyFrame]:
        if part.outputs is None:
            return self.sources(part, near)
        return (segments.scan(self.context.files, file) for file in part.outputs)

    def scan(self, part: e.Part, where: Where, records: pl.Series | None = None) -> Iterator[pl.LazyFrame]:
        """A part's output rows that match, a file at a time, with their `ORIGIN`. Every reader of rows comes here."""
        shape = self.shape()
        wanted = matching(where, shape.schema, self.contract, part) & among(records)
        for frame in self.outputs(part, records):
            yield frame.filter(wanted).select(*shape.columns, **origin(part))

    def no_rows(self, where: Where | None = None) -> pl.DataFrame:
        """The columns that `scan` gives. A selection that they cannot meet is refused, even with nothing to scan."""
        shape = self.shape()
        empty = shape.filter(matching(where or {}, shape.schema, self.contract))
        return empty.with_columns(_batch=pl.lit(""), _attempt=pl.lit(""))

    def rows(self, part: e.Part, where: Where, records: pl.Series | None = None) -> pl.DataFrame:
        return pl.concat([self.no_rows(), *(frame.collect() for frame in self.scan(part, where, records))])

    def totalled_by(self, where: Where) -> bool:
        """Whether a selection picks whole totals, so that stored totals can answer for it."""
        return self.contract.totals is not None and set(where) <= set(self.groups)

    def shares(self, where: Where) -> pl.DataFrame:
        """What each `_batch` adds to the selected totals. No record is read."""
        none = versions.totals_of(self.shape(), self.contract)
        if none is None:
            raise LabError(f"output version {self.version.name} of {self.feed} declares no [totals]")
        wanted, span = in_totals(where, none.schema, self.contract), period_span(where, self.contract)
        parts = [
            p for p in self.parts if not span or (p.periods and p.periods[0] <= span[1] and span[0] <= p.periods[1])
        ]
        found = (totals.filter(wanted) for totals in self.stored_totals(parts))
        return pl.concat([none.with_columns(_batch=pl.lit("")), *found])

    def stored_totals(self, parts: Sequence[e.Part]) -> Iterator[pl.DataFrame]:
        if parts := [part for part in parts if part.totals and self.keeps_totals(part)]:
            totals = merged.read(self.context.files, [str(part.totals) for part in parts])
            yield totals.with_columns(_batch=by_file([part.batch for part in parts])).drop("_file")

    def candidates(self, where: Where, parts: list[e.Part]) -> dict[e.Part, int | None]:
        """Those of some parts that may have matching rows, and how many if their totals tell."""
        if not (where and self.totalled_by(where)):
            return {part: None if where or part.outputs is not None else part.counts.accepted for part in parts}
        counts = dict(replace(self, parts=parts).shares(where).group_by("_batch").agg(pl.sum("records")).rows())
        return {part: counts[part.batch] for part in parts if part.batch in counts}

    def lineage(self, parts: Sequence[e.Part]) -> Mapping[str, pl.Expr]:
        """For rows of these parts that have their `ORIGIN`."""
        received = [self.context.state.batches[part.batch].received for part in parts]

        def of_batch(values: list[str]) -> pl.Expr:
            return pl.col("_batch").replace_strict([part.batch for part in parts], values, return_dtype=pl.String)

        return {
            "artifact": of_batch([each.artifact for each in received]),
            "file": of_batch([each.file for each in received]),
            "record": pl.col("_record"),
            "line": pl.col("_line"),
            "batch": pl.col("_batch"),
            "attempt": pl.col("_attempt"),
        }

    def pieces(self, where: Where, holding: Sequence[e.Part] | None = None) -> Iterator[pl.DataFrame]:
        """`scan` of every part, a file at a time, merged ones included. An empty piece comes first, so there is one.

        A caller that already knows which parts hold matching rows gives them as `holding`.
        """

        def home(part: e.Part) -> tuple[str | None, str | None]:
            files = self.files(part, transformed=part.outputs is not None)
            homes = {self.context.files.merged_into.get(file, (None,))[0] for file in files}
            return homes.pop() if len(homes) == 1 else None, part.zone_rules

        yield self.no_rows(where)
        for (file, _), run in groupby(self.candidates(where, self.retained) if holding is None else holding, home):
            parts = list(run)
            if file and len(parts) > 1:
                yield self._scan_merged(parts, where).collect()
            else:
                yield from (frame.collect() for part in parts for frame in self.scan(part, where))

    def _scan_merged(self, parts: list[e.Part], where: Where) -> pl.LazyFrame:
        shape, files, transformed = self.shape(), self.context.files, parts[0].outputs is not None
        wanted = matching(where, shape.schema, self.contract, parts[0])
        pieces = [(part, file) for part in parts for file in self.files(part, transformed=transformed)]
        rows = merged.read(files, [file for _, file in pieces], lambda rows: rows.filter(wanted)).lazy()
        batch, attempt = by_file([part.batch for part, _ in pieces]), by_file([part.attempt for part, _ in pieces])
        rows = rows.select(*shape.columns, _batch=batch, _attempt=attempt)
        if transformed or not (skipping := [part for part in parts if part.skipped]):
            return rows
        skipped = merged.read(files, [str(part.skipped) for part in skipping]).lazy()
        skipped = skipped.select("_record", _batch=by_file([part.batch for part in skipping]))
        return rows.join(skipped, on=["_batch", "_record"], how="anti", maintain_order="left")

    def traced(self, where: Where | None = None, holding: Sequence[e.Part] | None = None) -> pl.DataFrame:
        """Output rows with their `ORIGIN`."""
        return pl.concat(self.pieces(where or {}, holding))

    def page(self, where: Where, offset: int, limit: int, tests: Sequence[pl.Expr] = ()) -> pl.DataFrame:
        """Some of the same rows, without holding the others. With `tests`, those that pass the first, then the next."""
        found = [self.no_rows(where)]
        for test, (part, count) in product(tests or [pl.lit(True)], self.candidates(where, self.retained).items()):
            if not tests and count is not None and count <= offset:
                offset -= count
                continue
            for frame in self.scan(part, where):
                rows = frame.filter(test).head(offset + limit).collect()
                found.append(rows.slice(offset, limit))
                offset, limit = max(0, offset - rows.height), limit - found[-1].height
                if not limit:
                    return pl.concat(found)
        return pl.concat(found)

    def records(self, where: Where | None = None) -> pl.DataFrame:
        return self.traced(where).drop(ORIGIN)

    def receipts(self) -> pl.DataFrame:
        """A row for each event that has had its effect here. A key column is renamed if lineage uses its name."""
        key = [pl.col(name).alias(f"key_{name}" if name in LINEAGE else name) for name in self.contract.key]
        frames = [versions.no_records(self.contract).select(key).hstack(LINEAGE.to_frame())]
        for part in self.retained:
            rows = (frame.with_columns(**origin(part)) for frame in self.sources(part))
            frames += [frame.select(*key, **self.lineage([part])).collect() for frame in rows]
        return pl.concat(frames)

    def partial_totals(self, part: e.Part) -> list[pl.DataFrame]:
        return [totals.drop("_batch") for totals in self.stored_totals([part])]

    def totals(self, where: Where | None = None) -> pl.DataFrame:
        if where and self.contract.totals and not self.totalled_by(where):
            return versions.combined([self.tally(self.traced(where))], self.contract)
        return versions.combined([self.shares(where or {})], self.contract)

    def tally(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Some output rows' totals; in a version that has none, just their count."""
        totals = versions.totals_of(rows, self.contract)
        return pl.DataFrame({"total": [None], "records": [rows.height]}) if totals is None else totals

    def corrections(self) -> list[str]:
        """The files that this view's batches were delivered to mend."""
        said, batches = [], [self.context.state.batches[part.batch] for part in self.parts]
        for batch in batches:  # which grows, as what was mended may have been a correction itself
            for old in (old for old in batch.superseded if not old.copy_of):
                said.append(f"{batch.label} supersedes {old.label}")
                batches += [] if old in batches else [old]
        return said
