"""What leaves the store: rows as a file, that file in someone else's folder, and the recipient's answer to it."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

import polars as pl

from lab.errors import LabError, Refused
from lab.hashing import sha256_of
from lab.quoting import without_formulas
from lab.store.disk import make_folder, removing, sync
from lab.store.findings import Check, Control, verdict

Format: TypeAlias = Literal["csv", "parquet"]

MAX_EVIDENCE_BYTES = 32 << 20
ACCEPTED = ("applied", "duplicate", "accepted", "acknowledged", "ok", "success")
PLAIN = {"status": "held|rejected|failed|error|discarded|withdrawn", "sha256": "[0-9a-f]{64}", "supplier_id": ""}


def write_csv(rows: pl.DataFrame, file: BinaryIO) -> int:
    """Add rows, and return how many cells were given an apostrophe to stop a spreadsheet from running them."""
    rows, changed = without_formulas(rows)
    try:
        rows.write_csv(file, include_header=file.tell() == 0, quote_style="non_numeric")
    except pl.exceptions.PolarsError as error:
        raise LabError(f"these rows cannot be written as csv ({error}); export them as parquet") from None
    return changed


def require_free(folder: Path, files: Mapping[str, Path]) -> None:
    """Each name must be unused, or already hold these very bytes."""
    if folder.exists() and not folder.is_dir():
        raise LabError(f"{folder} is a file; an export is sent to a folder")
    for name, source in files.items():
        path = folder / name
        same = path.is_file() and path.stat().st_size == source.stat().st_size and sha256_of(path) == sha256_of(source)
        if os.path.lexists(path) and not same:
            raise Refused(f"{path} exists with other content, and was left as it is. The export was not sent.")


def place(folder: Path, files: Mapping[str, Path]) -> None:
    """Each file appears whole, and is durable before the next one appears."""
    make_folder(folder)
    for name, source in files.items():
        with removing(folder / f".{secrets.token_hex(8)}.part") as scratch:
            shutil.copyfile(source, scratch)
            sync(scratch)
            try:
                os.link(scratch, folder / name)  # a rename would replace a file that someone else has just made
            except FileExistsError:
                require_free(folder, {name: source})
        sync(folder)


def statement(evidence: bytes, sent: Control) -> dict[str, object]:
    """What JSON or JSON Lines evidence says. Of several objects, the one that names this export counts."""
    try:
        try:
            found = [json.loads(evidence, parse_float=Decimal)]
        except json.JSONDecodeError:
            found = [json.loads(line, parse_float=Decimal) for line in evidence.splitlines() if line.strip()]
    except (ValueError, RecursionError):
        return {}
    objects = [{"sha256": item.get("artifact")} | item for item in found if isinstance(item, dict)]
    by_id = [item for item in objects if item.get("supplier_id") == sent.supplier_id]
    by_hash = [item for item in objects if item["sha256"] == sent.sha256]
    return (by_id or by_hash or objects)[-1] if by_id or by_hash or len(objects) == 1 else {}


def same_number(stated: object, sent: object) -> bool:
    try:
        return Decimal(str(stated)) == Decimal(str(sent))
    except InvalidOperation:
        return False


def compare(evidence: bytes, given: Mapping[str, object], sent: Control) -> list[Check]:
    """A check for each thing that the recipient states, in the evidence itself or as `given` by whoever read it."""
    if not 0 < len(evidence) <= MAX_EVIDENCE_BYTES:
        raise LabError(f"evidence must not be empty or over {MAX_EVIDENCE_BYTES >> 20} MiB. Nothing was recorded.")
    stated = [(k, v) for said in (statement(evidence, sent), given) for k, v in said.items() if v is not None]
    checks = []
    for name, value in stated:
        expected = "accepted" if name == "status" else getattr(sent, name, None)
        if name == "status":
            agrees = str(value).lower() in ACCEPTED
        elif name in ("records", "total") and expected is not None:
            agrees = same_number(value, expected)
        elif name in ("sha256", "supplier_id"):
            agrees = str(value).lower() == str(expected).lower()
        else:
            continue
        # The ledger outlives a purge and the evidence does not, so the recipient's own words stay in the evidence.
        is_plain = agrees or re.fullmatch(PLAIN.get(name, r"-?[\d.]{1,40}"), str(value).lower())
        found = str(value) if is_plain else "something else (see `lab exports --evidence`)"
        message = f"the recipient's {name} is {found}, and should be {expected}"
        checks.append(verdict(name, agrees, message, found, expected, "reject"))
    if not any(check.rule in ("sha256", "records") or check.action == "reject" for check in checks):
        raise LabError(
            f"the evidence states no sha256 or count of records for {sent.supplier_id}, so nothing ties it to these "
            "bytes. Give what the recipient stated with --sha256 or --records. Nothing was recorded."
        )
    return checks
