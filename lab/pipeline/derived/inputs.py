"""What a stored result reads, and whether that is still true."""

from collections.abc import Mapping
from datetime import date, datetime, timedelta
from typing import Any, Required, TypeAlias, TypedDict, cast

import msgspec

from lab.errors import LabError
from lab.pipeline.calendar import MaxAge, require_fresh_view
from lab.pipeline.context import Context
from lab.pipeline.results.view import View
from lab.store import entries as e
from lab.store.state import State


class Pick(TypedDict, total=False):
    """One input. By default, the feed's current version and latest publication at the pinned commit."""

    feed: Required[str]
    version: str
    publication: int
    effective_on: date
    received_by: datetime
    max_age: MaxAge  # refuse if the data is older now, or with "calendar" if a later delivery is overdue


Inputs: TypeAlias = Mapping[str, str | Pick]


def pick_of(name: str, given: str | Pick) -> Pick:
    pick: Pick = {"feed": given} if isinstance(given, str) else {"feed": name} | given
    if odd := pick.keys() - Pick.__annotations__.keys():
        raise LabError(f"input {name} has no setting {min(odd)}; it has {', '.join(Pick.__annotations__)}")
    return pick


def is_pinned(pick: Pick) -> bool:
    """Whether it means the same rows whatever comes later: a version, a publication, a time, or one run."""
    return "@" in pick["feed"] or any(
        value is not None for key, value in pick.items() if key not in ("feed", "max_age")
    )


def decoded(pick: Mapping[str, Any]) -> Pick:
    """From JSON, which has its times as text."""
    times = {"effective_on": date, "received_by": datetime, "max_age": timedelta}
    typed: dict[str, Any] = {
        key: msgspec.convert(pick[key], times[key]) for key in times if pick.get(key) not in (None, "calendar")
    }
    return cast(Pick, {**pick, **typed})


def view_of(context: Context, state: State, pick: Pick) -> View:
    chosen = (pick.get("version"), pick.get("publication"), pick.get("effective_on"), pick.get("received_by"))
    view = View.of(context, state, pick["feed"], *chosen)
    view.require_publication()
    if "max_age" in pick:
        require_fresh_view(view, state, pick["max_age"])
    return view


def described(result: e.Derived) -> list[str]:
    return [
        f"{source} = {used.feed} {used.version}" + (f" publication {used.publication}" if used.publication else "")
        for source, used in result.inputs.items()
    ]


def read_at(state: State, result: e.Derived) -> int:
    """The commit at which its feeds were read. For an export of a calculation, that is the calculation's."""
    if isinstance(result, e.Exported) and result.kind == "result":
        return state.derived[result.source].pinned
    return result.pinned


def outdated(state: State, result: e.Derived, after: int = 0) -> list[str]:
    """Why a result may no longer be true: the corrections of its inputs, or only those made after a commit."""
    pinned, found = read_at(state, result), []
    for used in result.inputs.values():
        for batch in (state.batches[name] for name in used.batches if state.batches[name].admission is None):
            commit = max(commit.number for commit, entry in batch.history if isinstance(entry, e.Withdrawn))
            how = f"superseded by {batch.superseded_by.label}" if batch.superseded_by else "withdrawn"
            if commit > max(pinned, after):
                found.append(f"{batch.label} of {used.feed}, which has since been {how}")
        feed = state.feeds[used.feed]
        then = [version for commit, version in feed.promotions if commit <= pinned][-1]
        if used.version == then != feed.current and feed.promotions[-1][0] > after:
            found.append(f"output version {then} of {used.feed}, which {feed.current} has since replaced")
    return [f"{result.id} was made from {what}." for what in dict.fromkeys(found)]
