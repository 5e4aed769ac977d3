"""One contract for some files, which is tried on them before it is shown."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace as changed
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from lab.errors import LabError
from lab.feeds.contract import Contract, check_encoding
from lab.feeds.draft import odd_rows, text
from lab.feeds.draft import vocabulary as says
from lab.feeds.draft.columns import Guess, as_text, guess_column, sized, under
from lab.feeds.draft.header import FileShape, guess_shape
from lab.feeds.draft.money import Amount, Money
from lab.feeds.draft.samples import Sample, fields_of, gathered, identifier, probe, take_sample
from lab.feeds.draft.trial import DraftResult
from lab.feeds.formats.blocks import listed
from lab.feeds.formats.layout import UnreadableFile
from lab.feeds.formats.opening import sheets_of
from lab.feeds.formats.quoting import split_row
from lab.feeds.terms import EXACT, NUMERIC, TEMPORAL, Column, File, Trailer, fold
from lab.feeds.values import numerals
from lab.feeds.words import SAYS_TOTAL

_TRIALS = 4
Lines = set[tuple[int, int]]  # the number of a sample, and a line in it


def draft(*paths: str | Path, encoding: str = "utf-8", sheet: str | None = None) -> str:
    """TOML text of a contract that reads all these files. It ends with what it makes of each."""
    check_encoding(encoding, "--encoding")
    if not paths:
        raise LabError("a draft needs at least one file")
    file = File(encoding=encoding, sheet=sheet)
    shapes = {}
    for path in map(Path, paths):
        with _reading(path):
            shapes[path] = guess_shape(path, file)
    names = next((shape.header for shape in shapes.values() if shape.header_rows), [])
    if headless := next((shape for shape in shapes.values() if not shape.header_rows), None):
        # One contract must do for all, so the others' headers become rows to skip.
        shapes = {path: changed(headless, sheet=shape.sheet) for path, shape in shapes.items()}
    misfits: Lines = set()
    for _ in range(_TRIALS):  # Rows beyond a sample that the draft does not fit are taken into the next.
        samples = _samples(shapes, file, misfits)
        drafted = Draft(samples, names).text()
        trials = [DraftResult(sample, Contract.parse(drafted)) for sample in samples]
        partial = [(number, trial) for number, trial in enumerate(trials) if not trial.sample.whole]
        found = {(number, line) for number, trial in partial for line in trial.problems["line"]}
        if found <= misfits:
            break
        misfits |= found
    obstacles = (f"CHECK: {obstacle}" for trial in trials for obstacle in trial.obstacles())
    summary = text.comments([*(line for trial in trials for line in trial.summary()), *obstacles])
    return "\n".join([drafted, *summary, ""])


def _samples(shapes: dict[Path, FileShape], file: File, also: Lines) -> list[Sample]:
    """One for each batch that the files will make."""
    samples: list[Sample] = []
    for path, shape in shapes.items():
        with _reading(path):
            for sheet in sheets_of(path, probe(shape, replace(file, sheet=shape.sheet))):
                lines = [line for number, line in also if number == len(samples)]
                samples.append(take_sample(path, replace(file, sheet=sheet), shape, lines))
    return samples


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableFile as error:
        message = str(error)
        if error.check.rule == "encoding":
            message = f"{message.partition(';')[0]}; name its encoding, as --encoding cp1252 or --encoding utf-16 does"
        raise LabError(f"cannot draft a contract for {path.name}: {message}") from None


class Draft:
    """`names` are for columns that have no header."""

    def __init__(self, samples: list[Sample], names: list[str]) -> None:
        self.samples = samples
        self.fields = {field.name: field for field in fields_of(samples, names)}
        self.words = {
            name: says.words(*field.places) or says.words(name).removeprefix("column")
            for name, field in self.fields.items()
        }
        self.words = {name: "" if words.strip().isdigit() else words for name, words in self.words.items()}
        self.every_row = gathered(samples, list(self.fields.values()))
        self.file_lines: list[str] = []
        self.left_out: dict[str, str] = {}
        self.by: list[str] = []

        self.rows = self.every_row
        self.guesses = self._guessed(short_too=False)
        odd = odd_rows.OddRows(self.rows, self.guesses, self._dates(), self._money_columns())
        self.labelled_ends = self.rows.filter(odd.labelled_ends & ~odd.doubtful)["_line"].to_list()
        self.pending = self.rows.filter(odd.in_pending_section())["_line"].to_list()
        is_odd = odd.skipped | odd.doubtful
        self.odd = self.rows.clear() if is_odd.all() else self.rows.filter(odd.skipped)
        self.rows = self.rows if is_odd.all() else self.rows.filter(~is_odd)
        self._allow_short_rows()
        if self.rows.height < self.every_row.height or self.rows["_misshapen"].count():
            self.guesses = self._guessed(short_too=True)
        self._settle("decimal", "1.234")
        self._settle("date_order", "01/02/2026")
        self._finish_columns()
        self._leave_out_counters()
        self._mark_statuses()
        self.amount, self.doubt = self._find_amount()

    def _guessed(self, *, short_too: bool) -> dict[str, Guess]:
        """Misshapen rows have no say, unless they are short ones that are most of the file."""
        shape = pl.col("_misshapen")
        has_say = shape.is_null() | ((shape == "short") & (short_too | (shape.is_null().mean() < 0.5)))
        rows = self.rows.with_columns(pl.when(has_say).then(pl.col(list(self.fields))))
        return {name: guess_column(name, self.words[name], rows[name]) for name in self.fields}

    def _of(self, *types: str) -> list[str]:
        return [
            name for name, guess in self.guesses.items() if guess.column.type in types and name not in self.left_out
        ]

    def _dates(self) -> list[str]:
        """The fullest first."""
        return sorted(self._of(*TEMPORAL), key=lambda name: self.guesses[name].values.null_count())

    def _money_columns(self) -> list[str]:
        for names in (self._of("decimal", "float"), self._of("integer")):
            if own := [name for name in names if not says.BALANCE.search(self.words[name])]:
                return own
        return []

    def _allow_short_rows(self) -> None:
        """Some programs leave off a row's empty last cells. One short row is more likely damage."""
        short = self.rows.filter(_misshapen="short")
        if short.height >= 2 and (short.height >= 5 or 5 * short.height >= self.rows.height):
            faults = ((self.samples[number], line) for number, line in short.select("_sample", "_line").iter_rows())
            fewest = min(_fields_in(sample.faults[line].value, sample.separator or ",") for sample, line in faults)
            self.file_lines.append(
                text.setting("min_fields", fewest, f"{short.height:,} rows end before the header does")
            )
            self.rows = self.rows.filter(pl.col("_misshapen").ne_missing("long"))
        else:
            self.rows = self.rows.filter(pl.col("_misshapen").is_null())

    def _settle(self, setting: str, example: str) -> None:
        """Declares the reading that the columns call for. With none, those that need one stay text."""
        guesses = {name: guess for name, guess in self.guesses.items() if guess.setting == setting}
        called = Counter(next(iter(guess.readings)) for guess in guesses.values() if len(guess.readings) == 1)
        open_ = [name for name, guess in guesses.items() if guess.is_ambiguous]
        reading = called.most_common(1)[0][0] if called else self._customary(setting, open_) if open_ else None
        if reading:
            in_format = all(guess.column.format for guess in guesses.values())
            if not in_format and not (reading == "." and self._is_comma_separated() and called):
                self.file_lines.append(text.setting(setting, reading, *([] if called else ["no value settles this"])))
        elif open_:
            first, second = guesses[open_[0]].readings
            doubt = f'or "{second}"; values such as {example} can be read in two ways'
            self.file_lines.append(text.setting(setting, first, doubt, active=False))
        for name, guess in guesses.items():
            if reading in guess.readings:
                guess.readings = {reading: guess.readings[reading]}
            elif reading or name in open_:
                kind = f'type = "{guess.column.type}"' + ", scale = 2" * (guess.column.type == "decimal")
                guess.doubts = [f"is not written under this {setting}" if reading else f"set {setting}, then {kind}"]
                guess.column = as_text(guess.column)

    def _is_comma_separated(self) -> bool:
        return all(sample.separator == "," for sample in self.samples)

    def _customary(self, setting: str, names: list[str]) -> str | None:
        """What the rest of a file shows, where no value of these columns does."""
        cells = pl.concat(self.rows[name].drop_nulls() for name in names)
        if setting == "decimal":
            return "." if self._is_comma_separated() and not cells.str.contains(".", literal=True).any() else None
        others = [cell for sample in self.samples for row in sample.shape.title for cell in row.cells]
        others += [cell for row in self.odd.head(50).select(list(self.fields)).iter_rows() for cell in row if cell]
        pairs = re.findall(r"\b(\d\d?)[-/.](\d\d?)[-/.](?:19|20)\d\d\b", " ".join(others))
        shown = {
            "dmy" if int(first) > 12 else "mdy" for first, second in pairs if (int(first) > 12) != (int(second) > 12)
        }
        if len(shown) == 1:
            return shown.pop()
        # Where dates have points, or numbers have decimal commas, the day comes first.
        has_commas = any(list(guess.readings) == [","] for guess in self.guesses.values())
        return "dmy" if has_commas or cells.str.contains(r"\A[0-9]+\. ?[0-9]+\.").all() else None

    def _finish_columns(self) -> None:
        for name, guess in self.guesses.items():
            if guess.column.type == "text":
                continue
            cells, reading = self.rows[name], next(iter(guess.readings))
            misfits = self.rows.filter(guess.values.is_null() & cells.is_not_null() & ~cells.is_in(guess.column.null))
            is_few = misfits.height <= max(2, cells.count() // 20)
            is_telling = says.AMOUNT.search(self.words[name]) or says.DATE.search(self.words[name])
            if misfits.height and (guess.column.type == "integer" or not (is_few or is_telling)):
                guess.doubts = [f"would be a {guess.column.type} but for {misfits.height:,} of its values"]
                guess.column = as_text(guess.column)
            elif guess.column.type in NUMERIC:
                guess.column = sized(guess, cells, reading)
            else:
                guess.column = under(guess.column, reading)

    def _leave_out_counters(self) -> None:
        """A number that starts afresh in each file makes equal records of two files differ."""
        for name in self._of("integer", "text"):
            words, numbers = self.words[name], self.rows[name].cast(pl.Int64, strict=False)
            if numbers.has_nulls() or self.rows.height < 2 or (words and not says.COUNTER.search(words)):
                continue
            each = (
                self.rows.with_columns(numbers)
                .group_by("_sample")
                .agg(
                    steps=(pl.col(name).diff().abs() == 1).mean().fill_null(1) > 0.7,
                    distinct=pl.col(name).is_unique().all(),
                    start=pl.col(name).min() <= 2,
                )
            )
            if all(each.drop("_sample").select(pl.all().all()).row(0)):
                self.left_out[name] = "it counts the rows of each file"

    def _mark_statuses(self) -> None:
        for name in self._of("text"):
            values = self.rows[name].drop_nulls().unique()
            pending, booked, void = (
                values.filter(values.str.contains(p)) for p in (says.PENDING, says.BOOKED, says.VOID)
            )
            if len(values) > 8 or 2 * (len(pending) + len(booked) + len(void)) < max(len(values), 1):
                continue
            advice = (
                f"to count only booked rows, add {'|'.join(sorted([*pending, *void])) or 'the others'} to skip_rows"
            )
            if len(void):
                self.guesses[name].doubts.append(f"a status, under which some rows moved no money; {advice}")
                self.by.append(name)
            else:
                self.left_out[name] = f"it is a status, and a pending row comes again once booked; {advice}"

    def _find_amount(self) -> tuple[Amount | None, str]:
        money = Money(
            {name: self.guesses[name].values for name in self._of(*EXACT)},
            {name: self.rows[name] for name in self._of("text")},
            self.words,
        )
        amount = money.amount()
        for name in money.balances(amount):
            self.left_out[name] = "it is a running balance"
        if amount is None:
            return None, money.doubt
        for fee in (self.guesses[name] for name in money.fees(amount)):
            if not fee.values.abs().sum():
                fee.column = replace(fee.column, min=0, max=0)
                fee.doubts.append("the amount may not include a fee, so draft again from the first file that has one")
        name, guess = amount.name, self.guesses[amount.name]
        if amount.other:
            guess.column = self._completed(amount, amount.other)
            guess.doubts = [
                f"negative where {self.fields[amount.other].header} says so"
                if amount.sign
                else "money in, less money out"
            ]
            self.guesses.pop(amount.other)
        elif guess.column.type == "integer":
            guess.column = replace(guess.column, type="decimal", scale=2)
        names = list(self.guesses)
        currencies = [
            each
            for each in self._of("text")
            if self.rows[each].is_in(numerals.currency_codes()).fill_null(False).all()
            and (self.rows[each].str.len_chars() == 3).all()
        ]
        own = [each for each in currencies if not says.OTHER_NUMBER.search(self.words[each])]
        self.by += sorted(own, key=lambda each: abs(names.index(each) - names.index(name) - 0.4))[:1]
        if self.pending:
            return None, f"a section of pending rows, which come again once booked, begins on line {self.pending[0]}"
        return amount, money.doubt

    def _completed(self, amount: Amount, other: str) -> Column:
        own, theirs, header = self.guesses[amount.name].column, self.guesses[other].column, self.fields[other].header
        if amount.sign:
            return replace(own, sign=replace(amount.sign, header=header))
        sides = (self.guesses[name] for name in (amount.name, other))
        filled = pl.any_horizontal(pl.lit(side.values).is_not_null() for side in sides if side.column.type != "text")
        return Column(
            "decimal",
            scale=max(own.scale or 2, theirs.scale or 2),
            required=pl.select(filled.all()).item(),
            null=sorted({*own.null, *theirs.null, *self._markers(amount.name), *self._markers(other)}),
            **{str(amount.how): header},  # type: ignore[arg-type]
        )

    def _markers(self, name: str) -> list[str]:
        return self.rows[name].drop_nulls().unique().to_list() if self.guesses[name].column.type == "text" else []

    def text(self) -> str:
        """The rows that the reader passes over by itself need no pattern, so it is asked first."""
        trailer = self._trailer()
        lines = [
            *self.file_lines,
            *([text.setting("trailer", trailer, "the last row adds up the others")] if trailer else []),
        ]
        drafted = self._rendered(lines)
        skipped: dict[str, str] = {}
        for (number,), odd in self.odd.group_by("_sample", maintain_order=True):
            sample = self.samples[number]
            left = set(odd["_line"]) - DraftResult(sample, Contract.parse(drafted)).reader.passed_over
            dates = [
                self.fields[name].positions[number] for name in self._dates() if number in self.fields[name].positions
            ]
            records = set(sample.rows["_line"]) - set(odd["_line"])
            for pattern, named in odd_rows.patterns(sample, left, records, dates).items():
                where = listed(named[:5]) + (" and others" if len(named) > 5 else "")
                skipped.setdefault(pattern, where + (f" of {sample.name}" if len(self.samples) > 1 else ""))
        if skipped:
            lines.append("skip_rows = [  # CHECK: these rows do not look like records")
            lines += [
                *(f"    {text.toml(pattern)},  # {text.printable(where)}" for pattern, where in skipped.items()),
                "]",
            ]
        return self._rendered(lines)

    def _trailer(self) -> Trailer | None:
        """A last row that states the sum of the amount, in one file at least."""
        names = [self.amount.name] if self.amount else self._of(*EXACT)
        required = [name for name in self._of("text", *TEMPORAL) if self.guesses[name].column.required]
        found = []
        for number, sample in enumerate(self.samples):
            records = self.rows["_sample"] == number
            after = self.odd.filter(pl.col("_line") > (self.rows.filter(records)["_line"].max() or 0), _sample=number)
            after = after.filter(pl.any_horizontal(False, *(pl.col(name).is_not_null() for name in names)))
            if after.height != 1 or (self.amount and self.amount.other):
                continue
            row = after.row(0, named=True)
            for name in names:
                guess = self.guesses[name]
                stated = numerals.canonical(after[name], next(iter(guess.readings))).cast(pl.Float64, strict=False)[0]
                agrees = stated is not None and (
                    abs(stated - guess.values.filter(records).sum()) < 1e-3 or not sample.whole
                )
                counts = [
                    each
                    for each in self._of("text", *EXACT, *TEMPORAL)
                    if each != name and row[each] == str(records.sum())
                ]
                empty = [
                    each
                    for each in required
                    if not row[each] or (each in self._dates() and re.search(SAYS_TOTAL, row[each]))
                ]
                if agrees and empty:
                    found.append(Trailer(name, next(iter(counts), None)))
                    break
        if not found:
            return None
        counts_all = all(each.count == found[0].count for each in found)
        return Trailer(found[0].total, found[0].count if counts_all else None, required=len(found) == len(self.samples))

    def _rendered(self, file_lines: list[str]) -> str:
        first = self.samples[0]
        feed = identifier(re.sub(r"[-_ ]*[0-9][-_ 0-9]*$", "", first.path.name.partition(".")[0]))[:100] or "feed"
        lines = [text.setting("name", feed)]
        lines.append(
            text.setting("mode", "replace", "if each file is the whole collection, not new events", active=False)
        )
        lines.append(self._key_line())
        if any("timezone" in doubt for guess in self.guesses.values() for doubt in guess.doubts):
            lines.append(text.setting("timezone", "UTC", "where these times were taken"))
        file_lines = [*_shape_lines(first.shape, first.file), *file_lines]
        if len(self.guesses) > 8 and len(self._of(*NUMERIC)) >= len(self.guesses) - 2:
            unpivot = {"names": "name", "values": "value"}
            file_lines.append(text.setting("unpivot", unpivot, "if the headers are data themselves", active=False))
        lines += ["", "[file]", *file_lines] if file_lines else []
        return "\n".join(
            [*lines, "", "[columns]", *self._column_lines(), *self._totals_lines(), *self._policy_lines(), ""]
        )

    def _key_line(self) -> str:
        keys = [
            name
            for name in self._of("text", "integer")
            if self.rows[name].count() == self.rows[name].n_unique() == self.rows.height > 1
        ]
        named = [name for name in keys if says.IDENTIFIER.search(name)]
        if not named:
            return text.setting("key", [], "the columns that identify a record, if any do", active=False)
        key = next((name for name in named if re.search(r"(^|_)(id|uuid|key)$", name)), named[0])
        return text.setting("key", [key], "unique here; is it so across all deliveries?", active=False)

    def _name(self, name: str) -> str:
        """An amount that is made of two columns is neither of them."""
        is_net = self.amount and self.amount.how and name == self.amount.name
        return (
            next(each for each in ("amount", "net_amount", name) if each not in self.guesses or each == name)
            if is_net
            else name
        )

    def _column_lines(self) -> Iterator[str]:
        for name, guess in self.guesses.items():
            field, doubts = self.fields[name], list(guess.doubts)
            if isinstance(field.header, int) and not self.rows[name].count() and self._name(name) == name:
                continue
            column = replace(guess.column, header=None if fold(str(field.header)) == self._name(name) else field.header)
            if len(field.places) > 1:
                doubts.append("these headers were taken for one column")
            if self.amount and name == self.amount.name and (blanks := self._without_amount()):
                doubts.append(f"{blanks:,} record(s) have none, and add nothing; if they are notes, use skip_rows")
            if len(field.positions) < len(self.samples):
                column = replace(column, required=False)
            if name in self.left_out:
                doubts = [f"left out, so that overlapping files are still recognised: {self.left_out[name]}"]
            yield text.setting(self._name(name), column, *doubts, active=name not in self.left_out)

    def _without_amount(self) -> int:
        assert self.amount
        sides = [self.amount.name, *([self.amount.other] if self.amount.other and self.amount.how else [])]
        return self.rows.filter(~pl.any_horizontal(pl.col(sides).str.contains("[0-9]").fill_null(False))).height

    def _totals_lines(self) -> Iterator[str]:
        amounts = sorted(self._of(*EXACT), key=lambda name: not says.AMOUNT.search(self.words[name]))
        if not amounts and not self.amount:
            return
        active = self.amount is not None
        yield ""
        yield (
            "[totals]"
            if active
            else text.checked(
                "# [totals]", [f"{self.doubt or 'no one amount is evident'}; to total one, uncomment these lines"]
            )
        )
        summed = self._name(self.amount.name) if self.amount else amounts[0]
        doubts = [self.doubt] if self.doubt else []
        if self.labelled_ends:
            doubts.append(f"this counts {listed(self.labelled_ends)}, in spite of a word for a total or balance")
        yield text.setting("sum", summed, *(doubts if active else []), active=active)
        if by := [name for name in self.by if name not in ("period", "total", "records")]:
            yield text.setting("by", by, active=active)
        for name in self._dates()[:1]:
            yield text.setting("period", {"column": name, "every": "month"}, active=active)

    def _policy_lines(self) -> Iterator[str]:
        declared = [self.fields[name] for name in self.guesses if name not in self.left_out]
        named = [field for field in declared if not isinstance(field.header, int)]
        if gone := [field.name for field in named if len(field.positions) < len(self.samples) - min(field.positions)]:
            yield from ("", "[policy]", text.setting("may_lack", list(map(self._name, gone)), "these come and go"))


def _shape_lines(shape: FileShape, file: File) -> Iterator[str]:
    if file.encoding != "utf-8":
        yield text.setting("encoding", file.encoding)
    if shape.sheet:
        yield text.setting("sheet", shape.sheet, "the workbook has several sheets; each that is read is one batch")
    if shape.other_sheets:
        yield f"# CHECK: {shape.other_sheets} other sheet(s) have other columns, and are not read; see --sheet"
    if shape.header_rows != 1:
        why = (
            "the header takes several rows" if shape.header_rows else "no row looks like a header, so name the columns"
        )
        yield text.setting("header_rows", shape.header_rows, why)


def _fields_in(row: str, separator: str) -> int:
    return len(split_row(row + '"' * (row.count('"') % 2), iter(()), separator)[0])
