"""The files of a value pack that people read. Checking a pack makes them again, and requires the same bytes.

So what a released format's template gives must never change. A new page is a new format.
"""

import json
import re
from dataclasses import dataclass
from decimal import Context, Decimal
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import polars as pl

from lab import Contract, Recipe, Rederived, RederivedFile
from lab.quoting import without_formulas

FORMAT = 2
RECORDS_SHOWN = 2_000  # of each input on the page; its CSV file has them all
PROBLEMS_SHOWN = 200  # of each file
EXACT = Context(prec=60)
_read_json = msgspec.json.Decoder(float_hook=str).decode


class ValuePack(Recipe, kw_only=True):
    """What value.json holds. `rows` shows the value that rows.parquet has."""

    format: int
    rows: list[dict[str, str]]


@dataclass
class Contributor:
    file: RederivedFile
    line: int
    values: dict[str, str]
    supplied: str = ""


def pages(root: Path, value: ValuePack, found: Rederived) -> dict[str, bytes]:
    """Each file's name and content."""
    sources = {run.id: (root / run.source).read_text(encoding="utf-8") for run in value.runs}
    if value.format == 1:
        named = {batch: file.source for batch, file in found.files.items()}
        records = [
            {"file": named[batch].file, "line": line, "batch": named[batch].batch, "values": values}
            for batch, line, values in found.records.select("batch", "line", "values").iter_rows()
        ]
        return {"index.html": _render("page-1.html", value=value, sources=sources, records=records)}
    contract_texts = {name: (root / name).read_text(encoding="utf-8") for name in value.contracts}
    contracts = {name: Contract.decode(text) for name, text in contract_texts.items()}
    totals = contracts[value.total.contract].totals if value.total else None
    inputs = _contributors(found)
    listings = {f"contributors/{place}.csv": _as_csv(records) for place, records in enumerate(inputs.values(), 1)}
    page = _render(
        "page-2.html",
        value=value,
        sources=sources,
        contracts=contracts,
        contract_texts=contract_texts,
        summed=totals.sum if totals else None,
        inputs=inputs,
        RECORDS_SHOWN=RECORDS_SHOWN,
        PROBLEMS_SHOWN=PROBLEMS_SHOWN,
        files=list(found.files.values()),
    )
    return {"index.html": page, **listings}


def _contributors(found: Rederived) -> dict[str, list[Contributor]]:
    """Each input's records, in the order of its files and lines. Those that the page shows have their supplied text."""
    place = pl.col("batch").replace_strict(list(found.files), range(len(found.files)), return_dtype=pl.Int64)
    inputs: dict[str, list[Contributor]] = {}
    for (name,), rows in found.records.sort("input", place, "record", "values").group_by("input", maintain_order=True):
        shown = rows.head(RECORDS_SHOWN).group_by("batch")
        supplied = {batch: found.files[batch].supplied(lines["line"]) for (batch,), lines in shown}
        inputs[name] = [
            Contributor(found.files[batch], line, _cells(values), supplied.get(batch, {}).get(line, ""))
            for batch, line, values in rows.select("batch", "line", "values").iter_rows()
        ]
    return inputs


def _cells(values: str) -> dict[str, str]:
    return {
        name: "" if cell is None else cell if isinstance(cell, str) else msgspec.json.encode(cell).decode()
        for name, cell in _read_json(values).items()
    }


def _as_csv(records: list[Contributor]) -> bytes:
    origin = {"_file": [each.file.source.file for each in records], "_line": [each.line for each in records]}
    fields = {name: [each.values[name] for each in records] for name in records[0].values}
    return without_formulas(pl.DataFrame(origin | fields))[0].write_csv(quote_style="non_numeric").encode()


def _running_sums(records: list[Contributor], column: str) -> list[str]:
    amounts = (Decimal(each.values[column] or 0) for each in records)
    return [f"{total:f}" for total in accumulate(amounts, EXACT.add)]


def _render(template: str, **context: Any) -> bytes:
    return _TEMPLATES.get_template(template).render(context).encode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals["match"] = re.match
_TEMPLATES.filters |= {"running_sums": _running_sums, "json": lambda value: json.dumps(value, ensure_ascii=False)}
