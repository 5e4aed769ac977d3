"""What a pipeline ought to hold, worked out a second time from the contract's TOML and the source files.

It uses only the standard library and tzdata, and shares no code with the pipeline, so that agreement means
something. It knows less than the pipeline does, and raises `Unreadable` rather than guess.
"""

from lab.trials.oracle.model import ModelDelivery, Oracle, Transform
from lab.trials.oracle.reading import Record, Unreadable
from lab.trials.oracle.streaming import tally_files
from lab.trials.oracle.tally import Tally

__all__ = ["ModelDelivery", "Oracle", "Record", "Tally", "Transform", "Unreadable", "tally_files"]
