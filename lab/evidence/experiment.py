"""What a notebook records. A whole notebook, cell by cell:

    records = 1_000                                       # the cell tagged `parameters`: literals, at smoke size
    seed = 7

    from lab.evidence import Experiment, example, fingerprint
    run = Experiment("receipts", "Does a repeated delivery have one effect?")
    store = lab.Store(run.scratch / "store")              # a temporary folder
    contract = example("adjustments.toml")                # a file beside the notebooks; never rely on the directory

    run.observe("totals", store.totals("adjustments"))    # must reproduce exactly: no times, paths or random ids
    run.observe("oracle", expected)
    run.claim("exact", "Every total equals the oracle's.", scope=f"{records:,} records", check="equal",
              of=["totals", "oracle"])                    # as a cell's last line, it shows the verdict
    run.observe("events", fingerprint(million_rows))      # one row in place of a large table; `equal` compares these

    run.history("trials", frame)                          # raw, and allowed to differ between runs: races, kills
    run.claim("once", "No event counts twice.", scope="...", check="all_true", of="trials", column="once",
              where={"subject": "lab"})                   # `where` narrows the tables, for any check
    run.table("matrix", matrix, "Verdicts by fault and subject")    # shown in the report

    for pair in run.progress(range(5), "timing"): ...
    run.timings("load", frame)                            # one row a pair, with columns lab_s and duckdb_s
    run.bar("speed", "Ingest costs at most 1.25 plain loads.", scope="...", check="median_ratio", of="load",
            subject="lab_s", baseline="duckdb_s", at_most=1.25)     # a missed bar is shown, and fails nothing
    run.not_run("s3", "The same holds on S3.", "no bucket was given")

    figure, axes = plt.subplots()                         # already in the house style; colours in lab.evidence.figures
    axes.set(title=f"Ingest takes {ratio:.2f} plain loads", xlabel="records", ylabel="seconds")
    run.figure("load", figure)                            # saves it and shows it

    run.limits(["Power loss: a killed process leaves the page cache intact."])
    run.finish()                                          # raises if a claim failed; prints a path, so nbval ignores it

Checks are named in lab.evidence.checks: equal, all_true(column, rows), rows(expected), median(column, unit, at_most or
at_least) and median_ratio(subject, baseline, at_most or at_least). They read the tables as saved, as `lab verify` will.

Larger sizes go in the notebook's metadata, where `large` builds on `standard`, and `skip` names the profiles in which
a plain `lab run` leaves the notebook out:

    "lab": {"standard": {"records": 1000000}, "large": {"records": 10000000}, "skip": ["smoke"]}

Under `lab run` the experiment joins that run's pack. Otherwise it writes its own, in $LAB_EVIDENCE or ./evidence.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import polars as pl

from lab.errors import LabError, Refused
from lab.evidence import checks, tables
from lab.evidence.model import Claim, Findings, Kind, Table, named, write_json
from lab.evidence.scrub import Scrubber

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lab.evidence.solo import Solo

T = TypeVar("T")
OFFENDING_ROWS_KEPT = 1000


class Experiment:
    """Each call is saved at once. Using a name again replaces what it held, so a cell can be run twice.

    `private=True` is for a user's own records: the pack then gets no cell output, figure, report table or error text,
    and only the fingerprint of each observation that is not marked `public`.
    """

    def __init__(self, name: str, question: str, *, private: bool = False) -> None:
        from lab.evidence import figures

        self._findings = Findings(named(name), question, private)
        self._scrubber = Scrubber()
        self._temporary = TemporaryDirectory(prefix="lab-", ignore_cleanup_errors=True)
        self.scratch = Path(self._temporary.name, "scratch")
        self.scratch.mkdir()
        joined = os.environ.get("LAB_RUN")
        self._folder = Path(joined or Path(self._temporary.name, "findings"))
        self._folder.mkdir(exist_ok=True)
        self._solo: Solo | None = None
        if not joined:
            from lab.evidence import solo

            self._solo = solo.Solo(name, self._folder)
        self._save()
        figures.use_style()

    def observe(self, name: str, frame: pl.DataFrame, *, public: bool = False) -> pl.DataFrame:
        """Keep rows that the same parameters must give again, in any order. Returns the frame."""
        self._keep(name, "observations", tables.fingerprint(frame) if self._findings.private and not public else frame)
        return frame

    def timings(self, name: str, frame: pl.DataFrame) -> pl.DataFrame:
        """Keep raw times and memory, with null for what did not run. Float columns are compared only as ratios."""
        self._keep(name, "timings", frame)
        return frame

    def history(self, name: str, frame: pl.DataFrame) -> pl.DataFrame:
        """Keep raw rows that another run need not repeat, such as the outcome of a race."""
        self._keep(name, "histories", tables.fingerprint(frame) if self._findings.private else frame)
        return frame

    def table(self, name: str, frame: pl.DataFrame, caption: str) -> pl.DataFrame:
        """Show a small table in the report, where cells that start with a verdict take its colour."""
        if not self._findings.private:
            self._keep(name, "histories", frame, self._scrubber.prose(caption))
        return frame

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
        **settings: Any,
    ) -> Claim:
        """Judge a statement from saved tables. A failure fails the run at `finish`, once the rest is recorded."""
        prose, names = self._scrubber.prose, [of] if isinstance(of, str) else list(of)
        # Through JSON, so that the check sees now exactly what it will see in `lab verify`.
        narrowed, settings = msgspec.json.decode(msgspec.json.encode([where or {}, settings]))
        claim = Claim(prose(statement), "unknown", "", prose(scope), check, names, narrowed, settings, bar)
        self._judge(named(id), claim)
        self._findings.claims[id] = claim
        self._save()
        return claim

    def bar(self, id: str, statement: str, **how: Any) -> Claim:
        """A claim about speed or size. Missing it is reported, and does not fail the run."""
        return self.claim(id, statement, bar=True, **how)

    def not_run(self, id: str, statement: str, reason: str) -> Claim:
        claim = Claim(self._scrubber.prose(statement), "not run", self._scrubber.text(reason))
        self._findings.claims[named(id)] = claim
        self._save()
        return claim

    def figure(self, name: str, figure: "Figure") -> None:
        """Keep a figure and show it. Its title, which should state the finding, is its caption."""
        from IPython.display import Image, display
        from matplotlib import pyplot

        from lab.evidence import figures

        image = figures.png(figure)
        pyplot.close(figure)
        if not self._findings.private:
            (self._folder / "figures").mkdir(exist_ok=True)
            (self._folder / "figures" / f"{named(name)}.png").write_bytes(image)
            self._findings.figures[name] = self._scrubber.prose(figures.title(figure) or name)
            self._save()
        display(Image(image, width=760))

    def limits(self, limits: Iterable[str]) -> None:
        """Say what the experiment does not show, in the notebook and in the report."""
        self._findings.limits = [self._scrubber.prose(limit) for limit in limits]
        self._save()
        print("\n".join(f"- {limit}" for limit in self._findings.limits))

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
        for id, claim in self._findings.claims.items():
            if claim.check:
                self._judge(id, claim)  # a table may have been replaced since
        self._findings.finished = True
        self._save()
        failed = [f"{id} ({claim.figure})" for id, claim in self._findings.claims.items() if claim.verdict == "fail"]
        error = f"{len(failed)} of the claims failed: {'; '.join(failed)}" if failed else None
        if self._solo:
            print(f"Report: {self._solo.seal(error) / 'index.html'}")
        if error:
            raise Refused(error)

    def _keep(self, name: str, kind: Kind, frame: pl.DataFrame, caption: str | None = None) -> None:
        if (earlier := self._findings.tables.get(named(name))) and earlier.kind != kind:
            raise LabError(f"{name} already names one of the {earlier.kind}; give this table another name")
        path = self._folder / kind / f"{name}.parquet"
        tables.write(frame, path, self._scrubber)
        self._findings.tables[name] = Table(kind, frame.height, tables.digest(tables.read(path)), caption)
        self._save()

    def _judge(self, id: str, claim: Claim) -> None:
        kept = self._findings.tables
        if missing := [name for name in claim.of if name not in kept]:
            raise LabError(f"claim {id} reads {missing[0]}, which was not saved; there are: {', '.join(kept)}")
        paths = [kept[name].path(name) for name in claim.of]
        frames = [tables.read(self._folder / path) for path in paths]
        claim.verdict, claim.figure, offending = checks.judge(claim, frames)
        result = self._folder / "checks" / f"{id}.parquet"
        result.unlink(missing_ok=True)
        result.with_suffix(".sql").unlink(missing_ok=True)
        if offending is not None and (offending.height or claim.check == "equal"):
            tables.write(offending.head(OFFENDING_ROWS_KEPT), result, self._scrubber)
            if claim.check == "equal":
                query = checks.standalone(paths, max(frames, key=len).columns, claim.where)
                result.with_suffix(".sql").write_text(query, encoding="utf-8")

    def _save(self) -> None:
        write_json(self._folder / "experiment.json", self._findings)
