"""Writing the pack of a value."""

import json
import re
import shutil
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory

import msgspec
import polars as pl

from lab.errors import LabError, Refused
from lab.evidence import pack, report
from lab.evidence.model import DRAFT_SUFFIX
from lab.evidence.value.checking import check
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
from lab.pipeline.derived.calculation import Calculation
from lab.pipeline.derived.stored import Stored
from lab.pipeline.results import explain, tables
from lab.pipeline.results.selection import Where
from lab.pipeline.results.view import View
from lab.pipeline.settling import skips

RECORDS_SHOWN = 200


class _Writer:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.runs: dict[str, PackedRun] = {}

    def put(self, name: str, content: bytes) -> str:
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_bytes(content)
        return name

    def contract(self, view: View, sha256: str) -> str:
        return self.put(f"contracts/{sha256[:16]}.json", msgspec.json.format(view.context.files.read(sha256)))

    def input(self, view: View) -> PackedInput:
        context, deliveries = view.context, []
        for part in (part for part in view.parts if part.batch not in context.state.purged):
            received = context.state.batches[part.batch].received
            safe_name = re.sub(r"[^\w.-]", "_", PurePath(received.file).name)[-60:].removesuffix(DRAFT_SUFFIX)
            path = f"sources/{received.artifact[:12]}-{safe_name}"
            (self.root / "sources").mkdir(exist_ok=True)
            shutil.copyfile(context.files.path(received.artifact), self.root / path)
            aside = skips.load(context.files, part.skipped).group_by("outcome", maintain_order=True).agg("_record")
            decisions = json.loads(tables.decisions(context.state, part.batch).write_json())
            read_with = self.contract(view, context.state.readings[part.reading].contract)
            deliveries.append(
                PackedFile(received.file, part.batch, received.artifact, path, read_with, dict(aside.rows()), decisions)
            )
        return PackedInput(
            view.feed, view.version.name, self.contract(view, view.version.declared.contract), deliveries
        )

    def run(self, stored: Stored) -> None:
        definition = msgspec.structs.replace(stored.definition, steps=[])
        for source in definition.results:
            self.run(stored.inner(source)[0])
        if stored.entry.id not in self.runs:
            suffix = "sql" if definition.language == "sql" else "py"
            path = self.put(f"calculations/{len(self.runs) + 1}.{suffix}", stored.source.encode())
            inputs = {source: self.input(stored.view(source)) for source in definition.inputs}
            self.runs[stored.entry.id] = PackedRun(stored.entry.id, path, definition, inputs)


def write(folder: Path, subject: View | Calculation, where: Where, output: str | None = None) -> Checked:
    """Write the pack, check it, and only then give it its name. `folder` must not exist."""
    if folder.exists():
        raise LabError(f"{folder} exists already; name a new folder for the pack")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=".lab-") as scratch:
        writer, asked = _Writer(Path(scratch)), {key: "" if v is None else str(v) for key, v in where.items()}
        if isinstance(subject, View):
            found = explain.explain(subject, where)
            if found.purged:
                raise Refused(f"this value cannot be recomputed: {'; '.join(found.purged)}")
            records, rows = pl.DataFrame(found.records), total_row(found.total, found.count)
            total = writer.input(subject.only(set(records["batch"])))
            value = ValuePack(FORMAT, subject.feed, asked, found.commit, shown(rows), found.caveats, total=total)
            records = records.with_columns(pl.col("values").struct.json_encode())
        else:
            output = subject.stored.output_name(output)
            answer = subject.explain(where, output=output)
            records, rows = pl.DataFrame(answer.records), pl.DataFrame(answer.rows)
            writer.run(subject.stored)
            said, runs = [*answer.caveats, *answer.notes], list(writer.runs.values())
            value = ValuePack(FORMAT, subject.id, asked, answer.commit, shown(rows), said, runs, output)
        rows.write_parquet(writer.root / "rows.parquet")
        writer.put(DESCRIPTION, msgspec.json.format(msgspec.json.encode(value)))
        sources = {run.id: (writer.root / run.source).read_text(encoding="utf-8") for run in value.runs}
        records = records.select("file", "line", "batch", "values")
        page = {"value": value, "rows": pl.DataFrame(value.rows), "sources": sources, "limit": RECORDS_SHOWN}
        report.render("value.html", writer.root / "index.html", records=records, **page)
        shutil.copyfile(report.TEMPLATES / "style.css", writer.root / "style.css")
        pack.write_sums(writer.root)
        checked = check(writer.root, run_code=True)
        if checked.problems:
            raise Refused(f"no pack was written, as it would not verify: {checked.problems[0]}")
        writer.root.rename(folder)
    return checked
