"""Running steps. Neighbouring steps fuse into one streaming polars query, and their taps are collected beside it."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property, partial

import polars as pl

from lab.errors import ContractError, LabError, NotFound, Refused
from lab.expressions import EVERY_ROW, Span
from lab.lineage.graph import Lineage, StepInfo
from lab.lineage.records import LineageTables, Options, pieces, sample
from lab.lineage.steps import RESERVED, Given, RowFailed, Seen, Step, StepPlan

Column = tuple[str, str]  # a step, and the name of a column that it made


class StepFailed(ContractError):
    """A step could not finish. `run` holds the lineage up to there. The message may quote a value from the data."""

    def __init__(self, step: str, cause: BaseException, run: Run) -> None:
        reason = str(cause).strip().split("\n\n")[0]
        super().__init__(f"step {step} failed: {reason or type(cause).__name__}", step=step)
        self.step, self.run = step, run

    def __reduce__(self) -> tuple[type[ContractError], tuple[str], dict[str, object]]:
        """A run cannot leave its process, so from a worker this arrives as a plain ContractError."""
        return ContractError, (str(self),), {"facts": self.facts}


def ordered(ends: Sequence[Step]) -> list[Step]:
    """Every step behind `ends`, each after its inputs. Sinks come last, so nothing is delivered before a failure."""
    found: dict[Step, None] = {}

    def visit(step: Step) -> None:
        if step not in found:
            for parent in step.inputs:
                visit(parent)
            found[step] = None

    for end in ends:
        visit(end)
    names = [step.name for step in found]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ContractError(f"two steps are named {twice}; give each step, and each sink, a name of its own")
    # Branches follow their route at once, so that an interruption never leaves only some of them taken.
    place = {step: n for n, step in enumerate(found)}
    return sorted(found, key=lambda s: (s.kind == "sink", place[s.inputs[0] if s.kind == "branch" else s]))


class Run(Lineage):
    """A run of the steps behind `ends`: its outputs and dead letters, by step name, and the questions about it.

    `given` replaces the frames of the sources that it names.
    """

    def __init__(
        self, ends: Sequence[Step], options: Options | None = None, given: Mapping[str, pl.DataFrame] | None = None
    ) -> None:
        super().__init__([], {})
        self.id, self.options = uuid.uuid4().hex[:12], options or Options()
        self.inputs: dict[str, pl.DataFrame] = {}
        self.outputs: dict[str, pl.DataFrame] = {}
        self.dead_letters: dict[str, pl.DataFrame] = {}
        self._order, self._held = ordered(ends), LineageTables(self.options)
        self._frames: dict[str, pl.DataFrame] = {}
        self._counts: dict[str, int] = {}  # the rows of each step that has finished
        self._origins: dict[str, dict[str, set[Column]]] = {}  # for each step's columns, all that went into them
        self._spans: dict[str, dict[str, set[Span]]] = {}
        for step in self._order:
            if step.kind == "source":
                self._load(step.name, (given or {}).get(step.name, step.frame))
        try:
            failure = self._execute()
        except KeyboardInterrupt:
            self._finish()
            raise
        try:
            self._finish()
        finally:
            if failure:
                raise StepFailed(failure[0].name, failure[1], self) from failure[1]

    @property
    def result(self) -> pl.DataFrame:
        """The only output."""
        if len(self.outputs) != 1:
            raise LabError(f"this run has {len(self.outputs)} outputs; choose from run.outputs")
        return next(iter(self.outputs.values()))

    def records(self) -> pl.DataFrame:
        """The history of the sampled items, as the options ask for it."""
        return pl.concat(piece() for piece in self._pieces).collect()

    def columns(self, step: str) -> dict[str, list[Column]]:
        """For each column of a step's output, the (source, column) pairs that its values are computed from."""
        self._rows(step, [], "row")
        origins = self._origins.get(step, {})
        return {name: sorted(each for each in made if each[0] in self.inputs) for name, made in origins.items()}

    def prove(self, output: str, row: int) -> bool:
        """Whether an output row comes out again when the steps are given only its contributors."""
        if output not in self.outputs:
            raise NotFound(f"there is no output {output}; the outputs are {', '.join(self.outputs)}")
        behind = self.contributors(output, row, proving=True)
        given = {name: frame[behind.filter(source=name)["item"]] for name, frame in self.inputs.items()}
        end = next(replace(step, to=None) for step in self._order if step.name == output)
        return holds(Run([end], given=given).result, self.outputs[output].slice(row, 1))

    def __repr__(self) -> str:
        return repr(self.draw())

    def _repr_svg_(self) -> str:
        return self.draw()._repr_svg_()

    def _load(self, name: str, frame: pl.DataFrame | None) -> None:
        assert frame is not None
        if any(column.startswith(RESERVED) for column in frame.columns):
            raise ContractError(f"source {name}: column names that start with {RESERVED} are reserved")
        self.inputs[name], self._frames[name], self._counts[name] = frame, frame, frame.height
        self._origins[name] = {column: {(name, column)} for column in frame.columns}

    def _execute(self) -> tuple[Step, BaseException] | None:
        """The step that failed, if one did, and why."""
        pending: dict[Step, dict[Step, StepPlan]] = {}
        failures = (self._attempt(step, pending, may_fuse=not self.options.snapshots) for step in self._order)
        if not (failure := next(filter(None, failures), None)):
            return None
        # A fused query does not say which of its steps failed. Steps without effects can be run again, one by one.
        first = failure
        for step in self._order:
            has_effects = step.kind == "apply" or step.to
            if not has_effects and all(parent.name in self._counts for parent in step.inputs):
                failure = self._attempt(step, {}, may_fuse=False) or failure
        return first if first[0].is_eager else failure

    def _attempt(
        self, step: Step, pending: dict[Step, dict[Step, StepPlan]], *, may_fuse: bool
    ) -> tuple[Step, BaseException] | None:
        """Plan a step, and run it unless it can wait for its consumer. `pending` has the query of each that waits."""
        if step.name in self._counts:
            return None
        after = [other for other in self._order for parent in other.inputs if parent is step]
        is_barrier = step.is_eager or step.kind in ("branch", "aggregate")
        fused = may_fuse and not is_barrier and len(after) == 1 and not after[0].is_eager
        frames = [pending[p][p].output if p in pending else self._frames[p.name].lazy() for p in step.inputs]
        query = {each: plan for parent in step.inputs for each, plan in pending.pop(parent, {}).items()}
        try:
            query[step] = step.plan(Given(frames, after, fused))
            self._follow_columns(step, query[step])
            if fused:
                pending[step] = query
            else:
                self._collect(step, query)
        except Refused:
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            if isinstance(error, RowFailed):
                self.tables[step.name] = error.links.clone
            return step, error
        return None

    def _follow_columns(self, step: Step, plan: StepPlan) -> None:
        before = [self._origins[parent.name] for parent in step.inputs]
        origins = before[0] | {
            name: {(step.name, name)}.union(*(before[side].get(column, ()) for side, column in read))
            for name, read in plan.reads.items()
        }
        shown = (name for name in plan.output.collect_schema() if not name.startswith(RESERVED))
        self._origins[step.name], self._spans[step.name] = {name: origins[name] for name in shown}, plan.spans

    def _collect(self, last: Step, query: dict[Step, StepPlan]) -> None:
        """Run the query that ends at `last`, and finish every step that is part of it."""
        taps = {step: plan.tap for step, plan in query.items() if plan.tap is not None}
        if last.kind == "sink":
            output, tapped = self._frames[last.inputs[0].name], {}
            if last.to:
                last.to(output.clone())
            self.outputs[last.name] = output
        else:
            # The in-memory engine wraps a grouped decimal sum where the streaming one raises.
            output, *collected = pl.collect_all([query[last].output, *taps.values()], engine="streaming")
            tapped = dict(zip(taps, collected, strict=True))
        counts, tables, nothing = dict(self._counts), {}, pl.DataFrame()
        for step, plan in query.items():
            rows_in = [counts[parent.name] for parent in step.inputs]
            seen = Seen(tapped.get(step, nothing), rows_in, output if step.kind == "aggregate" else nothing)
            counts[step.name] = plan.rows_out(seen)
            if plan.link:
                tables[step.name] = self._held.keep(max(sum(rows_in), counts[step.name]), partial(plan.link, seen))
            if plan.dead_letters is not None:
                self.dead_letters[step.name] = plan.dead_letters
        self.tables |= tables
        self._frames[last.name], self._counts = output, counts

    def _finish(self) -> None:
        """Describe the steps as they ended, and give the records and the report to the options' sinks."""
        in_values = set().union(*(made for output in self.outputs for made in self._origins[output].values()))
        has_failed = len(self._counts) < len(self._order)
        for step in self._order:
            rows, read = self._counts.get(step.name), self._spans.get(step.name, {})
            # A window's column that reaches no output only chose rows.
            for_values = [each for name, each in read.items() if has_failed or (step.name, name) in in_values]
            spans = (_reach(read.values()), _reach(for_values)) if step.kind == "window" and rows is not None else ()
            self.steps[step.name] = StepInfo(step.name, step.kind, tuple(p.name for p in step.inputs), rows, *spans)
        if not self.options.snapshots:
            self._frames.clear()
        for sink in self.options.sinks:
            for piece in self._pieces:
                sink.items(self.id, piece().collect())
            sink.report(self.id, self.health())

    @cached_property
    def _pieces(self) -> list[Callable[[], pl.LazyFrame]]:
        sources = (step for step in self._order if step.kind == "source")
        sampled = {step.name: sample(self.inputs[step.name], step.key, self.options) for step in sources}
        made = pieces(self, sampled, self._frames, self._origins, self.options)
        return [self._held.keep(piece.height, piece.lazy) for piece in made]


