"""Signs that valid records would still give a wrong total. Each holds the batch, and names a setting."""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256

import polars as pl

from lab.feeds.arithmetic import Candidate, Marks, RunningBalance, TotalRows
from lab.feeds.formats.blocks import Block, from_rows, listed, trimmed
from lab.feeds.formats.layout import Layout, without_skipped
from lab.feeds.formats.quoting import ESCAPED
from lab.feeds.parsing import Chunk, Parser
from lab.feeds.terms import EXACT, TEMPORAL, Terms, second
from lab.feeds.values import numerals
from lab.feeds.words import BEGINS_AS_BALANCE, IS_TOTAL, SAYS_TOTAL
from lab.store.findings import Check, verdict

_MOST_MARKS = 12
_SKIP_ROWS = """by a whole cell that no payment has, as skip_rows = ['(^|{0})Sum of May({0}|$)'] under [file] does"""


def says(pattern: str) -> pl.Expr:
    """Whether any cell of a row does."""
    return pl.any_horizontal(pl.col(pl.String).str.contains(pattern).fill_null(False))


class PlausibilityChecks:
    """Is shown each block with its records. `again` gives the file's blocks anew."""

    def __init__(self, contract: Terms, layout: Layout, parser: Parser, again: Callable[[], Iterable[Block]]) -> None:
        self._contract, self._layout, self._parser, self._again = contract, layout, parser, again
        trailer = contract.file.trailer
        summed = [name for name in (contract.summed(), trailer and trailer.total) if name]
        exact = [name for name, column in contract.columns.items() if column.type in EXACT and name not in contract.key]
        self._totals = {name: TotalRows() for name in summed or exact}
        self._skip_rows = _SKIP_ROWS.format(ESCAPED[layout.separator or ","])
        self._balance = RunningBalance()
        self._unread_balances: list[int] = []
        self._swallowing: list[int] = []
        self._after = layout.positions.get(contract.summed() or "", -2) + 1  # the position that follows the amount
        self._is_unnamed = self._after in set(layout.undeclared) - {layout.balance} and not layout.header[self._after]
        self._beside: set[str] = set()
        self._divided: list[int] = []
        self._ends: list[pl.DataFrame] = []  # the first row and the last
        self._gaps = [0] * (layout.width + 1)  # how many cells of each column are empty
        self._last: Block | None = None

    def see(self, block: Block, chunk: Chunk) -> None:
        known: dict[int, Marks] = {}  # shared by the columns, since labels are dear to search for

        def marks(lines: list[int]) -> Iterator[Marks]:
            if new := [line for line in lines if line not in known]:
                known.update(zip(new, self._marks(block, chunk, new), strict=True))
            return map(known.__getitem__, lines)

        for name, totals in self._totals.items():
            totals.see(_amounts(chunk, name), marks)
        if self._contract.file.balance and self._layout.balance is not None:
            self._see_balances(block, chunk, self._contract.file.balance.of)
        if block.swallowed is not None and block.swallowed.height:
            self._swallowing += self._parser.try_rows(Block(block.swallowed)).records["_line"].to_list()
        if self._is_unnamed and len(self._beside) < _MOST_MARKS:
            self._beside.update(block.rows[str(self._after)].drop_nulls().unique().head(_MOST_MARKS))
        if block.rows.height:
            self._ends = [*(self._ends[:1] or [block.rows.head(1)]), block.rows.tail(1)]
            self._gaps = [gaps + cells.null_count() for gaps, cells in zip(self._gaps, block.rows, strict=True)]
        self._divided += self._divided_amounts(block)
        self._last = block if block.rows.height and block.unended == block.rows["_line"][-1] else None

    def checks(self) -> Iterator[Check]:
        yield self._quoted_records()
        yield self._total_rows()
        yield from self._records_above()
        yield from self._unnamed_marks()
        yield from self._labelled_ends()
        yield from self._running_balance()
        yield from self._opening_row()
        if self._divided:
            message = (
                f"the {self._contract.summed()} on {listed(self._divided)} seems to go on in the next cell, as "
                "1,250.00 does without quotes; ask for a file that quotes its amounts"
            )
            yield Check("divided", "hold", message, str(len(self._divided)), "0")
        if self._last and self._looks_cut(self._last):
            message = (
                f"the last line ({self._last.unended}) has no line end, and stops sooner than every other, so the "
                "file may be cut short; fetch it again"
            )
            yield Check("cut", "hold", message, f"line {self._last.unended}", "a whole line")

    def _marks(self, block: Block, chunk: Chunk, lines: list[int]) -> list[Marks]:
        """A row that states a running balance is judged by that, and not by its label."""
        rows = block.rows[block.rows["_line"].to_numpy().searchsorted(lines)]
        never_empty = [pl.col("_line").cast(pl.String), pl.col(pl.String)]  # a typed file may have no column of text
        text = pl.concat_str(never_empty, separator="\n", ignore_nulls=True)
        is_labelled = rows.select(text.str.contains(SAYS_TOTAL)).to_series()
        if self._layout.balance is not None:
            is_labelled &= rows[str(self._layout.balance)].is_null()
        invalid = set(chunk.invalid["_line"].to_list())
        return [(label, line in invalid) for label, line in zip(is_labelled.to_list(), lines, strict=True)]

    def _divided_amounts(self, block: Block) -> list[int]:
        """The lines on which the next cell has the rest of the amount, in a column that otherwise has no decimals."""
        at = self._layout.positions.get(self._contract.summed() or "", self._layout.width)
        if self._layout.separator != "," or at + 1 >= self._layout.width:
            return []
        if not (block.rows[str(at + 1)] < ":").any():  # none begins with a digit
            return []
        amount, after = pl.col(str(at)), pl.col(str(at + 1))
        is_divided = amount.str.contains(r"\A\D{0,2}[0-9]{1,3}\z") & after.str.contains(r"\A[0-9]{3}\.[0-9]+\)?\z")
        short = block.rows.select("_line", amount, after).filter(after < ":").filter(amount.str.len_bytes() <= 7)
        if not (lines := short.filter(is_divided)["_line"].to_list()):
            return []
        others = block.rows.filter(~pl.col("_line").is_in(lines))
        has_points, has_numbers = (others.select(c.str.contains(r"[0-9]\.[0-9]").any()).item() for c in (amount, after))
        return lines if has_points and not has_numbers else []

    def _quoted_records(self) -> Check:
        lines = sorted(set(self._swallowing))
        message = (
            f"a quoted cell in the record on line {min(lines, default=0)} holds a line that is itself a valid record; "
            "a stray quote may have swallowed records"
        )
        return verdict("quoted_record", not lines, message, len(lines), 0)

    def _totals_in(self, name: str) -> list[Candidate]:
        """In a table that is not totalled, an unmarked row such as "World" is a record like any other."""
        contract, totals = self._contract, self._totals[name]
        marked = totals.found(expected=bool(contract.file.skip_rows and contract.summed()))
        return marked or (totals.unmarked() if contract.totals or contract.summed() else [])

    def _total_rows(self) -> Check:
        found = ((name, self._totals_in(name)) for name in self._totals)
        name, rows = next(((name, rows) for name, rows in found if rows), ("", []))
        if not (lines := [row.line for row in rows]):
            return verdict("total_row", True, "", "none", "none")
        advice = (
            "If it is a payment, release the batch. A `trailer` must be last and leave a required cell empty, so name "
            f"any other total {self._skip_rows}"
        )
        if lines == [self._ends[-1]["_line"][0]] and rows[0].is_incomplete:
            advice = f'Declare it under [file], as trailer = {{ total = "{name}" }}'
        message = f"the {name} on {listed(lines)} is a total of other rows, and would count them twice. {advice}"
        return Check("total_row", "hold", message, listed(lines), "none")

    def _labelled_ends(self) -> Iterator[Check]:
        """A balance adds up nothing in the file, and a total may be rounded, so only their labels show them."""
        if not (self._ends and (summed := self._contract.summed())):
            return
        labels, texts = (
            f"{BEGINS_AS_BALANCE}|{IS_TOTAL}",
            (c for row in self._ends for c in row if c.dtype == pl.String),
        )
        if not pl.Series([cell.item() for cell in texts], dtype=pl.String).str.contains(labels).any():
            return
        totals = [row.line for row in self._totals_in(summed)]
        rows = pl.concat(self._ends).filter(says(labels), ~pl.col("_line").is_in(totals))
        if lines := self._parser.try_rows(Block(rows)).records.filter(pl.col(summed) != 0)["_line"].to_list():
            message = (
                f"the {summed} on {listed(lines)} is called a balance or a total. If it is a payment, release the "
                f"batch; if not, name the row {self._skip_rows}"
            )
            yield Check("balance_row", "hold", message, listed(lines), "none")

    def _see_balances(self, block: Block, chunk: Chunk, name: str) -> None:
        cells = block.rows[str(self._layout.balance)]
        cells = cells.set(cells.is_in(self._contract.columns[name].null).fill_null(False), None)
        values = self._parser.readers[name].aside().values(cells)
        self._unread_balances += block.rows["_line"].filter(values.is_null() & cells.is_not_null()).head(10).to_list()
        self._balance.see(_amounts(chunk, name).with_columns(balance=values.to_physical()))

    def _running_balance(self) -> Iterator[Check]:
        if not (balance := self._contract.file.balance):
            return
        if self._unread_balances:
            why = f"on {listed(self._unread_balances)} is not a number like {balance.of}"
        elif self._ends and not self._balance.stated:
            why = "is not in the file; if its column was renamed, add the new name to its `header`"
        elif lines := self._balance.disagreeing():
            why = f"on {listed(lines)} does not follow from {balance.of}: a row may be missing, or an amount wrong"
        else:
            why = ""
        yield verdict("balance", not why, f"the running balance {why}", f"{self._balance.stated} stated", "all agree")

    def opening(self) -> str | None:
        """A digest of the oldest row, if its amount is its own balance."""
        rows = (row for row in self._ends if row["_line"][0] == self._balance.opening())
        return next((sha256(row.drop("_line").write_csv().encode()).hexdigest()[:16] for row in rows), None)

    def _opening_row(self) -> Iterator[Check]:
        """No arithmetic tells a first payment from an opening balance. One that lacks what all others have is held."""
        if not (line := self._balance.opening()):
            return
        row = next(row for row in self._ends if row["_line"][0] == line)
        name = self._contract.file.balance.of if self._contract.file.balance else ""
        sides = [self._layout.positions.get(cells) for cells in (name, second(name))]
        is_odd = any(row[0, at] is None and gaps == 1 and at not in sides for at, gaps in enumerate(self._gaps))
        message = (
            f"the oldest {name}, on line {line}, equals its own balance, and is counted. If it is an opening balance "
            f"and no payment, name the row {self._skip_rows}"
        )
        yield Check("opening_row", "hold" if is_odd else "note", message, f"line {line}")

    def _records_above(self) -> Iterator[Check]:
        """A file that lacks its header, or was joined to one that does, has records where a title or header belongs."""
        layout, columns = self._layout, self._contract.columns
        if not any(column.required and column.type != "text" for column in columns.values()):
            return  # Any row of text would pass for a record.
        by_name = any(source.names for source in self._contract.sources().values())
        rows = [row for row in layout.title + ([] if by_name else layout.heading) if len(row.cells) >= layout.least]
        if rows := without_skipped(self._contract, rows):
            cells = trimmed(from_rows([(row.line, row.cells) for row in rows], layout.width))
            if lines := self._parser.try_rows(Block(cells)).records["_line"].to_list():
                message = (
                    f"a valid record stands where the title or header belongs ({listed(lines)}), and was not read. "
                    f"If the file has no header, set header_rows = 0; if that is no record, name it {self._skip_rows}"
                )
                yield Check("title_record", "hold", message, str(len(lines)), "0")

    def _unnamed_marks(self) -> Iterator[Check]:
        if self._beside and _are_marks(self._beside):
            message = (
                f"column {self._after + 1} has no name, and holds marks that may give the amount's sign. If so, add "
                f'sign = {{ header = {self._after + 1}, negative = ["CR"], positive = [""] }} with its marks; '
                f"if not, declare it as a column with header = {self._after + 1}"
            )
            yield Check("unnamed", "hold", message, f"column {self._after + 1}", "a name")

    def _looks_cut(self, block: Block) -> bool:
        """Whether the last row lacks fields, or its last cell is less complete than all the others in its column."""
        if any(fault.line == block.unended and fault.width == "short" for fault in block.faults):
            return True
        position = max(self._layout.least - 1, *(p for p in range(self._layout.width) if block.rows[-1, p]), 0)
        last = block.rows.tail(1)
        completeness = self._completeness(position, last[str(position)])
        if completeness is None or (own := last.select(completeness).item()) is None:
            return False

        def least(each: Block) -> int | None:
            left_out = [block.unended, *(fault.line for fault in each.faults)]
            return each.rows.filter(~pl.col("_line").is_in(left_out)).select(completeness.min()).item()  # type: ignore[no-any-return]

        # The block at hand nearly always clears the cell. Only if it does not is the whole file read again.
        if (nearby := least(block)) is not None and nearby <= own:
            return False
        return bool(min((each for each in map(least, self._again()) if each is not None), default=own) > own)

    def _completeness(self, position: int, last: pl.Series) -> pl.Expr | None:
        """A measure of a column's cells that falls when one is cut short, as `last` may be."""
        name = next((name for name in self._contract.columns if self._layout.positions.get(name) == position), None)
        kind, cell = self._contract.columns[name].type if name else None, pl.col(str(position))
        if last.has_nulls():
            is_typed = position in self._layout.positions.values() and kind != "text"
            return cell.is_not_null().cast(pl.Int64) if is_typed else None
        if kind in TEMPORAL:  # how many numbers it has, and then how long the last one is
            return cell.str.count_matches("[0-9]+") * 100 + cell.str.extract(r"([0-9]+)[^0-9]*\z").str.len_bytes()
        marks = (name and self._parser.readers[name].style) or "".join(numerals.MARKS)
        if kind in (None, "decimal", "float") and any(numerals.canonical(last, mark).count() for mark in marks):
            places = cell.str.extract(rf"[{marks}]([0-9]*)[^0-9.,]*\z").str.len_bytes().fill_null(0)
            return pl.when(cell.str.contains("[0-9]")).then(places)
        return None


def _amounts(chunk: Chunk, name: str) -> pl.DataFrame:
    """Of every row in file order, invalid ones too: the supplier's sums include them."""
    both = (chunk.records, chunk.invalid)
    valid, invalid = (pl.DataFrame([rows["_line"], rows[name].to_physical().alias("amount")]) for rows in both)
    return valid.merge_sorted(invalid, "_line") if invalid.height else valid


def _are_marks(cells: set[str]) -> bool:
    """Whether a column has only short words such as CR, or two words such as Debit and Credit, and no currency."""
    marks = pl.Series(list(cells))
    pattern = r"\A(?:\p{L}+\.?|[^\w\s])\z" if len(marks) <= 2 else r"\A(?:\p{L}{1,3}\.?|[^\w\s])\z"
    return marks.str.contains(pattern).all() and not numerals.currencies(marks).count()
