"""Making a calculation: steps over whole feeds as of one commit, stored with their source, inputs and lineage."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Required, TypeAlias, TypedDict

import msgspec
import polars as pl

from lab.errors import ContractError, LabError, NotFound, Refused
from lab.lineage import Options, Run
from lab.lineage.authored import load_function, source_of
from lab.lineage.engine import execute
from lab.lineage.links import OUTCOMES, packed
from lab.pipeline.calculated import ORIGIN, Calculation, Definition, Parameter, described
from lab.pipeline.calendar import MaxAge, require_fresh_view
from lab.pipeline.context import Context, notices
from lab.pipeline.results.tables import COUNT, FLAG, TEXT, TIME, table
from lab.pipeline.results.view import View
from lab.store import segments
from lab.store.entries import AnyEntry, Calculated
from lab.store.state import State

if TYPE_CHECKING:
    from lab.api import Store


class Pick(TypedDict, total=False):
    """One input. By default, the feed's current version and latest publication at the pinned commit."""

    feed: Required[str]
    version: str
    publication: int
    effective_on: date
    received_by: datetime
    max_age: MaxAge  # refuse if the data is older now, or with "calendar" if a later delivery is overdue


Steps: TypeAlias = Callable[..., object] | str | Path
Inputs: TypeAlias = Mapping[str, str | Pick]


