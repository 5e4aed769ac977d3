"""Lineage in a compressed form, to set beside the record-level one: which files went into each total, and the rule.

It is given every advantage: the files in the order in which they were applied, the settings that each was read with,
and the pipeline's own reader and steps. What it does not hold, it works out again from the artifacts.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO
from unittest.mock import patch

import polars as pl
import pyarrow.parquet as pq

from lab.api import Store
from lab.feeds.reading import Reader
from lab.pipeline.results.selection import Where, equal, matching
from lab.pipeline.results.view import View
from lab.pipeline.settling import versions
from lab.store.files import Files

Place = tuple[str, int]  # a file's name, and a record's number in it


class Manifests:
    """One output version of a keyed event feed. It reads no segment, receipt or outcome of the store."""

    def __init__(self, view: View) -> None:
        self._files, self.rule, state = view.context.files, view.contract, view.context.state
        received = [state.batches[part.batch].received for part in view.parts]
        self.sources = {
            delivery.file: (delivery.artifact, view.context.contract(state.readings[part.reading].contract))
            for delivery, part in zip(received, view.parts, strict=True)
        }
        self.partitions = pl.concat(
            totals.select(*versions.groups(self.rule), file=pl.lit(delivery.file))
            for delivery, part in zip(received, view.parts, strict=True)
            for totals in view.partial_totals(part)
        )

    @property
    def size_bytes(self) -> int:
        buffer = BytesIO()
        self.partitions.sort(pl.all()).write_parquet(buffer, compression_level=19, statistics=False)
        contracts = {self.rule.encode(), *(settings.encode() for _, settings in self.sources.values())}
        return buffer.tell() + sum(map(len, contracts)) + 32 * len(self.sources)

    def files_of(self, total: Where) -> set[str]:
        return set(self.partitions.filter(equal(total, self.partitions.schema))["file"])

    def totals_of(self, file: str) -> set[tuple[object, ...]]:
        return set(self.partitions.filter(file=file).drop("file").rows())

    def records_of(self, total: Where) -> set[Place]:
        files = self.files_of(total)
        return {
            (file, record)
            for file, rows in self.outputs(files)
            for record in rows.filter(matching(total, rows.schema, self.rule))["_record"]
        }

    def original_of(self, file: str, record: int) -> Place:
        """The record that first delivered this one's key."""
        delivered = pl.concat(rows.with_columns(_file=pl.lit(name)) for name, rows in self._reread([file]))
        same = delivered.join(
            delivered.filter(_file=file, _record=record), on=self.rule.key, how="semi", maintain_order="left"
        )
        return same["_file"][0], same["_record"][0]

    def outputs(self, files: Iterable[str]) -> Iterator[tuple[str, pl.DataFrame]]:
        """What the rule makes today of each file's new records."""
        files, seen = set(files), versions.no_records(self.rule).select(self.rule.key)
        for name, rows in self._reread(files):
            new = rows.unique(self.rule.key, keep="first").join(seen, on=self.rule.key, how="anti").sort("_record")
            seen = pl.concat([seen, new.select(self.rule.key)])
            if name in files:
                yield name, versions.Interpreter(self.rule).run(new)[0]

    def _reread(self, files: Iterable[str]) -> Iterator[tuple[str, pl.DataFrame]]:
        """These files and all before them, since only those can tell a first delivery from a repeat."""
        last = max(map(list(self.sources).index, files))
        for name, (artifact, settings) in list(self.sources.items())[: last + 1]:
            yield name, pl.concat(chunk.records for chunk in Reader(self._files.path(artifact), settings))


def changed(old: Manifests, new: Manifests) -> set[Place]:
    """The records whose output differs between two versions."""
    found: set[Place] = set()
    for (file, was), (_, now) in zip(old.outputs(old.sources), new.outputs(new.sources), strict=True):
        rows = pl.concat([was, now])
        found |= {(file, record) for record in rows.filter(rows.is_unique())["_record"]}
    return found


def sizes(view: View) -> pl.DataFrame:
    """Bytes of each form, and of the data that each form needs beside it."""
    files, state = view.context.files, view.context.state
    rows = {segment.file for part in view.parts for segment in state.readings[part.reading].segments}
    rows |= {file for part in view.parts for file in part.outputs or ()}
    outcomes = {file for part in view.parts for file in (part.skipped, *part.ends) if file}
    tables = [pq.read_metadata(files.path(file)) for file in rows]
    groups = (table.row_group(n) for table in tables for n in range(table.num_row_groups))
    columns = (group.column(n) for group in groups for n in range(group.num_columns))
    positions = sum(column.total_compressed_size for column in columns if column.path_in_schema.startswith("_"))
    measured = {
        "record positions and outcomes": positions + sum(files.path(file).stat().st_size for file in outcomes),
        "typed rows that carry them": sum(files.path(file).stat().st_size for file in rows) - positions,
        "manifests and the rule": Manifests(view).size_bytes,
        "artifacts, which both keep": sum(state.batches[part.batch].received.size_bytes for part in view.parts),
    }
    return pl.DataFrame({"kept": list(measured), "bytes": list(measured.values())})


@dataclass
class Question:
    text: str
    truth: object
    record_level: Callable[[], object]
    compressed: Callable[[], object]


def attempt(store: Store, questions: Iterable[Question]) -> pl.DataFrame:
    """Put each question to both forms, and note whether the answer was right and which artifacts it reopened."""
    artifacts = {batch.received.artifact for batch in store.context.state.batches.values()}
    rows = []
    for question in questions:
        for form, answer in (("record-level", question.record_level), ("compressed", question.compressed)):
            with patch.object(Files, "path", autospec=True, side_effect=Files.path) as opened:
                right = answer() == question.truth
            reread = artifacts & {call.args[1] for call in opened.call_args_list}
            rows.append({"question": question.text, "form": form, "right": right, "files_reread": len(reread)})
    return pl.DataFrame(rows)
