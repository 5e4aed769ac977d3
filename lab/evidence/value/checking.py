"""Checking the pack of a value, with no store.

Every file is parsed again, each record is either used or set aside for a reason that the files themselves bear out,
and the value is computed anew.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import polars as pl

from lab.errors import LabError, Refused
from lab.evidence import verify
from lab.evidence.value.model import (
    DESCRIPTION,
    FORMAT,
    Checked,
    PackedFile,
    PackedInput,
    PackedRun,
    ValuePack,
    shown,
    total_row,
)
from lab.feeds.contract import Contract
from lab.feeds.reading import Reader
from lab.lineage import Options
from lab.lineage.engine import execute, holds
from lab.lineage.sql import engine
from lab.lineage.sql.nodes import TOKEN, InputTable
from lab.lineage.sql.query import ORIGIN, Query, read
from lab.lineage.sql.syntax import RESERVED
from lab.pipeline.derived import in_sql
from lab.pipeline.derived.calculation import matching_rows
from lab.pipeline.derived.in_steps import ends_of
from lab.pipeline.results import explain, sql
from lab.pipeline.results.diff import unmatched
from lab.pipeline.results.selection import Where, matching
from lab.pipeline.settling import versions
from lab.store.hashing import sha256_of


def check(root: Path, *, run_code: bool = False) -> Checked:
    """Python in a pack, whether steps, a transformation or a contract's rules, is run only with `run_code`."""
    hashes = verify.Verification()
    verify.check_hashes(root, hashes, holds_sources=True)
    result = Checked(hashes.problems)
    if result.problems:
        return result
    try:
        result.value = value = msgspec.json.decode((root / DESCRIPTION).read_bytes(), type=ValuePack)
        if value.format > FORMAT:
            raise LabError(f"{root} was written by a later release of lab; upgrade to check it")
        if not run_code and (code := next(_python_in(root, value), None)):
            raise Refused(f"{code} holds Python, which would run with your rights. Read it, then add --run-code.")
        rows = pl.read_parquet(root / "rows.parquet", glob=False)
        if shown(rows) != value.rows:
            result.problems.append(f"{DESCRIPTION} does not show the value that rows.parquet holds")
        elif not _Recomputing(root, value, result).gives(rows):
            result.problems.append("the source files do not give this value")
    except (msgspec.DecodeError, OSError, LookupError, UnicodeDecodeError, pl.exceptions.PolarsError) as error:
        result.problems.append(f"the pack cannot be read: {type(error).__name__}: {error}")
    return result


def _python_in(root: Path, value: ValuePack) -> Iterator[str]:
    yield from (run.source for run in value.runs if run.definition.language != "sql")
    for used in value.inputs:
        for name in (used.contract, *(delivery.contract for delivery in used.deliveries)):
            contract = Contract.decode((root / name).read_bytes())
            if contract.rules or contract.transform:
                yield name


def _queried(run: PackedRun, text: str, frames: dict[str, pl.DataFrame], wanted: pl.DataFrame | None) -> pl.DataFrame:
    """A query over frames, on a connection that can read nothing else. The `wanted` rows win ties."""
    parameters, inputs = run.definition.parameters, {}
    places = sql.places_by_name(read(text, parameters))
    with engine.failing_clearly(), engine.connect() as connection, TemporaryDirectory(prefix="lab-") as spill:
        engine.confine(connection, [], spill)
        for number, (source, frame) in enumerate(frames.items()):
            rows, origin = f"{RESERVED}_frame{number}", ORIGIN if source in run.inputs else ()
            connection.register(rows, frame.with_columns(pl.int_range(pl.len()).alias(TOKEN)))
            table = InputTable(source, rows, frame.drop(origin).columns, origin)
            feed = run.inputs[source].feed if origin else ""
            inputs[source] = in_sql.declared(connection, places[source][0], table, feed, rows)
        query = Query(connection, text, inputs, parameters)
        return query.result() if wanted is None else query.result_with(wanted)


