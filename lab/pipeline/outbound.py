"""Rows as the bytes of a file, and files placed in someone else's folder."""

import os
import secrets
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Literal, TypeAlias

import polars as pl
import polars.selectors as cs

from lab.errors import LabError, Refused
from lab.store.disk import make_folder, removing, sync

Format: TypeAlias = Literal["csv", "parquet"]

# Text that already has apostrophes before the sign gets one more, so that a recipient can always undo the change.
FORMULA = r"^'*[\s\p{C}]*[=+\-@\uff1d\uff0b\uff0d\uff20]"
NUMBER = r"^[+-]?[0-9]+(\.[0-9]+)?$"


def is_formula(text: pl.Expr) -> pl.Expr:
    return text.str.contains(FORMULA) & ~text.str.contains(NUMBER)


def as_text(name: str) -> pl.Expr:
    text = pl.col(name)
    return pl.when(is_formula(text)).then("'" + text).otherwise(text).alias(name)


def render(rows: pl.DataFrame, format: Format) -> tuple[bytes, int]:
    """The file's bytes, and how many cells were given an apostrophe to stop a spreadsheet from running them."""
    buffer = BytesIO()
    if format == "parquet":
        rows.rechunk().write_parquet(buffer)
        return buffer.getvalue(), 0
    if format != "csv":
        raise LabError(f"an export is csv or parquet, not {format!r}")
    rows = rows.with_columns((cs.categorical() | cs.enum()).cast(pl.String))
    texts = [name for name, dtype in rows.schema.items() if dtype == pl.String]
    changed = sum(rows.select(is_formula(pl.col(name)).sum()).item() for name in texts)
    header = pl.DataFrame({"name": rows.columns}).select(as_text("name"))["name"]
    rows = rows.with_columns(map(as_text, texts)).rename(dict(zip(rows.columns, header, strict=True)))
    try:
        # All text is quoted, or a spreadsheet that splits at semicolons could find a formula inside a cell.
        rows.write_csv(buffer, quote_style="non_numeric")
    except pl.exceptions.PolarsError as error:
        raise LabError(f"these rows cannot be written as csv ({error}); export them as parquet") from None
    return buffer.getvalue(), changed


def require_free(folder: Path, files: Mapping[str, bytes]) -> None:
    """Each name must be unused, or already hold these very bytes."""
    if folder.exists() and not folder.is_dir():
        raise LabError(f"{folder} is a file; an export is sent to a folder")
    for name, content in files.items():
        path = folder / name
        same = path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
        if os.path.lexists(path) and not same:
            raise Refused(f"{path} exists with other content, and was left as it is. The export was not sent.")


def place(folder: Path, files: Mapping[str, bytes]) -> None:
    """Each file appears whole, and is durable before the next one appears."""
    make_folder(folder)
    for name, content in files.items():
        with removing(folder / f".{secrets.token_hex(8)}.part") as scratch:
            scratch.write_bytes(content)
            sync(scratch)
            try:
                os.link(scratch, folder / name)  # a rename would replace a file that someone else has just made
            except FileExistsError:
                require_free(folder, {name: content})
        sync(folder)
