"""The screens that lead to one another: a record's bytes, what it reached, and calculations and exports."""

from collections.abc import Callable, Sequence
from datetime import tzinfo
from functools import partial
from pathlib import Path

import polars as pl

from lab import Export, Trace
from lab.evidence.console import deciding, finding
from lab.evidence.console.parts import Row, assignments, heading, note, plain, title, verbatim
from lab.evidence.console.screen import Parts, Screen
from lab.wording import counted

ROW = "(number of the row)"
READ_FROM = ("batch", "output_version", "publication")
FIRST = {"export": 0, "calculation": 1}  # what has left the feed comes before the feed's own results


def readable(rows: pl.DataFrame, zone: tzinfo) -> pl.DataFrame:
    values = [assignments(each, zone) or None for each in rows["values"].to_list()]
    return rows.with_columns(values=pl.Series(values, dtype=pl.String))


def source(
    screen: Screen, batch: str, reading: str | None, record: int | None, line: int | None, problems: Sequence[Row] = ()
) -> Parts:
    received = screen.store.batch(batch).received
    yield title(f"Line {line:,} of {received.file}" if line else received.file)
    for problem in problems:
        yield note(problem["message"], "bad") + verbatim(problem["value"])
    is_quoted = not record and any(problem["value"] for problem in problems)  # as a header is, by its problem
    if reading and line and not is_quoted:
        yield heading("As supplied") + verbatim(screen.store.supplied(reading, line))
        yield note(f"From batch {batch}. The file still has SHA-256 {received.artifact}.")
    if record:
        yield screen.link(f"What became of record {record:,}.", followed, batch, record)


def followed(screen: Screen, batch: str, record: int) -> Parts:
    label = screen.store.batch(batch).label
    yield from reach(screen, f"record {record:,} of {label}", screen.store.trace(batch, record=record))


def reach(screen: Screen, subject: str, found: Trace) -> Parts:
    """Each export, calculation and output version once, and beneath them the rows, of which there may be many."""
    assert found.records is not None
    results = found.results.rename({"output_version": "version"})
    is_row = pl.col("values").is_not_null()
    wholes = results.filter(pl.col("kind") != "total").group_by(
        "kind", "name", "version", "publication", "status", maintain_order=True
    )
    reached = wholes.agg(rows=is_row.sum().replace(0, None))
    reached = reached.sort(pl.col("kind").replace_strict(FIRST, default=len(FIRST)), maintain_order=True)

    def pick(row: Row) -> None:
        if row["kind"] == "export":
            screen.go_to(export, row["name"])
        elif row["kind"] == "calculation":
            screen.go_to(calculation, *row["name"].split(" ", 1))
        else:
            screen.go_to(version, row["version"], feed=row["name"])

    yield title(f"What became of {subject}") + note(found.caveats, "wary")
    yield screen.pages("Reached", reached, pick)
    yield screen.pages("Outcomes", found.records.drop("original_batch", "original_record"))
    yield screen.pages("Rows and totals that it is in", readable(results.filter(is_row), screen.zone))


def version(screen: Screen, name: str) -> Parts:
    about = screen.store.versions(screen.feed).filter(output_version=name)
    yield title(f"Output version {name} of {screen.feed}")
    yield screen.pages("As it stands", about.drop("source"))
    yield verbatim(about["source"].item() or "The records are their own output.")


def calculation(screen: Screen, id: str, output: str | None = None) -> Parts:
    made = screen.store.calculation(id)
    inputs = screen.store.calculations().filter(calculation=made.id)["inputs"].item()
    yield title(f"Calculation {made.id}") + note(f"As of commit {made.pinned}: {inputs}")
    yield note(made.caveats + made.purged, "wary")
    if not made.purged:
        outputs = made.outputs
        chosen = screen.menu("output", [(name, name) for name in outputs], output or "result")
        if len(outputs) > 1:
            yield screen.bar(chosen)
        rows, pick = outputs[chosen.value].with_row_index(ROW), partial(screen.go_to, calculated_row, id, chosen.value)
        yield from finding.searched(screen, "Rows", rows, pick, hidden=[ROW])
    yield heading("How it is calculated") + verbatim(made.source) + note(assignments(made.parameters))


def calculated_row(screen: Screen, id: str, output: str, row: Row) -> Parts:
    why = screen.store.calculation(id).explain_rows(pl.Series([row[ROW]]), output=output)
    values = {name: value for name, value in row.items() if name != ROW}
    yield title(f"{assignments(values, screen.zone)} in {id}") + note(why.caveats, "wary") + note(why.notes)
    assert why.records is not None
    rows = why.records.select("feed", "file", "record", "line", "values", *READ_FROM)

    def fetch(offset: int, limit: int) -> pl.DataFrame:
        return readable(rows.slice(offset, limit), screen.zone)

    def pick(record: Row) -> None:
        feed, batch = record["feed"], record["batch"]
        read = {"version": record["output_version"], "publication": record["publication"], "as_of": why.commit}
        reading = next(part.reading for part in screen.store.view(feed, **read).parts if part.batch == batch)
        screen.go_to(source, batch, reading, record["record"], record["line"], feed=feed)

    yield screen.pages("Records behind it", fetch, pick, count=rows.height, hidden=READ_FROM)


def export(screen: Screen, id: str) -> Parts:
    sent = screen.store.exported(id)
    total = f", total {plain(sent.control.total)}" if sent.control.total is not None else ""
    about = f"{sent.control.file}, from {sent.source} as of commit {sent.pinned}"
    yield title(f"Export {id} is {sent.status}") + note(f"{about}: {counted(sent.control.records or 0, 'row')}{total}")
    yield note(list(dict.fromkeys(sent.reasons + sent.caveats)), "wary")
    if sent.source in screen.store.calculations()["calculation"]:
        yield screen.link(f"It holds rows of the calculation {sent.source}.", calculation, sent.source)

    def take(action: Callable[..., Export], **authority: str) -> str:
        return note(f"Export {id} is now {action(**authority).status}.", "good")

    if sent.status == "held":
        release = partial(take, sent.release), "It may then be sent as it is, with `lab send`."
        discard = partial(take, sent.discard), "It is then closed, and never sent."
        yield from deciding.decision(screen, {"Release": release, "Discard": discard})
    if not sent.purged:
        yield screen.pages("Rows", partial(rows_of, sent.path, str(sent.control.file)), count=sent.control.records)
    yield screen.pages("History", sent.history().drop("evidence"))


def rows_of(path: Path, name: str, offset: int, limit: int) -> pl.DataFrame:
    """A page of an export's own file. The cells of a CSV are shown as they are written there."""
    is_csv = name.endswith(".csv")
    rows = pl.scan_csv(path, infer_schema=False, glob=False) if is_csv else pl.scan_parquet(path, glob=False)
    return rows.slice(offset, limit).collect()
