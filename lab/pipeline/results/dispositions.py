"""Finding delivered records, applied or not, and saying what became of each and why."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import polars as pl

from lab import thresholds
from lab.errors import LabError
from lab.feeds.contract import Contract
from lab.pipeline.context import Context
from lab.pipeline.results.outcome import problems_of
from lab.pipeline.results.selection import Where, among, equal, typed
from lab.pipeline.settling import keys, skips, versions
from lab.pipeline.settling.identity import Holding, paired
from lab.store import entries as e
from lab.store import segments
from lab.store.state import Batch, Feed, State, Version

DISPOSITION = pl.Schema(
    {
        "record": pl.Int64(),
        "line": pl.Int64(),
        "within": pl.String(),
        "outcome": pl.String(),
        "reason": pl.String(),
        "original_batch": pl.String(),
        "original_record": pl.Int64(),
    }
)
POSITION = pl.Schema({"_record": pl.Int64(), "_line": pl.Int64()})


def valid(context: Context, reading: e.Reading, numbers: pl.Series | None) -> Iterator[pl.LazyFrame]:
    for segment in reading.segments:
        if numbers is None or numbers.is_between(segment.first, segment.last).any():
            yield segments.scan(context.files, segment.file).filter(among(numbers))


def locate(context: Context, reading: e.Reading, where: Where, place: pl.Expr) -> pl.DataFrame | None:
    """Positions of the matching records, invalid ones included. None if a purge has left too little to tell."""
    contract = context.contract(reading.contract)
    schema = versions.no_records(contract).schema
    wanted = equal(where, schema, contract.timezone)
    key = _key(where, schema, contract)
    if digests := context.state.digests.get(reading.id):
        if where and (key is None or set(where) != set(contract.key)):
            return None
        files = list(digests.segments)
        if key is not None:
            wanted = pl.col("_key") == key.select(keys.sha256(keys.canonical(key, contract.key))).item()
    else:
        sought = None if key is None else keys.bounds_of(keys.leading(key, contract))
        held = zip(reading.segments, context.keys.bounds(reading)[1], strict=True)
        files = [segment.file for segment, bounds in held if keys.overlap(sought, bounds)]
        files += [reading.invalid] if reading.invalid else []
    frames = (segments.scan(context.files, file).filter(wanted, place).select(*POSITION) for file in files)
    return pl.concat([POSITION.to_frame(), *(frame.collect() for frame in frames)])


def _key(where: Where, schema: pl.Schema, contract: Contract) -> pl.DataFrame | None:
    """The whole key as one typed row, if `where` gives it."""
    if not contract.key or any(where.get(name) in (None, "") for name in contract.key):
        return None
    try:
        row = {name: [typed(str(where[name]), schema[name], contract.timezone)] for name in contract.key}
        return pl.DataFrame(row, schema={name: schema[name] for name in contract.key})
    except (TypeError, OverflowError, pl.exceptions.PolarsError):
        raise LabError(f"no key of {contract.name} can have the value given") from None


@dataclass
class Dispositions:
    """Some records of one batch, or with no `numbers`, all. Without `reasons` only the outcomes are worked out."""

    context: Context
    state: State
    batch: Batch
    numbers: pl.Series | None
    reasons: bool

    def pieces(self, chosen: Sequence[Version]) -> Iterator[pl.DataFrame]:
        """A row for each record in each version, so many records at a time. A batch that is not applied is in none."""
        size, numbers, batch = thresholds.TRACED_RECORDS, self.numbers, self.batch
        most = max((reading.measurements.records for reading in batch.readings), default=0)
        windows: Iterable[pl.Series | None] = [numbers]
        if numbers is not None and len(numbers) > size:
            windows = (numbers.slice(start, size) for start in range(0, len(numbers), size))
        elif numbers is None and batch.judged and batch.id not in self.context.state.purged and most > size:
            windows = (pl.int_range(first, first + size, eager=True) for first in range(1, most + 1, size))
        for window in windows:
            yield pl.concat([DISPOSITION.to_frame(), *replace(self, numbers=window)._rows(chosen)], how="diagonal")

    def _rows(self, chosen: Sequence[Version]) -> Iterator[pl.DataFrame]:
        batch = self.batch
        admission = batch.admission
        if purge := self.context.state.batches[batch.id].purged:
            yield self._whole("purged", f"purged by {purge.actor}: {purge.reason}")
        elif admission:
            for version in chosen:
                yield self._applied(admission, version).with_columns(within=pl.lit(version.name))
        elif batch.decision and batch.decision.reading:
            yield self._unapplied(batch.decision, self.state.readings[batch.decision.reading])
        elif batch.decision:
            yield self._whole(batch.status, f"discarded unread {closed_by(batch.decision)}")
        else:
            yield self._whole("not yet processed", "the file is retained, and no attempt has come to a decision")

    def _whole(self, outcome: str, reason: str) -> pl.DataFrame:
        numbers = pl.Series([None], dtype=pl.Int64) if self.numbers is None else self.numbers
        return numbers.to_frame("record").with_columns(outcome=pl.lit(outcome), reason=pl.lit(reason))

    def _applied(self, admission: e.Admitted, version: Version) -> pl.DataFrame:
        filled = version.filled.get(admission.number)
        behind = f"not yet replayed into {version.name}"
        if admission.repeats:
            first = self.batch.feed.admissions[admission.repeats - 1]
            holding = Holding(self.context, self.state.readings[first.reading], None)
            reason = f"its file repeats publication {first.publication}" if first.publication else None
            return self._judged(self.state.readings[admission.reading], [], "duplicate", reason, [holding])
        if filled is None:
            rows = self._positions(self.state.readings[admission.reading])
            return rows.select(record="_record", line="_line", outcome=pl.lit("pending"), reason=pl.lit(behind))
        part = filled.own
        reading = self.state.readings[part.reading]
        skipped = self._own(part.skipped) if part.skipped else skips.SKIPPED.to_frame()
        why: pl.Expr = pl.when(outcome=skips.PENDING).then(pl.lit(behind))
        if "by" in skipped.columns:
            labels = {a.number: self.state.batches[a.batch].label for a in self.batch.feed.active.values()}
            replacer = pl.col("by").replace_strict(labels, default=None, return_dtype=pl.String)
            why = pl.coalesce(
                why, pl.when(outcome=skips.DELETE).then(pl.lit("it deletes its key")), "replaced by " + replacer
            )
        marks = [skipped.select("_record", pl.col("outcome").replace(skips.DELETE, "accepted"), reason=why)]
        marks += [self._own(file).select("_record", "outcome", reason=at_step()) for file in part.ends]
        history = self._history(self.batch.feed, version, reading, admission.number)
        return self._judged(reading, marks, "accepted", None, history)

    def _unapplied(self, decision: e.Decided, reading: e.Reading) -> pl.DataFrame:
        batch = self.batch
        if entry := batch.withdrawal:
            commit = next(commit for commit, said in batch.history if said is entry)
            who = f" by {entry.actor}" if entry.actor else ""
            reason = f"withdrawn{who}: {entry.reason}. As of commit {commit.number - 1} its batch still counted."
            return self._judged(reading, [], "withdrawn", reason, [])
        failed = [check.message for check in batch.checks if check.action in ("hold", "reject")]
        why = closed_by(decision) if batch.status == "discarded" else f"({' '.join(failed)})"
        verdict = pl.when((pl.col("rule") == "conflict").any()).then(pl.lit("conflict")).otherwise(pl.lit("invalid"))
        marks = [self._problems(reading).group_by(_record="record").agg(outcome=verdict).collect()]
        history: list[Holding] = []
        if decision.counts.duplicates or decision.counts.conflicts:
            judged = [c.number for c, said in batch.history if isinstance(said, e.Decided) and said.attempt][-1]
            then = self.context.ledger.as_of(judged).feeds[self.batch.feed.name]
            history += self._history(then, then.version(), reading, len(then.admissions) + 1) if then.current else []
            marks.append(skips.load(self.context.files, reading.repeats).filter(pl.col("outcome") != skips.REPLACED))
            if self.context.contract(reading.contract).key:
                marks.append(skips.marked(self._originals(reading, self.numbers, history), skips.DUPLICATE))
        return self._judged(reading, marks, "withheld", f"its batch was {batch.status} {why}", history)

    def _judged(
        self,
        reading: e.Reading,
        marks: list[pl.DataFrame],
        outcome: str,
        reason: str | None,
        history: Iterable[Holding],
    ) -> pl.DataFrame:
        """Each record takes the first mark that names it, or else `outcome` and `reason`."""
        invalid = skips.marked(self._invalid(reading).collect(), skips.INVALID)
        marked = pl.concat([invalid.with_columns(reason=pl.lit(None, pl.String)), *marks], how="diagonal")
        marked = marked.filter(among(self.numbers)).unique("_record", keep="first")
        rows = self._positions(reading).join(marked, on="_record", how="left", maintain_order="left")
        rows = rows.with_columns(
            pl.col("outcome").fill_null(outcome),
            reason=pl.when(pl.col("outcome").is_null()).then(pl.lit(reason, pl.String)).otherwise("reason"),
        )
        if self.reasons:
            rows = self._explained(rows, reading, history)
        return rows.rename({"_record": "record", "_line": "line"})

    def _explained(self, rows: pl.DataFrame, reading: e.Reading, history: Iterable[Holding]) -> pl.DataFrame:
        repeated = pl.col("outcome").is_in([skips.DUPLICATE, skips.CONFLICT])
        failed = pl.col("outcome").is_in([skips.INVALID, skips.CONFLICT])
        if not rows.select((repeated | failed).any()).item():
            return rows
        if reading.repeats:
            history = [*history, Holding(self.context, reading, reading.repeats)]
        originals = self._originals(reading, rows.filter(repeated)["_record"], history)
        messages = self._problems(reading).group_by(_record="record").agg(pl.col("message").str.join(" ")).collect()
        rows = rows.join(originals, on="_record", how="left", maintain_order="left")
        rows = rows.join(messages, on="_record", how="left", maintain_order="left")
        original = pl.format("record {} of {}", "original_record", "original_file")
        reason = pl.coalesce(
            pl.when(outcome=skips.DUPLICATE).then(pl.coalesce("reason", "repeats " + original)),
            pl.when(failed).then(pl.coalesce("message", "differs from " + original)),
            "reason",
        )
        return rows.with_columns(reason=reason).drop("message", "original_file")

    def _own(self, file: str) -> pl.DataFrame:
        return segments.scan(self.context.files, file).filter(among(self.numbers)).collect(engine="streaming")

    def _positions(self, reading: e.Reading) -> pl.DataFrame:
        frames = chain(valid(self.context, reading, self.numbers), [self._invalid(reading)])
        return pl.concat(frame.select(*POSITION).collect() for frame in frames).sort("_record")

    def _invalid(self, reading: e.Reading) -> pl.LazyFrame:
        rows = segments.scan(self.context.files, reading.invalid) if reading.invalid else POSITION.to_frame().lazy()
        return rows.select(*POSITION).filter(among(self.numbers))

    def _problems(self, reading: e.Reading) -> pl.LazyFrame:
        if reading.id in (self.batch.judged and self.batch.judged.id, self.batch.part and self.batch.part.reading):
            rows = problems_of(self.context, self.batch)
        else:
            rows = skips.scan_problems(self.context.files, reading.problems)
        return rows if self.numbers is None else rows.filter(pl.col("record").is_in(self.numbers.implode()))

    def _history(self, feed: Feed, version: Version, reading: e.Reading, before: int) -> Iterator[Holding]:
        """What a reading's records were compared with. A batch that the version lacks is taken from one that has it."""
        contract = self.context.contract(reading.contract)
        earlier = [n for n in feed.active if n < before]
        corrections = [n for n, admission in feed.active.items() if n > before and admission.corrects]
        for number in earlier + corrections if contract.mode == "events" or contract.changes.order else ():
            for part in (v.filled[number].own for v in (version, *feed.versions.values()) if number in v.filled):
                theirs = self.state.readings[part.reading]
                if versions.shape(self.context.contract(theirs.contract)) == versions.shape(contract):
                    yield Holding(self.context, theirs, part.skipped)
                    break

    def _originals(self, reading: e.Reading, numbers: pl.Series | None, history: Iterable[Holding]) -> pl.DataFrame:
        """The first earlier record with each record's key, or where there is no key, with its values."""
        contract = self.context.contract(reading.contract)
        # A batch that was purged while it was not in force has left neither records nor digests.
        history = [each for each in history if each.purged or each.reading.batch not in self.context.state.purged]
        schema = pl.Schema({"_record": pl.Int64, "original_record": pl.Int64, "original_batch": pl.String})
        found = [schema.to_frame().with_columns(original_file=pl.lit(""))]
        for frame in valid(self.context, reading, numbers) if history else ():
            new = frame.collect().with_columns(_first=pl.col("_record").min().over(keys.change_identity(contract)))
            for holding, pairs in paired(new.filter(pl.col("_record") == pl.col("_first")), contract, history):
                source = self.state.batches[holding.reading.batch].received
                if order := contract.changes.order:
                    pairs = pairs.filter(pl.col(order) == pl.col("_was__when" if holding.purged else f"_was_{order}"))
                first = pairs.group_by("_first").agg(original_record=pl.col("_was__record").min())
                named = {"original_batch": pl.lit(source.batch), "original_file": pl.lit(source.file)}
                found.append(new.join(first, on="_first").select("_record", "original_record", **named))
        return pl.concat(found).unique("_record", keep="first")


def closed_by(decision: e.Decided) -> str:
    return f"by {decision.actor}: {decision.reason}" if decision.actor else f"({decision.reason})"


def at_step() -> pl.Expr:
    return pl.concat_str("at step " + pl.col("step"), "detail", separator=": ", ignore_nulls=True)
