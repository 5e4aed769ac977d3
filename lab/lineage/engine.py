"""Running steps. Neighbouring steps fuse into one streaming polars query, and their taps are collected beside it."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property

import polars as pl

from lab.errors import ContractError, LabError, NotFound, Refused
from lab.lineage.graph import Lineage, StepInfo
from lab.lineage.records import LineageTables, Options, hidden_columns, pieces, sample
from lab.lineage.steps import LEFT, RESERVED, RIGHT, Branch, Reads, RowFailed, Seen, Sink, Source, Step, StepPlan

FAILURES = (Exception, pl.exceptions.PanicException)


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
    return sorted(found, key=lambda s: (isinstance(s, Sink), place[s.inputs[0] if isinstance(s, Branch) else s]))


def execute(
    ends: Sequence[Step], options: Options, given: Mapping[str, pl.DataFrame] | None = None, *, deliver: bool = True
) -> Run:
    """Run everything behind `ends`. `given` replaces the frames of the sources that it names."""
    work = _Execution(ends, options, given or {}, deliver)
    try:
        work.run()
    except KeyboardInterrupt:
        Run(work).send()
        raise
    run = Run(work)
    try:
        run.send()
    finally:
        if work.failure:
            step, cause = work.failure
            raise StepFailed(step.name, cause, run) from cause
    return run


class _Execution:
    def __init__(self, ends: Sequence[Step], options: Options, given: Mapping[str, pl.DataFrame], deliver: bool):
        self.options, self.deliver = options, deliver
        self.order = ordered(ends)
        self.consumers = {s: [c for c in self.order for parent in c.inputs if parent is s] for s in self.order}
        self.held = LineageTables(options)
        self.pending: dict[Step, StepPlan] = {}
        self.frames: dict[str, pl.DataFrame] = {}
        self.rows: dict[str, int] = {}
        self.reads: dict[str, Reads] = {}
        self.tables: dict[str, Callable[[], pl.LazyFrame]] = {}
        self.dead_letters: dict[str, pl.DataFrame] = {}
        self.failure: tuple[Step, BaseException] | None = None
        for step in self.order:
            if isinstance(step, Source):
                self._load(step.name, given.get(step.name, step.frame))

    def _load(self, name: str, frame: pl.DataFrame | None) -> None:
        assert frame is not None
        if any(column.startswith(RESERVED) for column in frame.columns):
            raise ContractError(f"source {name}: column names that start with {RESERVED} are reserved")
        self.frames[name], self.rows[name] = frame, frame.height
        self.reads[name] = {column: set() for column in frame.columns}

    def run(self) -> None:
        for step in self.order:
            if step.name not in self.rows and not self._attempt(step, fuse=not self.options.snapshots):
                break
        else:
            return
        # A fused query does not say which of its steps failed. Steps without effects can be run again, one by one.
        assert self.failure
        first = self.failure
        self.pending.clear()
        for step in self.order:
            ready = step.name not in self.rows and all(parent.name in self.rows for parent in step.inputs)
            if ready and not step.eager and not (isinstance(step, Sink) and step.to):
                self._attempt(step, fuse=False)
        if first[0].eager:
            self.failure = first

    def infos(self) -> list[StepInfo]:
        """Working back from the outputs shows which of a window's columns are in a value, and which only chose rows."""
        in_values: dict[str, set[str]] = {step.name: set() for step in self.order}
        found = []
        for step in reversed(self.order):
            reads, inputs = self.reads.get(step.name, {}), tuple(parent.name for parent in step.inputs)
            used = set(reads) if isinstance(step, Sink) or self.failure else in_values[step.name]
            for side, column in (read for name in used for read in reads.get(name, ())):
                in_values[inputs[side]].add(column)
            rows = self.rows.get(step.name)
            spans = () if rows is None else (step.spans(reads), step.spans(used))
            found.append(StepInfo(step.name, step.kind, inputs, rows, *spans))
        return found[::-1]

    def _attempt(self, step: Step, *, fuse: bool) -> bool:
        try:
            self._plan(step, fuse=fuse)
            after = self.consumers[step]
            if not fuse or step.barrier or step.eager or len(after) != 1 or after[0].eager or after[0].kind == "sink":
                self._collect(step)
        except FAILURES as error:
            if isinstance(error, Refused):
                raise
            if isinstance(error, RowFailed):
                self.tables[step.name] = error.links.clone
            self.pending.clear()
            self.failure = step, error
            return False
        return True

    def _plan(self, step: Step, *, fuse: bool) -> None:
        frames = [self.pending[p].output if p in self.pending else self.frames[p.name].lazy() for p in step.inputs]
        plan = self.pending[step] = (step.plan_fused if fuse else step.plan)(frames, self.consumers[step])
        columns = (name for name in plan.output.collect_schema() if name not in (LEFT, RIGHT))
        self.reads[step.name] = {name: plan.reads.get(name, {(0, name)}) for name in columns}

    def _collect(self, last: Step) -> None:
        """Run the query that ends at `last`, and finish every step that is part of it."""
        behind = {last}
        for step in reversed(self.pending):
            if step in behind:
                behind.update(step.inputs)
        fused = {step: self.pending.pop(step) for step in list(self.pending) if step in behind}
        queries = {step: plan.tap for step, plan in fused.items() if plan.tap is not None}
        if isinstance(last, Sink):
            output, taps = self.frames[last.inputs[0].name], {}
            if last.to and self.deliver:
                last.to(output.clone())
        else:
            # The in-memory engine wraps a grouped decimal sum where the streaming one raises.
            output, *collected = pl.collect_all([fused[last].output, *queries.values()], engine="streaming")
            taps = dict(zip(queries, collected, strict=True))
        rows, builders = dict(self.rows), {}
        for step, plan in fused.items():
            rows_in = [rows[parent.name] for parent in step.inputs]
            seen = Seen(taps.get(step, _NOTHING), rows_in, output if step.barrier else _NOTHING)
            rows[step.name], build = plan.link(seen)
            if build:
                builders[step.name] = max(sum(rows_in), rows[step.name]), build
            if plan.dead_letters is not None:
                self.dead_letters[step.name] = plan.dead_letters
        self.tables |= {name: self.held.keep(*builder) for name, builder in builders.items()}
        self.frames[last.name], self.rows = output, rows


