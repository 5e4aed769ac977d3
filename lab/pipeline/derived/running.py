"""Running a calculation and storing it, and running again those that are behind."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TypeAlias

import msgspec
import polars as pl
from msgspec.structs import replace

from lab.errors import ContractError, LabError, Refused
from lab.lineage import Options
from lab.lineage.source_text import source_of
from lab.pipeline.context import Context
from lab.pipeline.derived import in_sql, in_steps
from lab.pipeline.derived.calculation import Calculation
from lab.pipeline.derived.finding import find
from lab.pipeline.derived.inputs import Inputs, is_pinned, outdated, view_of
from lab.pipeline.derived.stored import Definition, Parameter, Stored, records_in, runs
from lab.store import segments
from lab.store.entries import AnyEntry, Calculated
from lab.store.state import State

Steps: TypeAlias = Callable[..., object] | str | Path


@dataclass
class Asked:
    """What a calculation is asked to run. `function` names what to call in Python source; SQL has none."""

    source: str
    function: str
    inputs: Inputs
    parameters: dict[str, Parameter]
    as_of: int | datetime | None = None
    timezone: str | None = None
    options: Options | None = None
    feed: str | None = None  # with `version`, as for `tables_of`
    version: str | None = None
    favoured: pl.DataFrame | None = None  # with `widening`, to run a value pack's query as it once ran
    widening: bool = False


def source_code(steps: Steps | None, sql: str | None, python: str | None) -> tuple[str, str]:
    """The text to retain, and the function to call in it."""
    if [steps, sql, python].count(None) != 2:
        raise LabError("give one of a function or file, sql=TEXT and python=TEXT")
    if steps is None:
        return (sql, "") if sql is not None else (str(python), "calculate")
    if not isinstance(steps, str | Path):
        return source_of(steps), steps.__name__
    try:
        text = Path(steps).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason, first = getattr(error, "strerror", error), str(steps).strip().partition("\n")[0]
        advice = "" if isinstance(steps, Path) else " Source text is given as sql= or python=."
        raise ContractError(f"the file {first} cannot be read: {reason}.{advice}") from None
    return text, "" if Path(steps).suffix.lower() == ".sql" else "calculate"


def unstored(context: Context, state: State, name: str, asked: Asked) -> Calculation:
    """Pin the inputs, and run the source on them. The result can be explained, and leaves nothing in the store."""
    pinned = state.head  # the latest state moves on whenever the ledger is read
    inner: dict[str, tuple[Stored, str]] = {}
    if asked.function:
        picks = in_steps.picks_of(asked.source, asked.function, asked.inputs, asked.parameters)
    else:
        picks, inner = in_sql.tables_of(context, state, asked.source, asked.inputs, asked.feed, asked.version)
    views = {source: view_of(context, state, pick) for source, pick in picks.items() if source not in inner}
    inputs = {source: view.as_input() for source, view in views.items()}
    batches = [part.batch for view in views.values() for part in view.retained]
    caveats = [caveat for view in views.values() for caveat in view.gaps]
    notes = [note for view in views.values() for note in (*view.waiting, *view.left_out())]
    # The inputs of a calculation that this one reads count as its own, so that a purge or a correction finds it.
    for source, (read, _) in inner.items():
        inputs |= {f"{source}/{own}": used for own, used in read.inputs.items()}
        batches += read.entry.batches
        caveats += [*read.entry.caveats, *outdated(context.ledger.as_of(pinned), read.entry)]
        is_followed = asked.as_of is None and not is_pinned(picks[source])
        notes += [*read.entry.notes, *(read.behind_notice if is_followed else ())]
    entry = Calculated(
        id=name,
        name=name,
        pinned=pinned,
        inputs=inputs,
        batches=tuple(dict.fromkeys(batches)),
        caveats=tuple(dict.fromkeys(caveats)),
        notes=tuple(dict.fromkeys(notes)),
        payloads={},
    )
    run = in_steps.StepsCalculation(context, entry) if asked.function else in_sql.SqlCalculation(context, entry)
    run.source, run.views = asked.source, views
    run.definition = Definition(
        asked.function,
        asked.parameters,
        list(views),
        language="python" if asked.function else "sql",
        results={source: (read.id, output) for source, (read, output) in inner.items()},
        timezone=asked.timezone or None,
        timezone_named=bool(asked.timezone),
        picks=dict(picks),
        as_of=asked.as_of is not None,
        records={source: records_in(view) for source, view in views.items()},
    )
    if isinstance(run, in_sql.SqlCalculation):
        run.compute(asked.favoured, asked.widening)
    else:
        run.compute(asked.options)
    return run


def calculate(context: Context, name: str, asked: Asked) -> Calculation:
    """Run the source and store it. If nothing differs from the latest run under this name, that run is returned."""
    state, is_sql = context.ledger.as_of(asked.as_of), not asked.function
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise LabError(f"{name!r} cannot name a calculation: use up to 64 letters, digits, dots, - and _")
    if name.lower() in map(str.lower, context.state.feeds):
        raise LabError(f"{name} is a feed; give the calculation another name")
    if odd := [key for key, value in asked.parameters.items() if not isinstance(value, Parameter)]:
        raise LabError(f"parameter {odd[0]} must be text, an integer or a boolean, so that it is retained exactly")
    if asked.options and is_sql:
        raise LabError("options govern the records that steps keep, and a query keeps none")
    if asked.timezone and not is_sql:
        raise LabError("a time zone is for a query; steps name theirs where they use it")
    if is_sql and asked.as_of is None:
        picks, results = in_sql.tables_of(context, state, asked.source, asked.inputs)
        followed = [picks[each]["feed"] for each in results if not is_pinned(picks[each])]
        _refreshed(context, followed, {name: followed})
    pinned = context.ledger.as_of(asked.as_of).head

    def store() -> Calculated:
        run = unstored(context, context.ledger.as_of(pinned), name, asked)
        write = segments.write_as_is if is_sql else segments.write
        payloads = {key: write(context.files, frame.rechunk()) for key, frame in run.tables.items()}
        payloads["definition"] = context.files.put(msgspec.json.encode(run.definition))
        retained = {"source": context.files.put(asked.source.encode())}
        entry = replace(run.entry, pinned=pinned, payloads=payloads, retained=retained)

        def decide(latest: State) -> list[AnyEntry]:
            nonlocal entry
            earlier = runs(latest, name)
            if earlier and earlier[-1].id not in latest.purged and repeats(entry, earlier[-1], is_sql=is_sql):
                entry = earlier[-1]
                return []
            entry = replace(entry, id=f"{name}@{len(earlier) + 1}")
            return [entry]

        context.ledger.commit(decide)
        return entry

    return in_sql.opened(context, context.storage.persist(store))


def repeats(entry: Calculated, last: Calculated, *, is_sql: bool) -> bool:
    """A query's answer follows from its inputs, though its rows may come in another order."""
    payloads = last.payloads | {"definition": entry.payloads["definition"]} if is_sql else entry.payloads
    return last == replace(entry, id=last.id, pinned=last.pinned, payloads=payloads)


