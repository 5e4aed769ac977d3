"""Which version and publication of a feed a calculation reads."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Required, TypeAlias, TypedDict

from lab.errors import LabError
from lab.pipeline.calendar import MaxAge, require_fresh_view
from lab.pipeline.context import Context
from lab.pipeline.results.view import View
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


def view_of(context: Context, state: State, pick: Pick) -> View:
    chosen = (pick.get("version"), pick.get("publication"), pick.get("effective_on"), pick.get("received_by"))
    view = View.of(context, state, pick["feed"], *chosen)
    view.require_publication()
    if "max_age" in pick:
        require_fresh_view(view, state, pick["max_age"])
    return view
