"""From a record or an artifact forwards: every result and export that it reached, or why it reached none."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TypeAlias

import polars as pl

from lab.errors import LabError, NotFound
from lab.expressions import sum_present
from lab.hashing import sha256_of
from lab.pipeline.context import Context
from lab.pipeline.derived import export, finding
from lab.pipeline.derived.inputs import outdated
from lab.pipeline.display import COUNT, TEXT, Shown, as_json
from lab.pipeline.results.dispositions import DISPOSITION, POSITION, Dispositions, at_step, locate
from lab.pipeline.results.selection import Where, among
from lab.pipeline.results.view import View
from lab.pipeline.settling import versions
from lab.store.entries import Exported
from lab.store.ledger import BEHIND
from lab.store.state import Batch, Feed, State, Version

# Record numbers by batch. None stands for all of a batch's records.
Chosen: TypeAlias = Mapping[str, pl.Series | None]

SHORTEST_DIGEST = 8
RECORDS = pl.Schema({"batch": TEXT, "file": TEXT, **DISPOSITION})
OUTCOMES = pl.Schema({"batch": TEXT, "file": TEXT, "within": TEXT, "outcome": TEXT, "records": COUNT})
RESULTS = pl.Schema(
    {
        "kind": TEXT,
        "name": TEXT,
        "output_version": TEXT,
        "publication": COUNT,
        "status": TEXT,
        "row": COUNT,
        "records": COUNT,
        "values": TEXT,
    }
)


@dataclass(repr=False)
class Trace(Shown):
    """`within` names an output version or a calculation. A result's `records` counts the traced ones that are in it."""

    commit: int
    artifacts: list[str]
    caveats: list[str]
    outcomes: pl.DataFrame
    records: pl.DataFrame | None
    results: pl.DataFrame


def trace(
    context: Context,
    subject: str | Path,
    where: Where,
    record: int | Sequence[int] | None,
    line: int | None,
    version: str | None,
    as_of: int | datetime | None,
    *,
    summary: bool,
    each: Callable[[pl.DataFrame], object] | None,
) -> Trace:
    state = context.ledger.as_of(as_of)
    chosen, caveats = choose(context, batches_named(state, subject, where), where, record, line)
    caveats += [BEHIND] if context.ledger.behind() else []
    if not chosen:
        asked = {**where, "record": record, "line": line}
        words = " ".join(f"{name}={value}" for name, value in asked.items() if value is not None)
        raise NotFound(" ".join([f"no record delivered in {subject} matches {words}.", *caveats]))

    feeds = {batch.feed.name: batch.feed for batch in map(state.batch, chosen)}
    wanted = {name: [f.version(version)] if version else list(f.versions.values()) for name, f in feeds.items()}
    ends, counts, results = [RECORDS.to_frame()], [OUTCOMES.to_frame()], [RESULTS.to_frame()]
    for feed in feeds.values():
        results += [rows for one in wanted[feed.name] for rows in in_version(context, state, feed, one, chosen)]
    for name, numbers in chosen.items():
        batch = state.batches[name]
        stops, reached = in_derived(context, state, batch, numbers, version)
        results += reached
        names = {name.partition(" ")[0] for rows in reached for name in rows["name"]}
        caveats += [said for made in sorted(names) for said in outdated(context.state, state.derived[made])]
        found = Dispositions(context, state, batch, numbers, reasons=not summary).pieces(wanted[batch.feed.name])
        counts.append(told(batch, found, stops, None if summary else each or ends.append))
        if counts[-1].is_empty():
            caveats.append(f"{batch.label} is {batch.status}, and no record was read from it.")

    return Trace(
        commit=state.head,
        artifacts=list(dict.fromkeys(state.batches[name].received.artifact for name in chosen)),
        caveats=list(dict.fromkeys(caveats)),
        outcomes=pl.concat(counts),
        records=None if summary or each else pl.concat(ends),
        results=added_up(pl.concat(results, how="diagonal")),
    )


