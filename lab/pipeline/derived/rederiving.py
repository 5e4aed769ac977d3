"""Following a recipe: its files are delivered to an empty store, and its calculations are run there.

So the pipeline's own rules say which records count, and the recipe's word for that is not needed.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from msgspec.structs import replace

from lab.errors import Refused
from lab.feeds import non_records
from lab.feeds.contract import Contract
from lab.feeds.raw import raw_records, raw_text
from lab.pipeline import ingest
from lab.pipeline.context import Context
from lab.pipeline.derived import running
from lab.pipeline.derived.recipes import FeedInput, Recipe, SourceFile, total_row
from lab.pipeline.intake.receive import Delivery, receive
from lab.pipeline.results import explain, outcome
from lab.pipeline.results.view import View
from lab.pipeline.settling import skips, versions
from lab.pipeline.settling.decide import Case
from lab.store import entries as e
from lab.store import segments
from lab.store.findings import Check, Control
from lab.store.ledger import now
from lab.store.state import Batch
from lab.store.storage import Storage


@dataclass
class _Redelivery(Case):
    """A batch that was applied once. No check refuses it now: its holds were answered, and its history is not here."""

    leave_out: set[int] = field(default_factory=set)

    def _admission(self, *facts: Any, **named: Any) -> e.Admitted:
        """What is left out goes where failed references do, as they too are facts from outside the feed."""
        left_out = skips.marked(pl.DataFrame({"_record": sorted(self.leave_out)}, {"_record": pl.Int64}), skips.UNUSED)
        listed = segments.write_any(self.context.files, [left_out])
        return replace(super()._admission(*facts, **named), unreferenced=listed)

    def _refusal(self, reading: e.Reading, checks: list[Check], *, applied_before: bool) -> None:
        return None


@dataclass
class RederivedFile:
    """What became of one of a recipe's files."""

    source: SourceFile
    feed: str
    batch: Batch
    context: Context
    repeats_count: bool  # with no key, a release or the contract said that equal records are new
    used: int = 0
    disputed: list[int] = field(default_factory=list)  # records that count here, though the recipe sets them aside

    @property
    def reading(self) -> e.Reading:
        assert self.batch.judged
        return self.batch.judged

    @property
    def counts(self) -> dict[str, int]:
        """Every row below the header is in one of these. `unused` ones gave way to another file, or to trust."""
        counts = self.batch.counts or e.Counts()
        found = {"used": self.used, "duplicate": counts.duplicates, "conflict": counts.conflicts}
        found["invalid"] = counts.invalid
        unused = self.reading.measurements.records - sum(found.values())
        return found | {"passed_over": non_records.passed_over(self.reading.checks), "unused": unused}

    def problems(self, limit: int) -> pl.DataFrame:
        """The first of its invalid and conflicting records' problems."""
        problems = outcome.problems_of(self.context, self.batch).drop_nulls("line")
        return problems.select("line", "column", "rule").unique().sort(pl.all()).head(limit).collect()

    def supplied(self, lines: Iterable[int]) -> dict[int, str]:
        """The records that start on these lines, as text."""
        path, contract = self.context.files.path(self.source.sha256), self.context.contract(self.reading.contract)
        return {line: raw_text(path, contract, raw) for line, raw in raw_records(path, contract, list(lines)).items()}


@dataclass
class Rederived:
    """`records` has the `input`, `batch`, `line` and JSON `values` of each record behind `rows`."""

    rows: pl.DataFrame
    records: pl.DataFrame
    files: dict[str, RederivedFile]  # by the id that each batch has in `records`
    notes: list[str]


@contextmanager
def rederive(folder: Path, recipe: Recipe, expected: pl.DataFrame, *, trusting: bool = False) -> Iterator[Rederived]:
    """The `expected` rows only win a tie that a LIMIT cuts. With `trusting`, what the recipe sets aside stays out."""
    with TemporaryDirectory(prefix="lab-") as scratch:
        context = Context(Storage.in_folder(scratch, create=True, clock=now))
        follower = _Follower(context, folder, recipe, trusting)
        yield follower.total() if recipe.total else follower.result(expected)