class _Recomputing:
    def __init__(self, root: Path, value: ValuePack, result: Checked) -> None:
        self.root, self.value, self.result = root, value, result

    def gives(self, rows: pl.DataFrame) -> bool:
        value = self.value
        if value.total:
            contract, found = self._contract(value.total.contract), self._rows(value.total, value.where)
            totals = versions.totals_of(found, contract)
            return rows.equals(total_row(*((None, found.height) if totals is None else explain.summed([totals]))))
        outputs: dict[str, dict[str, pl.DataFrame]] = {}
        for run in value.runs:
            given = {source: self._rows(used, {}) for source, used in run.inputs.items()}
            earlier = {source: outputs[id][output] for source, (id, output) in run.definition.results.items()}
            text = (self.root / run.source).read_text(encoding="utf-8")
            if run.definition.language == "sql":
                last = rows if run is value.runs[-1] else None
                outputs[run.id] = {in_sql.OUTPUT: _queried(run, text, given | earlier, last)}
            else:
                plain = {source: frame.drop(ORIGIN) for source, frame in given.items()}
                outputs[run.id] = execute(ends_of(text, run.definition), Options(), plain).outputs
        result = outputs[value.runs[-1].id][value.output]
        again = result[matching_rows(result, value.where)]
        return again.height == rows.height and holds(again, rows) and holds(rows, again)

    def _contract(self, name: str) -> Contract:
        return Contract.decode((self.root / name).read_bytes())

    def _rows(self, used: PackedInput, where: Where) -> pl.DataFrame:
        """The selected output rows of an input. Each record that would be among them must have cause not to be."""
        contract = self._contract(used.contract)
        interpreter, none = versions.Interpreter(contract), versions.no_records(contract)

        def selected(records: pl.DataFrame) -> pl.DataFrame:
            rows = interpreter.run(records)[0]
            return rows.filter(matching(where, rows.schema, contract))

        kept, aside, rows = [none], [], [selected(none).with_columns(_batch=pl.lit(""))]
        for delivery in used.deliveries:
            records, invalid = self._read(delivery, none)
            numbers = [number for listed in delivery.set_aside.values() for number in listed]
            is_aside = pl.col("_record").is_in(pl.Series(numbers, dtype=pl.Int64).implode())
            kept.append(records.filter(~is_aside))
            rows.append(selected(kept[-1]).with_columns(_batch=pl.lit(delivery.batch)))
            mattering = selected(records.filter(is_aside))["_record"]
            aside.append((delivery, records.filter(pl.col("_record").is_in(mattering.implode()))))
            counts = {outcome: len(listed) for outcome, listed in delivery.set_aside.items()}
            counts |= {"used": kept[-1].height, "invalid": invalid + counts.get("invalid", 0)}
            self.result.accounts.append({"feed": used.feed, "file": delivery.file, **counts})
        for place, (delivery, records) in enumerate(aside, 1):
            if contract.key:
                alone = records.join(pl.concat(kept), on=contract.key, how="anti")
            else:  # equal records in one file all count, so each must repeat one of another file
                alone = unmatched(records, pl.concat(kept[:place] + kept[place + 1 :]), list(contract.columns))[0]
            if alone.height:
                self.result.unconfirmed.append(
                    f"{delivery.file}: {alone.height:,} well-formed records, the first on line {alone['_line'][0]}, "
                    "were set aside, and no record that counts in these files has their identity."
                )
        return pl.concat(rows)

    def _read(self, delivery: PackedFile, none: pl.DataFrame) -> tuple[pl.DataFrame, int]:
        """A file's valid records, and how many others it has."""
        if sha256_of(self.root / delivery.path) != delivery.sha256:
            self.result.problems.append(f"{delivery.path} is not the file that was supplied as {delivery.file}")
        reader = Reader(self.root / delivery.path, self._contract(delivery.contract))
        records = pl.concat([none, *(chunk.records.select(none.columns) for chunk in reader)])
        return records, reader.measurements.invalid
