"""Steps that are kept as Python source, so that a later process can run exactly what an earlier one ran."""

import traceback
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import polars as pl

from lab.errors import ContractError, LabError
from lab.lineage.engine import ordered
from lab.lineage.steps import Source, Step
from lab.lineage.stream import Stream, sinks

FILE_NAME = "<steps>"


def load_steps(text: str, function: str, inputs: Sequence[str], *, by_name: bool) -> list[Step]:
    """Run `text`, call its `function` with a Stream for each input, and give the sinks of what that returns."""
    streams = {name: Stream(Source(name, ())) for name in inputs}
    scope: dict[str, Any] = {"pl": pl, "Decimal": Decimal, "Stream": Stream, "__name__": "steps"}
    try:
        exec(compile(text, FILE_NAME, "exec", dont_inherit=True), scope)
        if not callable(scope.get(function)):
            raise ContractError(f"the source must define {function}({', '.join(inputs)})")
        returned = scope[function](**streams) if by_name else scope[function](*streams.values())
        if isinstance(returned, Mapping):
            returned = [stream.sink(name) for name, stream in returned.items()]
        ends = sinks(returned if isinstance(returned, list | tuple) else [returned])
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE_NAME]
        place = f", line {lines[-1]}" if lines else ""
        cause = error if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
        raise ContractError(f"{function} cannot be used{place}: {cause}") from error
    for step in ordered(ends):
        if isinstance(step, Source) and step.frame is not None:
            raise ContractError(f"{function} makes a source of its own, {step.name}; ingest that as a feed")
    return ends