def _reach(columns: Iterable[set[Span]]) -> tuple[Span, ...] | None:
    """The rows that some columns of a window read, with the row's own. None stands for the whole partition."""
    found = {(0, 0)}.union(*columns)
    return None if EVERY_ROW in found else tuple(sorted(found))


def holds(frame: pl.DataFrame, rows: pl.DataFrame) -> bool:
    """Whether each of `rows` is in `frame`. Floats need only be close: their sums depend on the order of addition."""
    if frame.schema != rows.schema:
        return False
    floats = [name for name, dtype in rows.schema.items() if dtype.is_float()]
    others = [name for name in rows.columns if name not in floats]
    position, suffix = f"{RESERVED}row", RESERVED
    wanted, found = rows.lazy().with_row_index(position), frame.lazy().unique()
    pairs = wanted.join(found, on=others or pl.lit(0), nulls_equal=True, suffix=suffix)
    for name in floats:
        ours, theirs = pl.col(name), pl.col(name + suffix)
        pairs = pairs.filter(ours.eq_missing(theirs) | ours.is_close(theirs))
    return bool(pairs.select(pl.col(position).n_unique()).collect().item() == rows.height)


def same_rows(ours: pl.DataFrame, theirs: pl.DataFrame) -> bool:
    """Whether each row is in both equally often. Decimals may differ in scale, and floats need only be close."""

    def parted(row: tuple[object, ...]) -> tuple[list[str], list[str], list[float]]:
        """Rows sort first by their floats' leading digits, which the order of addition does not change."""
        floats = {place: cell for place, cell in enumerate(row) if isinstance(cell, float) and math.isfinite(cell)}
        cells = (cell.normalize(Context(MAX_PREC)) if isinstance(cell, Decimal) else cell for cell in row)
        exact = ["" if place in floats else repr(cell) for place, cell in enumerate(cells)]
        return exact, [f"{cell:.5e}" for cell in floats.values()], list(floats.values())

    pairs = zip(*(sorted(map(parted, frame.iter_rows())) for frame in (ours, theirs)), strict=True)
    is_alike = (ours.columns, ours.height) == (theirs.columns, theirs.height)
    return is_alike and all(a[0] == b[0] and all(map(math.isclose, a[2], b[2])) for a, b in pairs)
