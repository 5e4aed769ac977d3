"""One contract for some files, which is tried on them before it is shown.

A draft reads form: layout, types, and rows that are no records. It totals only what the user names or a file proves.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from lab.errors import LabError
from lab.feeds.contract import Contract, check_encoding
from lab.feeds.draft.balances import Amount, followed
from lab.feeds.draft.columns import finish, guess_column
from lab.feeds.draft.header import FileShape, guess_shape
from lab.feeds.draft.odd_rows import OddRows, patterns
from lab.feeds.draft.samples import Sample, fields_of, gathered, identifier, probe, take_sample
from lab.feeds.draft.text import DraftResult, printable, setting, toml
from lab.feeds.formats.blocks import listed
from lab.feeds.formats.layout import UnreadableFile
from lab.feeds.formats.opening import sheets_of
from lab.feeds.plausibility import says
from lab.feeds.terms import EXACT, NUMERIC, TEMPORAL, Balance, Column, File, Sign, Trailer, fold
from lab.feeds.values.numerals import currencies
from lab.feeds.words import SAYS_TOTAL
from lab.wording import counted

_TRIALS = 4
_DOUBTED = {"balance_row", "opening_row", "total_row"}  # checks that find a counted row which may be no payment
_ROW_NUMBER = re.compile(r"no|nr|n|row|line|index|seq|(?:sl|sr|s)_?no|lp|pos|column_[0-9]+|unnamed_0")
Lines = set[tuple[int, int]]  # the number of a sample, and a line in it


def draft(
    *paths: str | Path,
    encoding: str = "utf-8",
    sheet: str | None = None,
    sum: str | None = None,
    minus: str | None = None,
    by: Sequence[str] = (),
) -> str:
    """TOML text of a contract that reads all these files. It ends with what it makes of each."""
    check_encoding(encoding, "--encoding")
    if not paths:
        raise LabError("a draft needs at least one file")
    if minus and not sum:
        raise LabError("--minus needs --sum, the column to take it from")
    file, shapes = File(encoding=encoding, sheet=sheet), {}
    for path in map(Path, paths):
        with _refusing(path):
            shapes[path] = guess_shape(path, file)
    if headless := next((shape for shape in shapes.values() if not shape.header_rows), None):
        # One contract must do for all, so the others' headers become rows to skip.
        shapes = {path: changed(headless, sheet=shape.sheet) for path, shape in shapes.items()}
    misfits: Lines = set()
    failed: set[str] = set()
    for _ in range(_TRIALS):  # The next draft sees the rows beyond a sample that did not fit, and what did not hold.
        samples = _samples(shapes, file, misfits)
        drafted = Draft(samples, [*filter(None, (sum, minus))], by, failed).text()
        trials = [DraftResult(sample, Contract.parse(drafted)) for sample in samples]
        partial = [(number, trial) for number, trial in enumerate(trials) if not trial.sample.whole]
        found = {(number, line) for number, trial in partial for line in trial.problems["line"]}
        held = {check.rule for trial in trials for check in trial.reader.checks if check.action == "hold"}
        if len({trial.reader.measurements.opening for trial in trials} - {None}) > 1:
            held.add("opening_row")  # An account has only one first payment.
        if found <= misfits and held & {"balance", "trailer", *_DOUBTED} <= failed:
            break
        misfits, failed = misfits | found, failed | held
    closing = [line for trial in trials for line in trial.summary()]
    closing += [f"CHECK: {obstacle}" for trial in trials for obstacle in trial.obstacles()]
    return "\n".join([drafted, *(f"# {printable(line)}" for line in closing), ""])


def _samples(shapes: dict[Path, FileShape], file: File, also: Lines) -> list[Sample]:
    """One for each batch that the files will make."""
    samples: list[Sample] = []
    for path, shape in shapes.items():
        with _refusing(path):
            for sheet in sheets_of(path, probe(shape, replace(file, sheet=shape.sheet))):
                lines = [line for number, line in also if number == len(samples)]
                samples.append(take_sample(path, replace(file, sheet=sheet), shape, lines))
    return samples


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableFile as error:
        message = str(error)
        if error.check.rule == "encoding":
            message = f"{message.partition(';')[0]}; name its encoding, as --encoding cp1252 or --encoding utf-16 does"
        raise LabError(f"cannot draft a contract for {path.name}: {message}") from None


class Draft:
    """`failed` are the checks that an earlier draft's files failed."""

    def __init__(self, samples: list[Sample], summed: Sequence[str], by: Sequence[str], failed: set[str]) -> None:
        self.samples, self.failed = samples, failed
        self.fields = {field.name: field for field in fields_of(samples)}
        self.named, self.by = list(map(self._find, summed)), list(map(self._find, by))
        if len({*self.named, *self.by}) < len(self.named + self.by):
            raise LabError("--sum, --minus and --by must each name another column")
        self.file_lines = list(_shape_lines(samples[0].shape, samples[0].file))
        self.left_out: dict[str, str] = {}

        self.rows = every_row = gathered(samples, list(self.fields.values()))
        self._guess(short_too=False)
        odd = OddRows(self.rows, self.guesses)
        self.closed, self.proved, self.odd = odd.closed, odd.proved, self.rows.filter(odd.skipped)
        self.rows = self.rows.filter(~odd.skipped & ~odd.doubtful)
        self._allow_short_rows()
        if self.rows.height < every_row.height or self.rows["_misshapen"].count():
            self._guess(short_too=True)
        self._settle("decimal", NUMERIC, "1.234")
        self._settle("date_order", TEMPORAL, "01/02/2026")
        for name in self._of(*NUMERIC, *TEMPORAL, "boolean"):
            finish(self.guesses[name], self.rows[name], is_amount=name in self.named, is_totalled=bool(self.named))
        self._leave_out_what_is_the_files_own()
        self.amount = self._find_amount()

    def _find(self, header: str) -> str:
        for name, field in self.fields.items():
            if fold(header) in (name, *(fold(str(place)) for place in field.places)):
                return name
        headers = ", ".join(str(field.places[0]) for field in self.fields.values())
        raise LabError(f"no column has the header {header}; the files have {headers}")

    def _guess(self, *, short_too: bool) -> None:
        """Misshapen rows have no say, unless they are short ones that are most of the file."""
        shape = pl.col("_misshapen")
        has_say = shape.is_null() | ((shape == "short") & (short_too | (shape.is_null().mean() < 0.5)))
        rows = self.rows.with_columns(pl.when(has_say).then(pl.col(list(self.fields))))
        self.guesses = {name: guess_column(rows[name], is_amount=name in self.named) for name in self.fields}

    def _of(self, *types: str) -> list[str]:
        return [name for name, each in self.guesses.items() if each.column.type in types and name not in self.left_out]

    def _allow_short_rows(self) -> None:
        """Some programs leave off a row's empty last cells. One short row is more likely damage."""
        short, misshapen = self.rows.filter(_misshapen="short"), ["long", "short"]
        if short.height >= 2 and (short.height >= 5 or 5 * short.height >= self.rows.height):
            ends = (pl.when(pl.col(name).is_not_null()).then(n) for n, name in enumerate(self.fields, 1))
            fewest = short.select(pl.max_horizontal(ends).min()).item()
            why = f"{short.height:,} rows end before the header does"
            self.file_lines.append(setting("min_fields", fewest, why))
            misshapen = ["long"]
        self.rows = self.rows.filter(~pl.col("_misshapen").is_in(misshapen).fill_null(False))

    def _settle(self, key: str, types: tuple[str, ...], example: str) -> None:
        """Declares the decimal mark or date order that the columns call for. With none, unclear ones stay text."""
        guesses = {name: self.guesses[name] for name in self._of(*types)}
        called = Counter(next(iter(guess.styles)) for guess in guesses.values() if len(guess.styles) == 1)
        open_ = [name for name, guess in guesses.items() if guess.is_ambiguous]
        usual = "." if key == "decimal" and all(sample.separator == "," for sample in self.samples) else None
        # With no cell to go by: a comma-separated file groups with commas, and dates with points have the day first.
        has_points = any(self.rows[name].str.contains(r"\A[^:]*\.").any() for name in open_)
        customary = {"date_order": "dmy"}.get(key) if has_points else usual
        style = called.most_common(1)[0][0] if called else customary
        if style and style != usual:
            self.file_lines.append(setting(key, style, *([] if called else ["no value settles this"])))
        elif open_ and not style:
            first, second = guesses[open_[0]].styles
            self.file_lines.append(setting(key, first, f'or "{second}"; {example} may be either', active=False))
        for name, guess in guesses.items():
            if style in guess.styles:
                guess.styles = {style: guess.styles[style]}
            elif (style or name in open_) and name not in self.named:
                kind = f'type = "{guess.column.type}"' + ", scale = 3" * (guess.column.type == "decimal")
                guess.as_text(f"is not written under this {key}" if style else f"set {key}, then {kind}")

    def _leave_out_what_is_the_files_own(self) -> None:
        """A row number, or the time of the export, would make equal records of two files differ."""
        files = self.rows.partition_by("_sample")
        if not files or any(rows.height < 2 for rows in files):
            return
        for name in filter(_ROW_NUMBER.fullmatch, self._of("integer")):
            numbers = [rows[name].cast(pl.Int64, strict=False).fill_null(0) for rows in files]
            if all(
                each.is_unique().all() and (each <= 2).any() and each.diff().abs().median() == 1 for each in numbers
            ):
                self.left_out[name] = "it counts the rows of each file"
        for name in self._of(*TEMPORAL):
            if all(rows[name].n_unique() == 1 for rows in files) and self.rows[name].drop_nulls().n_unique() > 1:
                self.left_out[name] = "it is the same throughout each file, as the time of an export is"
        self.left_out = {name: why for name, why in self.left_out.items() if name not in self.named + self.by}

    def _find_amount(self) -> Amount | None:
        numbers = {name: self.guesses[name].values for name in self._of(*EXACT)}
        texts = {name: self.rows[name] for name in self._of("text") if name not in self.by}
        balances = {} if "balance" in self.failed else followed(self.rows["_sample"], numbers, texts)
        closed = [Amount(name) for name in self.proved if name in numbers]
        amount = next(iter(balances or (closed if len(closed) == 1 else [])), None)
        # A sum over several currencies only shows that the file is whole. Beside a balance, a column of them that
        # has gaps is of the payments made abroad.
        mixed = [cells for cells in texts.values() if _are_currencies(cells) and not (balances and cells.has_nulls())]
        if mixed or self.failed & _DOUBTED:
            amount = None
        if len(self.named) == 2:
            is_signed = self.guesses[self.named[1]].values.sum() < 0
            amount = Amount(self.named[0], self.named[1], "plus" if is_signed else "minus")
        elif self.named:
            amount = Amount(self.named[0])
        if amount:
            self._complete(amount, balances.get(amount))
        if amount and balances and amount not in balances:
            self.guesses[amount.name].doubts.append(
                "the file's running balance is of another amount; try without --sum"
            )
        return amount

    def _complete(self, amount: Amount, balance: str | None) -> None:
        """Makes one column of an amount's two, and a check of its running balance."""
        guess = self.guesses[amount.name]
        sides = [self.guesses[name] for name in (amount.name, amount.other, balance) if name in self._of(*EXACT)]
        if scale := max((side.column.scale or 0 for side in sides), default=0):
            guess.column = replace(guess.column, type="decimal", scale=scale)
        if amount.other:
            header, other = self.fields[amount.other].header, self.guesses.pop(amount.other)
            if isinstance(amount.how, tuple):
                guess.column = replace(guess.column, sign=Sign([amount.how[0]], [amount.how[1]], header))
            else:
                is_filled = (guess.values.is_not_null() | other.values.is_not_null()).all()
                markers = sorted({*guess.column.null, *other.column.null})
                guess.column = replace(guess.column, required=is_filled, null=markers, **{str(amount.how): header})
        if balance:
            self.file_lines.append(setting("balance", Balance(self.fields[balance].header, self._name(amount))))
            del self.guesses[balance]

    def _name(self, amount: Amount) -> str:
        """An amount that is made of two numbers is neither of them."""
        free = (name for name in ("amount", "net_amount") if name not in self.fields or name == amount.name)
        return next(free, amount.name) if isinstance(amount.how, str) else amount.name

    def text(self) -> str:
        """The rows that the reader passes over by itself need no pattern, so it is asked first."""
        names = [name for name in self._of(*EXACT) if name in self.closed and "trailer" not in self.failed]
        names = [name for name in names if not self.amount or self.amount == Amount(name)]
        if names and any(guess.column.required for name, guess in self.guesses.items() if name != names[0]):
            trailer = Trailer(names[0], required=len(self.closed[names[0]]) == len(self.samples))
            self.file_lines.append(setting("trailer", trailer, "the last row adds up the others"))
        contract, skipped = Contract.parse(self._rendered()), dict[str, str]()
        for (number,), odd in self.odd.group_by("_sample", maintain_order=True):
            sample, lines = self.samples[number], set(odd["_line"])
            left = lines - DraftResult(sample, contract).reader.passed_over
            for pattern, named in patterns(sample, left, set(sample.rows["_line"]) - lines).items():
                where = listed(named[:5]) + (" and others" if len(named) > 5 else "")
                skipped.setdefault(pattern, where + (f" of {sample.name}" if len(self.samples) > 1 else ""))
        if skipped:
            self.file_lines.append(
                "skip_rows = [  # CHECK: these rows do not look like records. A store keeps this text for good"
            )
            self.file_lines += [*(f"    {toml(each)},  # {printable(where)}" for each, where in skipped.items()), "]"]
        return self._rendered()

    def _rendered(self) -> str:
        stem = re.sub(r"[-_ ]*[0-9][-_ 0-9]*$", "", self.samples[0].path.name.partition(".")[0])
        modes = 'or "changes", or "window", if later files do not only add records'
        codes = (name for name in self._of("text", "integer") if self.rows[name].str.contains(r"\A\S*\d\S*\z").all())
        unique = (name for name in codes if self.rows[name].is_unique().all())
        lines = [
            setting("name", identifier(stem)[:100] or "feed"),
            setting("mode", "replace", modes, active=False),
            setting("key", [*unique][:1], "the columns that identify a record in all files, if any do", active=False),
        ]
        if self._of("timestamp"):
            lines.append(setting("timezone", "UTC", "for periods, and for times with no offset", active=False))
        lines += ["", "[file]", *self.file_lines] if self.file_lines else []
        return "\n".join([*lines, "", "[columns]", *self._column_lines(), *self._totals_lines(), ""])

    def _column_lines(self) -> Iterator[str]:
        gone = []
        for name, guess in self.guesses.items():
            field, doubts, is_declared = self.fields[name], list(guess.doubts), name not in self.left_out
            if isinstance(field.header, int) and not self.rows[name].count() and name not in self.named + self.by:
                continue
            if not is_declared:
                doubts = [f"left out, so that overlapping files are still recognised: {self.left_out[name]}"]
            if len(field.places) > 1:
                doubts.append("these headers were taken for one column")
            name = self._name(self.amount) if self.amount and name == self.amount.name else name
            column: Column = replace(guess.column, header=None if fold(str(field.header)) == name else field.header)
            if len(field.positions) < len(self.samples):
                column = replace(column, required=False)
            if is_declared and len(field.positions) < len(self.samples) - min(field.positions):
                gone.append(name)
            yield setting(name, column, *doubts, active=is_declared)
        yield from ("", "[policy]", setting("may_lack", gone, "these come and go")) if gone else ()

    def _totals_lines(self) -> Iterator[str]:
        if not self.amount:
            if headers := ", ".join(str(self.fields[name].places[0]) for name in self._of(*EXACT)):
                yield printable(f"# No file proves a total. These columns are numbers: {headers}. To total one, run")
                yield "#   lab init FILE... --sum HEADER [--minus HEADER] [--by HEADER]"
            return
        lines = self.rows.filter(says(SAYS_TOTAL), _sample=0)["_line"].head(5).to_list()
        doubts = [f"this counts rows with a word for a total or balance, such as {listed(lines)}"] if lines else []
        yield from ("", "[totals]", setting("sum", self._name(self.amount), *doubts))
        yield from [setting("by", self.by)] if self.by else []
        dates = sorted(self._of(*TEMPORAL), key=lambda name: self.guesses[name].values.null_count())
        for name in dates[:1]:
            doubts = [f"or {', '.join(dates[1:])}"] if dates[1:] else []
            if undated := self.guesses[name].values.null_count():
                doubts.append(f"it is missing in {counted(undated, 'row')}; name any that is a total in skip_rows")
            # 00:30+02:00 on the first of a month is in UTC's month before. An offset does not say which zone it is of.
            has_offsets = self.rows[name].str.contains(r":[0-9]{2}.*[+-](?:0[1-9]|1[0-9]|00:?[1-9])[0-9:]*\z").any()
            doubts += ["its times have offsets, so first set the timezone whose months you want"] * has_offsets
            yield setting("period", {"column": name, "every": "month"}, *doubts, active=not has_offsets)


def _are_currencies(cells: pl.Series) -> bool:
    """Whether a column has several currency codes or signs, and nothing else."""
    distinct = cells.drop_nulls().unique().str.to_uppercase().unique()
    return len(distinct) > 1 and currencies(distinct).eq_missing(distinct).all()


def _shape_lines(shape: FileShape, file: File) -> Iterator[str]:
    if file.encoding != "utf-8":
        yield setting("encoding", file.encoding)
    if shape.sheet:
        yield setting("sheet", shape.sheet, "the workbook has several sheets; each that is read is one batch")
    if shape.other_sheets:
        yield f"# CHECK: {counted(shape.other_sheets, 'sheet')} with other columns will not be read; see --sheet"
    if shape.header_rows != 1:
        why = "the header takes several rows" if shape.header_rows else "no row looks like a header"
        yield setting("header_rows", shape.header_rows, why)
