"""Users' text stays text: in SQL, and in a CSV file that a spreadsheet may open."""

import polars as pl
import polars.selectors as cs

# Text that already has apostrophes before the sign gets one more, so that a recipient can always undo the change.
FORMULA = r"^'*[\s\p{C}]*[=+\-@\uff1d\uff0b\uff0d\uff20]"
NUMBER = r"^[+-]?[0-9]+(\.[0-9]+)?$"


def quoted(name: str) -> str:
    """A name as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def literal(value: object) -> str:
    return str(value) if isinstance(value, int) else "'" + str(value).replace("'", "''") + "'"


def without_formulas(rows: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """The rows with an apostrophe before each cell or header that a spreadsheet would run, and how many cells got one.

    Write them with `quote_style="non_numeric"`, or a spreadsheet that splits at semicolons could find one in a cell.
    """
    text = cs.string()
    is_formula = text.str.contains(FORMULA) & ~text.str.contains(NUMBER)
    guarded = pl.when(is_formula).then("'" + text).otherwise(text).name.keep()
    rows = rows.with_columns((cs.categorical() | cs.enum()).cast(pl.String))
    header = pl.DataFrame({"name": rows.columns}).select(guarded)["name"]
    changed = sum(column.sum() for column in rows.select(is_formula))
    return rows.with_columns(guarded).rename(dict(zip(rows.columns, header, strict=True))), int(changed)
