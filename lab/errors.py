"""Refusals. Bad records and failed checks are data, and are never raised."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class LabError(Exception):
    """A wrong call. `facts` holds what the message says, for programs."""

    exit_status = 2

    def __init__(self, message: str, **facts: Any) -> None:
        super().__init__(message)
        self.facts = facts


class ContractError(LabError):
    """A contract or transformation that cannot be used."""


class StoreError(LabError):
    """A store that cannot be opened, reached or written."""


class Damaged(StoreError):
    """Stored bytes are missing, or are not the ones that were written."""


class NotFound(LabError):
    """Nothing matched."""

    exit_status = 1


class Refused(LabError):
    """The call was sound, and the state of the data does not allow it."""

    exit_status = 1


class Overtaken(Refused):
    """Another writer removed what this call was building on, so it must start again."""


@contextmanager
def needing_cluster() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise LabError(f"{error.name} is not installed; it comes with the `cluster` extra") from None
