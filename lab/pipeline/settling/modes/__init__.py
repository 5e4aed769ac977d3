"""Feed modes. Each module answers one question: which records stand, given the batches in force?"""

from lab.pipeline.context import Context
from lab.pipeline.settling.modes.changes import ChangeSettler
from lab.pipeline.settling.modes.events import EventSettler
from lab.pipeline.settling.modes.replacing import ReplacementSettler
from lab.pipeline.settling.modes.window import WindowSettler
from lab.pipeline.settling.settle import Settler
from lab.pipeline.settling.versions import Interpreter
from lab.store.entries import Admitted
from lab.store.state import Feed

MODES: dict[str, type[Settler]] = {
    "events": EventSettler,
    "replace": ReplacementSettler,
    "changes": ChangeSettler,
    "window": WindowSettler,
}


def settler_for(
    context: Context, feed: Feed, version: str, interpreter: Interpreter | None = None, incoming: Admitted | None = None
) -> Settler:
    return MODES[feed.versions[version].declared.mode](context, feed, version, interpreter, incoming)
