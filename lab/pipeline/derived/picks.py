"""Moved to inputs.py."""

from lab.pipeline.derived.inputs import Inputs, Pick

__all__ = ["Inputs", "Pick"]
