"""Signs that valid records would still give a wrong total. Each holds the batch, and names a setting."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

import polars as pl

from lab.feeds.formats.blocks import Block, from_rows, listed, trimmed
from lab.feeds.formats.layout import Layout, skipped_lines
from lab.feeds.parsing import Chunk, Parser
from lab.feeds.terms import EXACT, TEMPORAL, Terms
from lab.feeds.values import numerals
from lab.feeds.words import BEGINS_AS_BALANCE, MARKS, SAYS_TOTAL
from lab.store.findings import Check, verdict

END_ROWS = 1000
_LABELLED = pl.any_horizontal(pl.exclude("_line").str.contains(SAYS_TOTAL).fill_null(False))


class TotalRows:
    """Watches one column for rows that add up others.

    Labels are dear to search for. They are sought in the first and last `END_ROWS` records, and in any record that
    equals the sum of all before it, as the first subtotal of a file does. Sums are kept in units of the last place.
    """

    def __init__(self, name: str, *, unlabelled: bool, expected: bool) -> None:
        self._name, self._unlabelled, self._expected = name, unlabelled, expected
        self._count = self._nonzero = self._net = self._inflow = 0
        self._first: list[tuple[int, int, bool]] = []  # line, amount, whether it is labelled
        self._last: list[tuple[int, int, bool]] = []
        self._invalid: list[tuple[int, int, bool]] = []
        self._lines: set[int] = set()

    def see(self, block: Block, chunk: Chunk) -> None:
        amount = pl.col(self._name).to_physical().alias("amount")
        valid = chunk.records.select("_line", amount).drop_nulls()
        amounts = valid["amount"]
        largest = max(abs(each or 0) for each in valid.select(low=pl.min("amount"), high=pl.max("amount")).row(0))
        amounts = amounts.cast(pl.Int64 if largest * len(amounts) + abs(self._net) < 2**63 else pl.Int128)
        before = amounts.cum_sum() - amounts + pl.Series([self._net], dtype=amounts.dtype)
        equal = [at for at in (amounts == before).arg_true().head(END_ROWS) if self._count + at > 1 and amounts[at]]
        self._lines.update(line for line, found, labelled in _labelled(valid[equal], block) if labelled)
        self._count += len(amounts)
        self._nonzero += int((amounts != 0).sum()) if self._nonzero < 3 else 0
        self._net += int(amounts.sum())
        self._inflow += int(amounts.clip(lower_bound=0).sum())
        self._first += _labelled(valid.head(END_ROWS - len(self._first)), block)
        self._last = (self._last + _labelled(valid.tail(END_ROWS), block))[-END_ROWS:]
        # A closing row often leaves a required cell empty. It is invalid then, and this check says what to do.
        last = _labelled(chunk.invalid.tail(1).select("_line", amount).drop_nulls(), block)
        self._invalid = last if last and last[0][0] == block.rows["_line"][-1] else []

    def lines(self) -> set[int]:
        found = self._lines | set().union(
            *(_subtotals(rows, expected=self._expected) for rows in (self._first, self._last))
        )
        labelled = {(line, amount) for line, amount, labelled in self._first + self._last if labelled}
        for line, amount in labelled if self._count > 1 else ():
            # The rest is all other records, or those that have no label.
            for left_out in ([amount], [each for _, each in labelled]):
                net, inflow = self._net - sum(left_out), self._inflow - sum(each for each in left_out if each > 0)
                sums = (net, inflow, net - inflow) if self._count - len(left_out) > 1 else (net,)
                if amount and abs(amount) in map(abs, sums):
                    found.add(line)
        last_line, last_amount, _ = self._last[-1] if self._last else (0, 0, False)
        last_equals_the_rest = last_amount != 0 and last_amount == self._net - last_amount
        has_several_parts = self._count > 3 and self._nonzero > 2
        if self._unlabelled and last_equals_the_rest and has_several_parts:
            found.add(last_line)
        return found | {line for line, amount, labelled in self._invalid if labelled and amount == self._net != 0}


def _labelled(amounts: pl.DataFrame, block: Block) -> list[tuple[int, int, bool]]:
    if amounts.is_empty():
        return []
    rows = block.rows[block.rows["_line"].search_sorted(amounts["_line"])]
    return amounts.hstack(rows.select(_LABELLED.alias("labelled"))).rows()


def _subtotals(rows: list[tuple[int, int, bool]], *, expected: bool) -> set[int]:
    """The labelled rows that equal unlabelled ones directly above them.

    One that repeats a single row may be chance, unless there are others or subtotals are `expected`.
    """
    lengths, run = {}, []
    for line, amount, labelled in rows:
        if not labelled:
            run.append(amount)
            continue
        if amount and amount in (sums := list(accumulate(reversed(run)))):
            lengths[line] = len(sums) - sums[::-1].index(amount)
        run = []
    return set(lengths) if expected or sum(lengths.values()) > 1 else set()


class PlausibilityChecks:
    """Is shown each block with its records. `again` gives the file's blocks anew."""

    def __init__(self, contract: Terms, layout: Layout, parser: Parser, again: Callable[[], Iterable[Block]]) -> None:
        self._contract, self._layout, self._parser, self._again = contract, layout, parser, again
        columns, trailer = contract.columns, contract.file.trailer
        summed = [name for name in (contract.summed(), trailer and trailer.total) if name]
        exact = [name for name, column in columns.items() if column.type in EXACT and name not in contract.key]
        self._totals = {
            name: TotalRows(
                name,
                unlabelled=bool(summed or columns[name].type == "decimal"),
                expected=bool(contract.file.skip_rows),
            )
            for name in summed or exact
        }
        self._swallowing: list[int] = []
        self._unnamed = {position: set[str]() for position in layout.undeclared if not layout.header[position]}
        self._divided: list[int] = []
        self._ends: list[pl.DataFrame] = []  # the first row and the last
        self._last: Block | None = None

    def see(self, block: Block, chunk: Chunk) -> None:
        for totals in self._totals.values():
            totals.see(block, chunk)
        if block.swallowed is not None and block.swallowed.height:
            self._swallowing += self._parser.try_rows(Block(block.swallowed)).records["_line"].to_list()
        for position, seen in self._unnamed.items():
            if len(seen) < len(MARKS):
                seen.update(block.rows[str(position)].drop_nulls().unique().head(len(MARKS)))
        if block.rows.height:
            self._ends = [*(self._ends[:1] or [block.rows.head(1)]), block.rows.tail(1)]
        self._divided += self._divided_amounts(block)
        self._last = block if block.rows.height and block.unended == block.rows["_line"][-1] else None

    def checks(self) -> Iterator[Check]:
        yield self._quoted_records()
        yield self._total_rows()
        yield from self._records_above()
        yield from self._unnamed_columns()
        yield from self._balance_rows()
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

    def _divided_amounts(self, block: Block) -> list[int]:
        """The lines on which the next cell has the rest of the amount, in a column that otherwise has no decimals."""
        at = self._layout.positions.get(self._contract.summed() or "", self._layout.width)
        if self._layout.separator != "," or at + 1 >= self._layout.width:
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

    def _total_rows(self) -> Check:
        found = ((name, totals.lines()) for name, totals in self._totals.items())
        name, lines = next(((name, lines) for name, lines in found if lines), ("", set()))
        message = (
            f"the {name} on {listed(lines)} is a total of other rows, and would count them twice. Under [file], "
            f'declare a last row as trailer = {{ total = "{name}" }}, and name any other in skip_rows'
        )
        return verdict("total_row", not lines, message, listed(lines) if lines else "none", "none")

    def _balance_rows(self) -> Iterator[Check]:
        if not (self._ends and (summed := self._contract.summed())):
            return
        rows = pl.concat(self._ends).filter(pl.any_horizontal(pl.exclude("_line").str.contains(BEGINS_AS_BALANCE)))
        if (
            rows.height
            and (lines := self._parser.try_rows(Block(rows)).records.filter(pl.col(summed) != 0)["_line"]).len()
        ):
            message = f"the {summed} on {listed(lines)} is called a balance; if it is no payment, name it in skip_rows"
            yield Check("balance_row", "hold", message, listed(lines), "none")

    def _records_above(self) -> Iterator[Check]:
        """A file that lacks its header, or was joined to one that does, has records where a title or header belongs."""
        layout, columns = self._layout, self._contract.columns
        if not any(column.required and column.type != "text" for column in columns.values()):
            return  # Any row of text would pass for a record.
        by_name = any(source.names for source in self._contract.sources().values())
        rows = [row for row in layout.title + ([] if by_name else layout.heading) if len(row.cells) >= layout.least]
        rows = [row for row in rows if row.line not in skipped_lines(self._contract, [row])]
        if rows:
            cells = trimmed(from_rows([row.cells for row in rows], [row.line for row in rows], layout.width))
            if lines := self._parser.try_rows(Block(cells)).records["_line"].to_list():
                message = (
                    f"a valid record stands where the title or header belongs ({listed(lines)}), and was not read. "
                    "If the file has no header, set header_rows = 0; if that is no record, name it in skip_rows"
                )
                yield Check("title_record", "hold", message, str(len(lines)), "0")

    def _unnamed_columns(self) -> Iterator[Check]:
        filled = [position for position, seen in self._unnamed.items() if seen]
        summed = self._contract.summed() or ""
        after = self._layout.positions.get(summed, -2) + 1
        if after in filled and all(map(_is_mark, self._unnamed[after])):
            filled.remove(after)
            message = (
                f"column {after + 1} has no name, and holds marks that may give the sign of {summed}. If they do, add "
                f'sign = {{ header = {after + 1}, negative = ["CR"], positive = [""] }} with its marks; '
                f"if not, declare it as a column with header = {after + 1}"
            )
            yield Check("unnamed", "hold", message, f"column {after + 1}", "a name")
        if filled and not self._contract.file.unpivot:
            columns = listed((position + 1 for position in filled), "column")
            message = f"content with no header is left in the artifact: {columns}"
            yield Check("unnamed_content", "note", message, str(len(filled)))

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


def _is_mark(cell: str) -> bool:
    is_short = re.fullmatch(r"[^\W\d_]{1,3}\.?|[^\w\s]", cell) and not numerals.currencies(pl.Series([cell]))[0]
    return bool(is_short) or cell.casefold() in MARKS
