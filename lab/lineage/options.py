"""How much of a run is written out item by item. No option changes the result, its links or its counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from lab.errors import LabError

if TYPE_CHECKING:
    from lab.lineage.sinks import LineageSink


@dataclass(frozen=True, kw_only=True)
class Options:
    sample_every: int = 1
    sampling: Literal["deterministic", "random"] = "deterministic"
    seed: int | None = None
    intermediate: bool = True  # a record for each step passed, and not only for the ends
    snapshots: bool = False  # each row before and after its step: the only place where values enter the lineage
    redact: bool | Sequence[str] = False  # every column, or those named and all that are computed from them
    cap: int | None = None  # rows of links and records held in memory
    overflow: Literal["degrade", "warn", "strict"] = "degrade"
    spill_to: str | None = None  # default: the system's temporary folder
    sinks: Sequence[LineageSink] = ()

    def __post_init__(self) -> None:
        for broken, message in (
            (self.sample_every < 1, "sample_every must be at least 1"),
            (self.sampling not in ("deterministic", "random"), 'sampling must be "deterministic" or "random"'),
            (self.overflow not in ("degrade", "warn", "strict"), 'overflow must be "degrade", "warn" or "strict"'),
            (self.cap is not None and self.cap < 0, "cap must not be negative"),
            (isinstance(self.redact, str), "redact takes True or a list of columns"),
        ):
            if broken:
                raise LabError(message)

    def but(self, **changes: Any) -> Options:
        return replace(self, **changes)


FAST = Options(sample_every=100, intermediate=False)
COMPLETE = Options(snapshots=True)