_NOTHING = pl.DataFrame()


class Run(Lineage):
    """A run's outputs and dead letters, by step name, and every question that Lineage answers."""

    def __init__(self, work: _Execution) -> None:
        infos = work.infos()
        super().__init__(infos, work.tables)
        self.id = uuid.uuid4().hex[:12]
        self.options = work.options
        self.dead_letters = work.dead_letters
        self.outputs = {s.name: work.frames[s.name] for s in infos if s.kind == "sink" and s.rows is not None}
        self.inputs = {name: work.frames[name] for name in self.sources}
        self.spilled = work.held.spilled
        self._order, self._reads, self._held = work.order, work.reads, work.held
        self._frames = work.frames if work.options.snapshots else {}

    @property
    def result(self) -> pl.DataFrame:
        """The only output."""
        if len(self.outputs) != 1:
            raise LabError(f"this run has {len(self.outputs)} outputs; choose from run.outputs")
        return next(iter(self.outputs.values()))

    def records(self) -> pl.DataFrame:
        """The history of the sampled items, as the options ask for it."""
        return pl.concat(piece() for piece in self._pieces).collect()

    def columns(self, step: str) -> dict[str, list[tuple[str, str]]]:
        """For each column of a step's output, the (source, column) pairs that its values are computed from."""
        self._rows(step, [], "row")
        origins: dict[str, dict[str, set[tuple[str, str]]]] = {}
        for info in self.steps.values():
            origins[info.name] = {
                name: {pair for side, column in read for pair in origins[info.inputs[side]][column]}
                if info.inputs
                else {(info.name, name)}
                for name, read in self._reads.get(info.name, {}).items()
            }
        return {name: sorted(pairs) for name, pairs in origins[step].items()}

    def prove(self, output: str, row: int) -> bool:
        """Whether an output row comes out again when the steps are given only its contributors."""
        if output not in self.outputs:
            raise NotFound(f"there is no output {output}; the outputs are {', '.join(self.outputs)}")
        behind = self.contributors(output, row, proving=True)
        given = {name: frame[behind.filter(source=name)["item"]] for name, frame in self.inputs.items()}
        end = next(step for step in self._order if step.name == output)
        return holds(execute([end], Options(), given, deliver=False).result, self.outputs[output].slice(row, 1))

    def send(self) -> None:
        """Give the records and the report to the options' sinks."""
        if self.options.sinks:
            for piece in self._pieces:
                frame = piece().collect()
                for sink in self.options.sinks:
                    sink.items(self.id, frame)
            health = self.health()
            for sink in self.options.sinks:
                sink.report(self.id, health)

    @cached_property
    def _pieces(self) -> list[Callable[[], pl.LazyFrame]]:
        keys = {step.name: step.key for step in self._order if isinstance(step, Source)}
        sampled = {name: sample(frame, keys[name], self.options) for name, frame in self.inputs.items()}
        hidden = hidden_columns(self, self._reads, self.options) if self.options.snapshots else {}
        made = pieces(self, sampled, self._frames, hidden, self.options)
        return [self._held.keep(piece.height, piece.lazy) for piece in made]

    def __repr__(self) -> str:
        return repr(self.draw())

    def _repr_svg_(self) -> str:
        return self.draw()._repr_svg_()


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
