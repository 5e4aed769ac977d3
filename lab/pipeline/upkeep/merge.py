"""Merging the small files of many batches, so that a long history is read from a few files."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import polars as pl

from lab import thresholds
from lab.errors import LabError
from lab.pipeline.context import Context
from lab.store import entries as e
from lab.store import merged, segments
from lab.store.state import Feed, State, Version


class Kind(NamedTuple):
    """Files of one kind that may be small."""

    files: list[str | None]
    as_table: Callable[[str], pl.DataFrame]
    searched_by: str | None = None  # the column that their merged file is sorted by, if it is searched as one


def catch_up(context: Context, feed: Feed, name: str) -> None:
    """Merge whatever is due in one version. No result depends on it, so a failure is left to the next writer."""
    version = feed.versions.get(name)
    with suppress(LabError, OSError):
        while version and not version.publishes and len(version.unmerged) >= thresholds.MERGE_BATCHES:
            context.storage.persist(partial(merge, context, version))


def kinds(context: Context, parts: list[e.Part]) -> Iterator[Kind]:
    readings = [context.state.readings[part.reading] for part in parts]
    small = [(p, r) for p, r in zip(parts, readings, strict=True) if r.valid <= thresholds.SMALL_FILE_ROWS]
    parquet = partial(merged.as_stored, context.files)
    yield Kind([part.totals for part in parts], parquet)
    yield Kind([reading.bounds for reading in readings], context.keys.bounds_table)
    yield Kind([reading.index for _, reading in small], context.keys.index_table, searched_by="hash")
    yield Kind([segment.file for _, reading in small for segment in reading.segments], parquet)
    yield Kind([file for part, _ in small for file in part.outputs or ()], parquet)
    yield Kind([part.skipped for part, _ in small], parquet)


def merge(context: Context, version: Version) -> None:
    state, numbers = context.state, tuple(sorted(version.unmerged)[: thresholds.MERGE_BATCHES])
    parts = [part for number in numbers if (part := version.filled[number].own).batch not in state.purged]
    files = {}
    for names, as_table, searched_by in kinds(context, parts):
        tables = ((name, as_table(name)) for name in dict.fromkeys(names) if name and name not in state.merged_into)
        sources = {name: table for name, table in tables if table.height <= thresholds.SMALL_FILE_ROWS}
        if len(sources) > 1:
            table = merged.joined(list(sources.values()))
            if searched_by:
                table = table.drop("_row").sort(searched_by, "_source")
            files[segments.write_as_is(context.files, table)] = tuple(sources)

    def decide(state: State) -> list[e.AnyEntry]:
        if version.unmerged.issuperset(numbers) and not state.purged.intersection(part.batch for part in parts):
            about = {"id": f"merge {state.head + 1}", "feed": version.declared.feed, "version": version.name}
            return [e.Merged(**about, admissions=numbers, files=files)]
        # Another writer has merged them, or has purged records that these files hold.
        unwanted = tuple(files.keys() - state.named())
        return [e.Condemned(files=unwanted)] if unwanted else []

    commit = context.ledger.commit(decide)
    if commit and isinstance(commit.entries[0], e.Condemned):
        context.storage.delete_condemned()