def told(
    batch: Batch, found: Iterable[pl.DataFrame], stops: pl.DataFrame, each: Callable[[pl.DataFrame], object] | None
) -> pl.DataFrame:
    """Pass on the records' ends, each followed by its stops in calculations, and return the count of each outcome."""
    tallies, source = [OUTCOMES.to_frame()], {"batch": pl.lit(batch.id), "file": pl.lit(batch.received.file)}
    for rows in found:
        tallies.append(tally(rows))
        if each:
            own = stops.filter(pl.col("record").is_in(rows["record"].implode(), nulls_equal=True))
            rows = pl.concat([RECORDS.to_frame(), rows, own], how="diagonal").sort("record", maintain_order=True)
            each(rows.with_columns(pl.col("line").forward_fill(), **source))
    tallies.append(tally(stops.unique(["record", "within", "outcome"], maintain_order=True)))
    counts = added_up(pl.concat(tallies, how="diagonal").with_columns(**source)).with_row_index()
    return counts.sort(pl.col("index").min().over("within"), maintain_order=True).drop("index")


def added_up(rows: pl.DataFrame) -> pl.DataFrame:
    """One row for those that differ only in `records`. A count that is unknown stays so."""
    total = sum_present(pl.col("records"))
    return rows.group_by(pl.exclude("records"), maintain_order=True).agg(total).select(rows.columns)


def tally(rows: pl.DataFrame) -> pl.DataFrame:
    """A batch whose records are unknown has one row with no record, and so no count."""
    counts = rows.group_by("within", "outcome", maintain_order=True).agg(records=pl.col("record").count())
    return counts.with_columns(pl.col("records").cast(COUNT).replace(0, None))


def batches_named(state: State, subject: str | Path, where: Where) -> list[Batch]:
    """A feed, a batch, an artifact's SHA-256 or its start, a file with delivered bytes, or a delivered file's name."""
    name = str(subject)
    if subject in state.feeds:
        if not where:
            raise LabError(f"say which records of {subject} to trace with COLUMN=VALUE, or name a batch or a file")
        return state.feeds[name].batches
    if name in state.batches:
        return [state.batches[name]]
    batches = state.batches.values()
    found = [batch for batch in batches if len(name) >= SHORTEST_DIGEST and batch.received.artifact.startswith(name)]
    if not found and Path(name).is_file():
        digest = sha256_of(Path(name))
        found = [batch for batch in batches if batch.received.artifact == digest]
    found = found or [batch for batch in batches if batch.received.file == name]
    if not found:
        raise NotFound(f"{name} is no feed, batch, artifact or delivered file of this store; see `lab batches FEED`")
    return found


def choose(
    context: Context, batches: list[Batch], where: Where, record: int | Sequence[int] | None, line: int | None
) -> tuple[Chosen, list[str]]:
    """A record is chosen if any reading of it matches, so a misread one is found by its right or its wrong value."""
    if not where and record is None and line is None:
        return dict.fromkeys(batch.id for batch in batches), []
    numbers = None if record is None else pl.Series([record] if isinstance(record, int) else record, dtype=COUNT)
    place = among(numbers) & (pl.lit(True) if line is None else pl.col("_line") == line)
    chosen: dict[str, pl.Series | None] = {}
    unsearched: dict[str, None] = {}
    refusal, understood = None, False
    for batch in batches:
        purged = batch.id in context.state.purged
        searchable = [reading for reading in batch.readings if not purged or reading.id in context.state.digests]
        if not searchable:
            unsearched[f"{batch.received.file} {'was purged' if purged else 'has not been read'}"] = None
            chosen |= {} if where else {batch.id: numbers}
        found = [POSITION.to_frame()]
        for reading in searchable:
            try:
                positions = locate(context, reading, where, place)
            except LabError as error:  # another version's reading may have the column, or another type for it
                if type(error) is not LabError:
                    raise
                refusal = error
                continue
            understood = True
            if positions is None:
                unsearched[f"{batch.received.file} was purged, and can be searched only by its whole key"] = None
            else:
                found.append(positions)
        if (matches := pl.concat(found)["_record"].unique().sort()).len():
            chosen[batch.id] = matches
    if refusal and not understood:
        raise refusal
    return chosen, [f"Not searched: {'; '.join(unsearched)}."] if unsearched and where else []


