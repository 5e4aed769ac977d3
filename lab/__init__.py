"""A laboratory for traceable data pipelines."""

from importlib import import_module
from typing import TYPE_CHECKING

from lab.errors import ContractError, Damaged, LabError, NotFound, Refused, StoreError

if TYPE_CHECKING:
    from lab.api import Store
    from lab.feeds.contract import Contract

__all__ = ["Contract", "ContractError", "Damaged", "LabError", "NotFound", "Refused", "Store", "StoreError"]

# Imported on first use, so that a command pays only for the libraries it needs.
_HOMES = {"Contract": "lab.feeds.contract", "Store": "lab.api"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lab' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
