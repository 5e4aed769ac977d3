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

from lab.errors import ContractError, LabError, Refused
from lab.lineage import Options
from lab.lineage.source_text import source_of
from lab.pipeline.context import Context
from lab.pipeline.derived import in_sql, in_steps
from lab.pipeline.derived.calculation import Calculation, find
from lab.pipeline.derived.inputs import Inputs, is_pinned
from lab.pipeline.derived.stored import Parameter, records_in, runs
from lab.store import segments
from lab.store.entries import AnyEntry, Calculated
from lab.store.state import State

Steps: TypeAlias = Callable[..., object] | str | Path


@dataclass(frozen=True)
class SourceCode:
    """The text to retain. `function` names what to call in Python source; SQL has none."""

    text: str
    function: str | None = None

    @classmethod
    def of(cls, steps: Steps | None, sql: str | None, python: str | None) -> "SourceCode":
        if [steps, sql, python].count(None) != 2:
            raise LabError("give one of a function or file, sql=TEXT and python=TEXT")
        if steps is None:
            return cls(sql) if sql is not None else cls(str(python), "calculate")
        if not isinstance(steps, str | Path):
            return cls(source_of(steps), steps.__name__)
        try:
            text = Path(steps).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            reason, first = getattr(error, "strerror", error), str(steps).strip().partition("\n")[0]
            advice = "" if isinstance(steps, Path) else " Source text is given as sql= or python=."
            raise ContractError(f"the file {first} cannot be read: {reason}.{advice}") from None
        return cls(text, None if Path(steps).suffix.lower() == ".sql" else "calculate")


def calculate(
    context: Context,
    name: str,
    source: SourceCode,
    inputs: Inputs,
    parameters: dict[str, Parameter],
    as_of: int | datetime | None = None,
    options: Options | None = None,
    timezone: str | None = None,
    favoured: pl.DataFrame | None = None,
    widening: bool = False,
) -> Calculation:
    """Run the source and store it. If nothing differs from the latest run under this name, that run is returned."""
    state = context.ledger.as_of(as_of)
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise LabError(f"{name!r} cannot name a calculation: use up to 64 letters, digits, dots, - and _")
    if name.lower() in map(str.lower, context.state.feeds):
        raise LabError(f"{name} is a feed; give the calculation another name")
    if odd := [key for key, value in parameters.items() if not isinstance(value, Parameter)]:
        raise LabError(f"parameter {odd[0]} must be text, an integer or a boolean, so that it is retained exactly")
    if options and source.function is None:
        raise LabError("options govern the records that steps keep, and a query keeps none")
    if timezone and source.function:
        raise LabError("a time zone is for a query; steps name theirs where they use it")
    if source.function is None and as_of is None:
        picks, results = in_sql.tables_of(context, state, source.text, inputs)
        followed = [picks[each]["feed"] for each in results if not is_pinned(picks[each])]
        _refreshed(context, followed, {name: followed})
    pinned = context.ledger.as_of(as_of).head

    def store() -> Calculated:
        then = context.ledger.as_of(pinned)
        if source.function is None:
            draft = in_sql.run(context, then, source.text, inputs, parameters, timezone, favoured, widening)
        else:
            draft = in_steps.run(context, then, source.text, source.function, inputs, parameters, options)
        write = segments.write if source.function else segments.write_as_is
        payloads = {key: write(context.files, frame.rechunk()) for key, frame in draft.tables.items()}
        records = {key: records_in(view) for key, view in draft.views.items()}
        draft.definition = msgspec.structs.replace(draft.definition, as_of=as_of is not None, records=records)
        payloads["definition"] = context.files.put(msgspec.json.encode(draft.definition))
        retained = {"source": context.files.put(source.text.encode())}
        entry = msgspec.structs.replace(draft.entry(name, pinned), payloads=payloads, retained=retained)

        def decide(latest: State) -> list[AnyEntry]:
            nonlocal entry
            earlier = runs(latest, name)
            last = earlier[-1] if earlier and earlier[-1].id not in latest.purged else None
            if last and repeats(entry, last, is_sql=source.function is None):
                entry = last
                return []
            entry = msgspec.structs.replace(entry, id=f"{name}@{len(earlier) + 1}")
            return [entry]

        context.ledger.commit(decide)
        return entry

    return Calculation(context, context.storage.persist(store))


def repeats(entry: Calculated, last: Calculated, *, is_sql: bool) -> bool:
    """A query's answer follows from its inputs, though its rows may come in another order."""
    payloads = last.payloads | {"definition": entry.payloads["definition"]} if is_sql else entry.payloads
    return last == msgspec.structs.replace(entry, id=last.id, pinned=last.pinned, payloads=payloads)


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
                source = SourceCode(run.source, run.definition.function or None)
                zone = run.timezone if run.definition.timezone_named else None
                again = calculate(context, name, source, run.picks, run.parameters, run.as_of, timezone=zone)
                made += [again] if again.id != run.id else []
        except LabError as error:  # the others need not wait for it
            failures[name] = f"{run.id} cannot be brought up to date: {error}"
    if failures:
        raise Refused("\n".join([*failures.values(), f"New runs: {', '.join(run.id for run in made) or 'none'}."]))
    return made


def unstored(
    context: Context,
    as_of: int | datetime | None,
    query: str,
    inputs: Inputs,
    parameters: dict[str, Parameter],
    feed: str | None,
    version: str | None,
    timezone: str | None,
) -> Calculation:
    """A query's result that can be explained like a stored one, and leaves nothing in the store."""
    state = context.ledger.as_of(as_of)
    pinned = state.head  # the latest state moves on whenever the ledger is read
    picks, _ = in_sql.tables_of(context, state, query, inputs, feed, version)
    draft = in_sql.run(context, state, query, picks, parameters, timezone)
    draft.definition = msgspec.structs.replace(draft.definition, as_of=as_of is not None)
    return Calculation(context, draft.entry("the query", pinned), draft)