def refresh(context: Context, names: Iterable[str]) -> list[Calculation]:
    """Run again what is behind among these calculations and those that they read, or all. Returns the new runs."""
    state = context.ledger.refresh()
    asked = [find(context, state, name).name for name in names]
    return _refreshed(context, asked or [entry.name for entry in runs(state)], {})


def _refreshed(context: Context, names: list[str], new: dict[str, list[str]]) -> list[Calculation]:
    """`new` has a calculation that is about to be run, with those that it will read by their bare names."""
    reads, waiting = dict(new), list(names)
    for name in waiting:  # which grows
        if name not in reads:
            run = find(context, context.state, name)
            reads[name] = [run.followed[each] for each in run.followed if each in run.definition.results]
            waiting += reads[name]
    try:
        order = [name for name in TopologicalSorter(reads).static_order() if name not in new]
    except CycleError as error:
        circle = error.args[1]
        raise LabError(
            f"{' reads '.join(reversed(circle))}, so none of them could ever be up to date. Nothing was stored. "
            f'Name one run, as in "{find(context, context.state, circle[0]).id}".'
        ) from None
    made, failures = [], dict[str, str]()
    for name in order:
        run = find(context, context.ledger.refresh(), name)
        try:
            if failed := failures.keys() & reads[name]:
                raise Refused(f"it reads {min(failed)}.")
            if run.behind or run.changed:
                zone = run.timezone if run.definition.timezone_named else None
                asked = Asked(run.source, run.definition.function, run.picks, run.parameters, run.as_of, zone)
                again = calculate(context, name, asked)
                made += [again] if again.id != run.id else []
        except LabError as error:  # the others need not wait for it
            failures[name] = f"{run.id} cannot be brought up to date: {error}"
    if failures:
        raise Refused("\n".join([*failures.values(), f"New runs: {', '.join(run.id for run in made) or 'none'}."]))
    return made