def calculate(
    context: Context,
    name: str,
    steps: Steps,
    inputs: Inputs,
    parameters: Mapping[str, Parameter],
    state: State,
    options: Options | None,
) -> Calculation:
    """Run the steps over `state`. If nothing differs from the latest run under this name, that run is returned."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise LabError(f"{name!r} cannot name a calculation: use up to 64 letters, digits, dots, - and _")
    if name in context.state.feeds:
        raise LabError(f"{name} is a feed; give the calculation another name")
    if odd := [key for key, value in parameters.items() if not isinstance(value, Parameter)]:
        raise LabError(f"parameter {odd[0]} must be text, an integer or a boolean, so that it is retained exactly")
    text, function = read_steps(steps)
    picks = input_picks(text, function, inputs, parameters)
    pinned, views = state.head, {source: view_of(context, state, pick) for source, pick in picks.items()}
    definition = Definition(function, dict(parameters), list(views))
    ends = definition.build(text)

    def store(since: int) -> Calculated:
        if purged := [view.feed for view in views.values() if view.purged]:
            raise Refused(f"records of {purged[0]} were purged, so a result over them would be wrong. None was stored.")
        traced = {source: view.traced() for source, view in views.items()}
        run = execute(ends, options or Options(), {source: frame.drop(ORIGIN) for source, frame in traced.items()})
        if unused := [source for source in views if source not in run.sources]:
            raise ContractError(f"{function} takes {unused[0]} and no result depends on it; leave it out")
        tables = {f"origin/{source}": frame.select(ORIGIN) for source, frame in traced.items()}
        tables |= {f"output/{output}": frame for output, frame in run.outputs.items()}
        tables |= {f"dead/{step}": frame for step, frame in run.dead_letters.items()}
        tables |= {f"links/{step}": packed(links()).collect() for step, links in run.tables.items()}
        ran = msgspec.structs.replace(definition, steps=list(run.steps.values()))
        payloads = {key: segments.write(context.files, frame.rechunk()) for key, frame in tables.items()}
        entry = Calculated(
            id="",
            name=name,
            pinned=pinned,
            inputs={source: view.as_input() for source, view in views.items()},
            batches=tuple(dict.fromkeys(part.batch for view in views.values() for part in view.retained)),
            caveats=(*(caveat for view in views.values() for caveat in view.caveats), *losses(run)),
            payloads=payloads | {"definition": context.files.put(msgspec.json.encode(ran))},
            retained={"source": context.files.put(text.encode())},
        )

        def decide(latest: State) -> list[AnyEntry]:
            nonlocal entry
            earlier = runs(latest, name)
            last = earlier[-1] if earlier and earlier[-1].id not in latest.purged else None
            if last and last == msgspec.structs.replace(entry, id=last.id, pinned=last.pinned):
                entry = last
                return []
            entry = msgspec.structs.replace(entry, id=f"{name}@{len(earlier) + 1}")
            return [entry]

        context.ledger.commit(decide, since=since)
        return entry

    entry = context.storage.persist(store)
    for caveat in entry.caveats:
        notices.warning(caveat)
    return Calculation(context, entry)


def read_steps(steps: Steps) -> tuple[str, str]:
    """The source to retain, and the name of the function in it."""
    if not isinstance(steps, str | Path):
        return source_of(steps), steps.__name__
    if isinstance(steps, str) and "def calculate" in steps:
        return steps, "calculate"
    if "\n" in str(steps):
        raise ContractError("the source must define a function called calculate")
    try:
        return Path(steps).read_text(encoding="utf-8-sig"), "calculate"
    except (OSError, UnicodeDecodeError) as error:
        raise ContractError(f"the steps in {steps} cannot be read: {error}") from None


def input_picks(text: str, function: str, inputs: Inputs, parameters: Mapping[str, Parameter]) -> dict[str, Pick]:
    """Each argument of the function that is no parameter is an input: by default, the feed of that name."""
    arguments = inspect.signature(load_function(text, function)).parameters
    if unknown := [name for name in (*inputs, *parameters) if name not in arguments]:
        raise ContractError(f"{function} has no argument {unknown[0]}; it has {', '.join(arguments)}")
    if both := inputs.keys() & parameters.keys():
        raise LabError(f"{min(both)} is given both as an input and as a parameter")
    picks: dict[str, Pick] = {}
    for name, argument in arguments.items():
        if name in inputs or (name not in parameters and argument.default is argument.empty):
            given = inputs.get(name, name)
            picks[name] = {"feed": given} if isinstance(given, str) else {"feed": name} | given
            if odd := picks[name].keys() - Pick.__annotations__.keys():
                raise LabError(f"input {name} has no setting {min(odd)}; it has {', '.join(Pick.__annotations__)}")
    return picks


def view_of(context: Context, state: State, pick: Pick) -> View:
    chosen = (pick.get("version"), pick.get("publication"), pick.get("effective_on"), pick.get("received_by"))
    view = View.of(context, state, pick["feed"], *chosen)
    view.require_publication()
    if "max_age" in pick:
        require_fresh_view(view, state, pick["max_age"])
    return view


def losses(run: Run) -> list[str]:
    """Rows that a step lost, as opposed to those it was meant to leave out."""
    if not any(step.kind in ("apply", "queue") for step in run.steps.values()):
        return []
    return [
        f"{step[outcome]:,} rows ended as {outcome} at step {step['step']}, and are not in the result."
        for step in run.health().iter_rows(named=True)
        for outcome in OUTCOMES[1:4]
        if step[outcome]
    ]


def runs(state: State, name: str | None = None) -> list[Calculated]:
    """Stored calculations, oldest first: all, those with a name, or the one with an id such as `value@2`."""
    stored = (entry for entry in state.derived.values() if isinstance(entry, Calculated))
    return [entry for entry in stored if name in (None, entry.name, entry.id)]


def find(context: Context, state: State, name: str) -> Calculation:
    if not (found := runs(state, name)):
        known = ", ".join(entry.id for entry in runs(state)) or "none"
        raise NotFound(f"no calculation is called {name}; this store has {known}", calculation=name)
    return Calculation(context, found[-1])


def listing(state: State) -> pl.DataFrame:
    rows = [
        {
            "calculation": entry.id,
            "name": entry.name,
            "pinned": entry.pinned,
            "inputs": "; ".join(described(entry)),
            "purged": entry.id in state.purged,
            "stored_at": commit.at,
            "source": entry.retained["source"],
            "caveats": " ".join(entry.caveats) or None,
        }
        for commit, entry in state.log(Calculated)
    ]
    run = {"calculation": TEXT, "name": TEXT, "pinned": COUNT, "inputs": TEXT}
    return table(rows, **run, purged=FLAG, stored_at=TIME, source=TEXT, caveats=TEXT)


REACHED = pl.Schema(
    {"calculation": TEXT, "input": TEXT, "output_version": TEXT, "record": COUNT}
    | {"outcome": TEXT, "step": TEXT, "detail": TEXT, "row": COUNT, "values": TEXT}
)


def reached(store: Store, feed: str, batch: str, records: Sequence[int] | pl.Series | None = None) -> pl.DataFrame:
    """What some records of a batch, or all, came to in every stored calculation that read them.

    Outcome `emitted` names a result: its output (`step`), `row`, and `values` as JSON. A record that reached none has
    the outcome and step at which its trail stopped. A calculation that was purged has one row, with outcome `purged`.
    """
    found = [REACHED.to_frame()]
    for entry in runs(store.context.ledger.refresh()):
        calculation = Calculation(store.context, entry)
        for source, used in entry.inputs.items():
            if used.feed == feed and batch in used.batches:
                ends = pl.DataFrame({"outcome": ["purged"]})
                if not calculation.purged:
                    ends = calculation.reached(source, batch, records)
                named = {"calculation": entry.id, "input": source, "output_version": used.version}
                found.append(ends.with_columns(**{name: pl.lit(value) for name, value in named.items()}))
    return pl.concat(found, how="diagonal")
