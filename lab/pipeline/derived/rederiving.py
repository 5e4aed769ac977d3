"""Following a recipe: its files are delivered to an empty store, and its calculations are run there.

So the pipeline's own rules say which records count, and the recipe's word for that is not needed.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
from msgspec.structs import replace

from lab.errors import Refused
from lab.feeds import non_records
from lab.feeds.contract import Contract
from lab.feeds.raw import raw_texts
from lab.pipeline import ingest
from lab.pipeline.context import Context
from lab.pipeline.derived import running
from lab.pipeline.derived.calculation import Calculation
from lab.pipeline.derived.recipes import FeedInput, Recipe, SourceFile, total_row
from lab.pipeline.intake.receive import Delivery, receive
from lab.pipeline.results import explain, outcome
from lab.pipeline.results.view import View
from lab.pipeline.settling import skips, versions
from lab.pipeline.settling.decide import Case
from lab.store import entries as e
from lab.store.findings import Control
from lab.store.ledger import now
from lab.store.state import Batch
from lab.store.storage import Storage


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
        return raw_texts(path, contract, list(lines))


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
        files: dict[str, RederivedFile] = {}
        for place, used in enumerate(recipe.inputs):
            _deliver(context, folder, used, f"input_{place}", files, trusting)
        if recipe.total:
            total = explain.explain(View.of(context, context.state, "input_0"), recipe.where)
            values, feed = pl.col("values").struct.json_encode(), pl.lit(recipe.subject)
            yield Rederived(total_row(total), pl.DataFrame(total.records).with_columns(values, input=feed), files, [])
        else:
            found = _calculate(context, folder, recipe, expected).explain(recipe.where, output=recipe.output)
            yield Rederived(pl.DataFrame(found.rows), pl.DataFrame(found.records), files, found.notes)


def _calculate(context: Context, folder: Path, recipe: Recipe, expected: pl.DataFrame) -> Calculation:
    """Each run in turn. The last is returned."""
    feeds, ids = {used: f"input_{place}" for place, used in enumerate(recipe.inputs)}, dict[str, str]()
    for place, run in enumerate(recipe.runs):
        was, text = run.definition, (folder / run.source).read_bytes().decode()
        results = {source: (ids[id], output) for source, (id, output) in was.results.items()}
        tables = {source: feeds[used] for source, used in run.inputs.items()}
        tables |= {source: id for source, (id, _) in results.items()}
        asked = running.Asked(text, was.function, tables, was.parameters)
        if was.language == "sql":
            asked.function, asked.timezone, asked.widening = "", was.timezone or "UTC", not was.timezone
            asked.favoured = expected if run is recipe.runs[-1] else None
        made = running.calculate(context, f"run_{place}", asked)
        now = made.definition
        if (now.language, set(now.inputs), now.results) != (was.language, set(run.inputs), results):
            raise Refused(f"{run.id} does not read the inputs that are listed for it")
        ids[run.id] = made.id
    return made


def _deliver(
    context: Context, folder: Path, used: FeedInput, feed: str, files: dict[str, RederivedFile], trusting: bool
) -> None:
    """Into a feed of its own, as two inputs may be different versions or publications of one. It adds to `files`."""
    version = _contract(folder / used.contract, feed)
    declared = versions.declare(context, version, versions.FIRST)
    context.ledger.record(declared, e.Promoted(feed=feed, version=versions.FIRST))
    sources, is_keyless = used.deliveries, version.mode == "events" and not version.key
    if version.mode == "replace":  # a publication is listed before those whose values it keeps
        sources = sorted(sources, key=lambda file: file.decisions[-1]["commit"])
    for place, file in enumerate(sources):
        contract = versions.with_settings(version, _contract(folder / file.contract, feed))
        # A sequence makes each a batch of its own, as it was, even if two have the same bytes.
        control = Control(sequence=place, first_date=file.first_date, last_date=file.last_date)
        delivery = Delivery(folder / file.path, control, sheet=contract.file.sheet)
        # A query may read `_batch`, so a batch keeps its id, unless an earlier input has it too.
        batch = file.batch + (feed if file.batch in files else "")
        received = e.Received(batch=batch, feed=feed, artifact=file.sha256, size_bytes=0, file=delivery.name)
        context.ledger.record(replace(received, control=control, sheet=delivery.sheet))
        started = receive(context, contract, delivery, None, "start")
        assert isinstance(started, e.Started)
        case = Case(context, started, contract, versions.Interpreter(contract), applied_elsewhere=True)
        if file.releases:
            case.overlap = "duplicate" if skips.DUPLICATE in file.set_aside else "new"
        case.left_out = file.left_out if trusting else set()
        ingest.judge(case)
        are_new = is_keyless and (case.overlap or contract.policy.overlap) == "new"
        files[batch] = found = RederivedFile(file, used.feed, case.batch, context, are_new and place > 0)
        if case.batch.received.artifact != file.sha256:
            raise Refused(f"{file.path} is not the file that was supplied as {file.file}")
        if rejections := [check.message for check in found.reading.checks if check.action == "reject"]:
            raise Refused(f"{file.file} cannot have been applied under its contract: {rejections[0]}")
    for part in View.of(context, context.state, feed).parts:
        found, skipped = files[part.batch], set(skips.load(context.files, part.skipped)["_record"])
        found.used = part.counts.accepted
        found.disputed = list(found.source.left_out - skipped)


def _contract(path: Path, feed: str) -> Contract:
    """Without references, as the feeds that they name are not here."""
    contract = Contract.decode(path.read_bytes())
    columns = {name: replace(column, references=None) for name, column in contract.columns.items()}
    return replace(contract, name=feed, columns=columns)
