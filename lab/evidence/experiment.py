"""What a notebook records: tables, the claims that are judged from them, figures and limits.

docs/packs.md has a whole example. Under `lab run` an experiment joins that run's pack. Otherwise it writes a pack of
its own, or a draft if its cells are run by hand.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

import polars as pl
from IPython.core.getipython import get_ipython
from IPython.display import Image, display

from lab.errors import LabError, Refused
from lab.evidence import checks, tables
from lab.evidence.model import Cases, Claim, Kind, SavedExperiment, SavedTable, attached_as, named, plain, write_json
from lab.evidence.scrub import Scrubber
from lab.hashing import sha256_of
from lab.notebooks import FOLDER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")
OFFENDING_ROWS_KEPT = 1000
ATTACHED_BYTES = 200_000  # a larger file is known by its hash alone


class Experiment:
    """Each call is saved at once. Using a name again replaces what it held, so a cell can be run twice.

    `private=True` is for a user's own records: the pack then gets no cell output, figure, report table or error text.
    It gets the answer, and more than an observation's fingerprint, only where they are marked `public`.

    `parameters` are for a script, which has no parameters cell.
    """

    def __init__(
        self, name: str, question: str, *, private: bool = False, parameters: Mapping[str, Any] | None = None
    ) -> None:
        from lab.evidence import figures

        self._record = SavedExperiment(named(name), question, private)
        self._scrubber = Scrubber()
        self._temporary = TemporaryDirectory(prefix="lab-", ignore_cleanup_errors=True)
        self.scratch = Path(self._temporary.name, "scratch")
        self.scratch.mkdir()
        joined = os.environ.get("LAB_RUN")
        self._folder = Path(joined or Path(self._temporary.name, "record"))
        self._folder.mkdir(exist_ok=True)
        self.pack: Path | None = None  # its own, once it has finished
        self._own_pack = None
        if not joined:
            from lab.evidence.own_pack import OwnPack

            self._own_pack = OwnPack(name, parameters, self._folder)
        self._keep_modules()
        self._save()
        figures.use_style()
        _shorten_errors()

    def require(self, condition: object, advice: str) -> None:
        """Stop the notebook unless the condition holds, saying what to change."""
        if not condition:
            raise Refused(advice)

    def observe(self, name: str, frame: pl.DataFrame, *, public: bool = False) -> pl.DataFrame:
        """Keep rows that the same parameters must give again, in any order. Returns the frame."""
        return self._keep(name, "observations", frame, hashed=self._record.private and not public)

    def timings(self, name: str, frame: pl.DataFrame) -> pl.DataFrame:
        """Keep raw times and memory, with null for what did not run. Float columns are compared only as ratios."""
        return self._keep(name, "timings", frame)

    def history(self, name: str, frame: pl.DataFrame, *, show: Sequence[str] | None = None) -> pl.DataFrame:
        """Keep raw rows that another run need not repeat, such as the outcome of a race.

        The report has only the columns in `show`. If one is `verdict`, each claim on the table links to its rows.
        """
        shown = None if show is None or self._record.private else list(show)
        return self._keep(name, "histories", frame, hashed=self._record.private, shown=shown)

    def table(
        self,
        name: str,
        frame: pl.DataFrame,
        caption: str,
        *,
        cases: str | None = None,
        row: str = "",
        column: str | None = None,
    ) -> pl.DataFrame:
        """Show a small table in the report, where cells that start with a verdict take its colour.

        With `cases`, a cell links to the rows of that saved table whose column `row` holds the name of the cell's row,
        and whose column `column` holds the name of its column.
        """
        if self._record.private:
            return frame
        if cases:
            columns = self._saved(cases, f"table {name}").columns
            if missing := [wanted for wanted in (row, column) if wanted is not None and wanted not in columns]:
                raise LabError(f"{cases} has no column {missing[0]!r}; there are: {', '.join(columns)}")
        links = Cases(cases, row, column) if cases else None
        return self._keep(name, "histories", frame, caption=self._scrubber.prose(caption), cases=links)

    def claim(
        self,
        id: str,
        statement: str,
        *,
        scope: str,
        check: str,
        of: str | Sequence[str],
        where: Mapping[str, Any] | None = None,
        bar: bool = False,
        cause: str = "",
        replay: str = "",
        **settings: Any,
    ) -> Claim:
        """Judge a statement from saved tables. A failure fails the run at `finish`, once the rest is recorded."""
        prose, names = self._scrubber.prose, [of] if isinstance(of, str) else list(of)
        # Scrubbed as the tables are, and through JSON, so that the check sees now what it will see in `lab verify`.
        narrowed = dict(self._scrubber.value(plain(list((where or {}).items()))))
        settings = self._scrubber.value(plain(settings))
        claim = Claim(prose(statement), "unknown", "", prose(scope), check, names, narrowed, settings, bar)
        claim.cause, claim.replay = self._scrubber.text(cause), self._scrubber.text(replay)
        self._judge(named(id), claim)
        self._record.claims[id] = claim
        self._save()
        return claim

    def bar(self, id: str, statement: str, **how: Any) -> Claim:
        """A claim about speed or size. Missing it is reported, and does not fail the run."""
        return self.claim(id, statement, bar=True, **how)

    def finding(self, id: str, statement: str, *, cause: str, replay: str, **how: Any) -> Claim:
        """A claim that some other tool has a fault, with why it happens and the command that shows it again."""
        self.require(cause, f"finding {id} needs a cause")
        return self.claim(id, statement, cause=cause, replay=replay, **how)

    def answer(self, sentence: str, *, public: bool = False) -> None:
        """Answer the question in one sentence, made from what was observed. It leads the report."""
        self._record.answer = self._scrubber.prose(sentence) if public or not self._record.private else ""
        self._save()
        print(sentence)

    def attach(self, path: str | Path) -> None:
        """Keep the SHA-256 of a contract, adapter or other input, and its text unless that is large or private."""
        path = Path(path).expanduser()
        self._record.attached[path.name] = sha256_of(path)
        copy = self._folder / attached_as(path.name)
        copy.unlink(missing_ok=True)
        if not self._record.private and path.stat().st_size <= ATTACHED_BYTES:
            with suppress(UnicodeDecodeError):
                copy.write_text(self._scrubber.prose(path.read_text("utf-8")), "utf-8")
        self._save()

    def not_run(self, id: str, statement: str, reason: str) -> Claim:
        claim = Claim(self._scrubber.prose(statement), "not run", self._scrubber.text(reason))
        self._record.claims[named(id)] = claim
        self._save()
        return claim

    def figure(self, name: str, figure: "Figure") -> None:
        """Keep a figure and show it. Its title, which should state the finding, is its caption."""
        from matplotlib import pyplot

        from lab.evidence import figures

        if not self._record.private:
            figures.rewrite_text(figure, self._scrubber.prose)
        image = figures.png(figure)
        if not self._record.private:
            path = self._folder / "figures" / f"{named(name)}.png"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(image)
            for kind in ("svg", "pdf"):
                path.with_suffix(f".{kind}").write_bytes(figures.vector(figure, kind))
            self._record.figures[name] = figures.title(figure) or name
            self._save()
        pyplot.close(figure)
        display(Image(image, width=760))

    def limits(self, limits: Iterable[str]) -> None:
        """Say what the experiment does not show, in the notebook and in the report."""
        self._record.limits = [self._scrubber.prose(limit) for limit in limits]
        self._save()
        print("\n".join(f"- {limit}" for limit in self._record.limits))

    def progress(self, items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
        """Iterate with a bar in JupyterLab or on the terminal of `lab run`, and with no output anywhere else."""
        from tqdm import auto, tqdm

        if terminal := os.environ.get("LAB_TERMINAL"):
            with Path(terminal).open("w") as file:
                yield from tqdm(items, description, total, leave=False, file=file, position=1)
        elif "JPY_SESSION_NAME" in os.environ:
            yield from auto.tqdm(items, description, total, leave=False)
        else:
            yield from items

    def finish(self) -> None:
        """Close the record. A notebook that never gets here is a failed run."""
        for id, claim in self._record.claims.items():
            if claim.check:
                self._judge(id, claim)  # a table may have been replaced since
        self._record.finished = True
        self._keep_modules()
        self._save()
        failed = [f"{id} ({claim.figure})" for id, claim in self._record.claims.items() if claim.verdict == "fail"]
        error = f"{len(failed)} of the claims failed: {'; '.join(failed)}" if failed else None
        if self._own_pack:
            self.pack = self._own_pack.write(error)
        if error:
            advice = ". To start afresh, without any claim that you have renamed or removed, run all the cells again"
            raise Refused(error + (advice if self._own_pack and self._own_pack.by_hand else ""))

    def _keep(self, name: str, kind: Kind, frame: pl.DataFrame, *, hashed: bool = False, **how: Any) -> pl.DataFrame:
        if not isinstance(frame, pl.DataFrame):
            raise LabError(f"{name} must be a polars DataFrame, and is a {type(frame).__name__}")
        frame.select(how.get("shown") or [])  # refuses a misspelt column
        if (earlier := self._record.tables.get(named(name))) and earlier.kind != kind:
            raise LabError(f"{name} already names one of the {earlier.kind}; give this table another name")
        path = self._folder / kind / f"{name}.parquet"
        given = tables.portable(tables.fingerprint(frame) if hashed else frame)
        kept = tables.scrubbed(given, self._scrubber)
        tables.write(kept, path)
        digest = tables.digest(tables.read(path))
        self._record.tables[name] = SavedTable(kind, kept.height, digest, scrubbed=not kept.equals(given), **how)
        self._save()
        return frame

    def _keep_modules(self) -> None:
        """Attach the modules that were imported from beside the notebook."""
        beside = Path(os.environ.get("LAB_NOTEBOOKS", Path.cwd())) if get_ipython() else FOLDER
        imported = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
        for path in (path for folder in (FOLDER, beside) for path in folder.glob("*.py") if str(path) in imported):
            self.attach(path)

    def _saved(self, name: str, reader: str) -> pl.DataFrame:
        kept = self._record.tables
        if name not in kept:
            raise LabError(f"{reader} reads {name}, which was not saved; there are: {', '.join(kept)}")
        return tables.read(self._folder / kept[name].path(name))

    def _judge(self, id: str, claim: Claim) -> None:
        frames = [self._saved(name, f"claim {id}") for name in claim.of]
        paths = [self._record.tables[name].path(name) for name in claim.of]
        try:
            claim.verdict, claim.figure, offending = checks.judge(claim, frames)
        except TypeError as error:
            raise LabError(f"claim {id} does not suit its check: {error}") from error
        result = self._folder / "checks" / f"{id}.parquet"
        result.unlink(missing_ok=True)
        result.with_suffix(".sql").unlink(missing_ok=True)
        if offending is not None and (offending.height or claim.check == "equal"):
            tables.write(tables.portable(offending.head(OFFENDING_ROWS_KEPT)), result)
            if claim.check == "equal":
                query = checks.standalone(paths, max(frames, key=len).columns, claim.where)
                result.with_suffix(".sql").write_text(query, encoding="utf-8")

    def _save(self) -> None:
        write_json(self._folder / "experiment.json", self._record)


def _shorten_errors() -> None:
    """Show a mistake that the reader can put right as its message alone. `%tb` still gives the traceback."""

    def show(shell: Any, kind: type, error: Any, trace: object, tb_offset: int | None = None) -> None:
        message = str(error) if isinstance(error, LabError) else str(error).partition("\n")[0]
        error._render_traceback_ = lambda: [f"{kind.__name__}: {message}"]
        shell.showtraceback()
        del error._render_traceback_

    if shell := get_ipython():
        shell.set_custom_exc((LabError, OSError, pl.exceptions.ColumnNotFoundError), show)