class _Follower:
    def __init__(self, context: Context, folder: Path, recipe: Recipe, trusting: bool) -> None:
        self.context, self.folder, self.recipe, self.trusting = context, folder, recipe, trusting
        self.files: dict[str, RederivedFile] = {}
        self.views = [self._deliver(used, f"input_{place}") for place, used in enumerate(recipe.inputs)]

    def total(self) -> Rederived:
        found = explain.explain(self.views[0], self.recipe.where)
        values, feed = pl.col("values").struct.json_encode(), pl.lit(self.recipe.subject)
        records = pl.DataFrame(found.records).with_columns(values, input=feed)
        return Rederived(total_row(found), records, self.files, [])

    def result(self, expected: pl.DataFrame) -> Rederived:
        context, inputs, ids = self.context, self.recipe.inputs, dict[str, str]()
        for place, run in enumerate(self.recipe.runs):
            definition, text = run.definition, (self.folder / run.source).read_bytes().decode()
            tables = {source: self.views[inputs.index(used)].feed for source, used in run.inputs.items()}
            tables |= {source: ids[id] for source, (id, _) in definition.results.items()}
            is_sql, is_last = definition.language == "sql", run is self.recipe.runs[-1]
            made = running.calculate(
                context,
                f"run_{place}",
                running.SourceCode(text, None if is_sql else definition.function),
                tables,
                definition.parameters,
                timezone=(definition.timezone or "UTC") if is_sql else None,
                favoured=expected if is_last else None,
                widening=not definition.timezone,
            )
            results = {source: (ids[id], output) for source, (id, output) in definition.results.items()}
            if (set(made.definition.inputs), made.definition.results) != (set(run.inputs), results):
                raise Refused(f"{run.id} does not read the inputs that are listed for it")
            ids[run.id] = made.id
        found = made.explain(self.recipe.where, output=self.recipe.output)
        return Rederived(pl.DataFrame(found.rows), pl.DataFrame(found.records), self.files, found.notes)

    def _deliver(self, used: FeedInput, feed: str) -> View:
        """Into a feed of its own, as two inputs may be different versions or publications of one."""
        context, version = self.context, self._contract(used.contract, feed)
        declared = versions.declare(context, version, versions.FIRST)
        # A feed begins with a delivery, and an input may have none. This one is never judged.
        beginning = e.Received(batch=feed, feed=feed, artifact=declared.contract, size_bytes=0, file=used.contract)
        context.ledger.record(beginning, declared, e.Promoted(feed=feed, version=versions.FIRST))
        files, is_keyless = used.deliveries, version.mode == "events" and not version.key
        if version.mode == "replace":  # a publication is listed before those whose values it keeps
            files = sorted(files, key=lambda file: file.decisions[-1]["commit"])
        for place, file in enumerate(files):
            contract = versions.with_settings(version, self._contract(file.contract, feed))
            # A sequence makes each a batch of its own, as it was, even if two have the same bytes.
            control = Control(sequence=place, first_date=file.first_date, last_date=file.last_date)
            delivery = Delivery(self.folder / file.path, control, sheet=contract.file.sheet)
            # A query may read `_batch`, so a batch keeps its id, unless an earlier input has it too.
            batch = file.batch + (feed if file.batch in self.files else "")
            received = e.Received(batch=batch, feed=feed, artifact=file.sha256, size_bytes=0, file=delivery.name)
            context.ledger.record(replace(received, control=control, sheet=delivery.sheet))
            started = receive(context, contract, delivery, None, "start")
            assert isinstance(started, e.Started)
            case = _Redelivery(context, started, contract, versions.Interpreter(contract))
            if file.releases:
                case.overlap = "duplicate" if skips.DUPLICATE in file.set_aside else "new"
            case.leave_out = file.left_out if self.trusting else set()
            ingest.judge(case)
            are_new = is_keyless and (case.overlap or contract.policy.overlap) == "new"
            self.files[batch] = found = RederivedFile(file, used.feed, case.batch, context, are_new and place > 0)
            if case.batch.received.artifact != file.sha256:
                raise Refused(f"{file.path} is not the file that was supplied as {file.file}")
            if rejections := [check.message for check in found.reading.checks if check.action == "reject"]:
                raise Refused(f"{file.file} cannot have been applied under its contract: {rejections[0]}")
        view = View.of(context, context.state, feed)
        for part in view.parts:
            found, skipped = self.files[part.batch], set(skips.load(context.files, part.skipped)["_record"])
            found.used = part.counts.accepted
            found.disputed = list(found.source.left_out - skipped)
        return view

    def _contract(self, name: str, feed: str) -> Contract:
        """Without references, as the feeds that they name are not here."""
        contract = Contract.decode((self.folder / name).read_bytes())
        columns = {name: replace(column, references=None) for name, column in contract.columns.items()}
        return replace(contract, name=feed, columns=columns)
