"""Evidence: notebooks record observations and claims, and a pack keeps them for anyone to check."""

from lab.evidence.catalogue import example
from lab.evidence.collection import load
from lab.evidence.experiment import Experiment
from lab.evidence.tables import fingerprint

__all__ = ["Experiment", "example", "fingerprint", "load"]
