"""What a stored result was made from, and whether that is still true."""

from collections.abc import Iterator

from lab.store import entries as e
from lab.store.state import State


def described(result: e.Derived) -> list[str]:
    return [
        f"{source} = {used.feed} {used.version}" + (f" publication {used.publication}" if used.publication else "")
        for source, used in result.inputs.items()
    ]


def corrections(state: State, inputs: dict[str, e.Input], pinned: int) -> Iterator[tuple[int, str]]:
    """Each correction of inputs that were read as of a commit, with the commit that made it."""
    for used in inputs.values():
        for batch in (state.batches[name] for name in used.batches):
            if batch.admission is None:
                commit = max(commit.number for commit, entry in batch.history if isinstance(entry, e.Withdrawn))
                how = f"superseded by {batch.superseded_by.label}" if batch.superseded_by else "withdrawn"
                if commit > pinned:
                    yield commit, f"{batch.label} of {used.feed}, which has since been {how}"
        feed = state.feeds[used.feed]
        then = [version for commit, version in feed.promotions if commit <= pinned][-1]
        if used.version == then != feed.current:
            yield (
                feed.promotions[-1][0],
                f"output version {then} of {used.feed}, which {feed.current} has since replaced",
            )


def read_at(state: State, result: e.Derived) -> int:
    """The commit at which its feeds were read. For an export of a calculation, that is the calculation's."""
    if isinstance(result, e.Exported) and result.kind == "result":
        return state.derived[result.source].pinned
    return result.pinned


def outdated(state: State, result: e.Derived, after: int = 0) -> list[str]:
    """Why a result may no longer be true: the corrections of its inputs, or only those made after a commit."""
    found = corrections(state, result.inputs, read_at(state, result))
    return list(dict.fromkeys(f"{result.id} was made from {what}." for commit, what in found if commit > after))