def in_version(context: Context, state: State, feed: Feed, version: Version, chosen: Chosen) -> Iterator[pl.DataFrame]:
    """The version's records, or each publication that holds a chosen record, and the totals that those are in."""
    publications: list[int | None] = [None]
    if version.declared.mode == "replace":
        holding = (n for n, filled in version.filled.items() if any(part.batch in chosen for part in filled.parts))
        publications = [feed.admissions[number - 1].publication for number in sorted(holding)]
    for publication in publications:
        view = View.of(context, state, feed.name, version.name, publication)
        shares = []  # what the chosen records add to the totals; where there are none, just a count of `records`
        for part in view.only(chosen).parts:
            if chosen[part.batch] is None and view.contract.totals:
                shares += view.partial_totals(part)
            elif part.batch not in context.state.purged:
                shares += [view.tally(frame.collect()) for frame in view.scan(part, {}, chosen[part.batch])]
        if not (count := sum(share["records"].sum() for share in shares)):
            continue
        current = version.name == feed.current and view.admission == feed.published()
        status = "current" if current else "not current"
        if view.admission and view.admission.number not in feed.active:
            status = "withdrawn"
        facts = {"name": feed.name, "output_version": version.name, "publication": publication, "status": status}
        about = {name: pl.lit(value, RESULTS[name]) for name, value in facts.items()}
        whole = pl.DataFrame({"kind": ["publication" if publication else "records"], "records": [count]})
        yield whole.with_columns(**about)
        if view.contract.totals:
            groups, totals = view.groups, view.totals()
            own = versions.combined(shares, view.contract).select(*groups, _traced="records")
            own = totals.join(own, on=groups, nulls_equal=True, maintain_order="left") if groups else totals.hstack(own)
            yield own.select(kind=pl.lit("total"), **about, records="_traced", values=as_json(totals.columns))


def in_derived(
    context: Context, state: State, batch: Batch, numbers: pl.Series | None, version: str | None
) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    """Where records stopped short in a calculation, and the rows of calculations and the exports that they reached."""
    feed = batch.received.feed
    used = {
        entry.id: each.version
        for entry in state.derived.values()
        for each in entry.inputs.values()
        if each.feed == feed and batch.id in each.batches and version in (None, each.version)
    }
    if not used:
        return DISPOSITION.to_frame(), []
    distinct = sum_present(pl.col("record"), pl.col("record").n_unique().cast(COUNT))

    ends = finding.reached(context, feed, batch.id, numbers).filter(pl.col("calculation").is_in(list(used)))
    ends = ends if version is None else ends.filter(output_version=version)
    arrived = pl.col("outcome").is_in(["emitted", "purged"])
    stops = ends.filter(~arrived).select("record", "outcome", within="calculation", reason=at_step())
    name = pl.when(pl.col("step") != "result").then(pl.format("{} {}", "calculation", "step")).otherwise("calculation")
    status = pl.when(outcome="purged").then("outcome")
    calculated = ends.filter(arrived).with_columns(pl.col("row") + 1).sort("row", maintain_order=True)
    rows = calculated.group_by("output_version", "row", "values", name=name, status=status, maintain_order=True)
    reached = [rows.agg(records=distinct).with_columns(kind=pl.lit("calculation")).sort("name", maintain_order=True)]
    for entry in (state.derived[name] for name in used):
        if isinstance(entry, Exported):
            about = {"kind": "export", "name": entry.id, "output_version": used[entry.id]}
            about["status"] = export.status_of(context.state, entry)
            found = export.reached(context, entry, feed, batch.id, numbers)
            reached.append(found.with_columns(**{name: pl.lit(value) for name, value in about.items()}))
    return stops, reached
