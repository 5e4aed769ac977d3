"""Steps that are kept as Python source, so that a later process can run exactly what an earlier one ran."""

import inspect
import symtable
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import polars as pl

from lab.errors import ContractError, LabError
from lab.lineage.engine import ordered
from lab.lineage.steps import Step
from lab.lineage.stream import Stream, sinks

FILE_NAME = "<steps>"
SCOPE = {"pl": pl, "Decimal": Decimal, "Stream": Stream}


def source_of(function: Callable[..., object]) -> str:
    """A function's text, if that text alone means the same as the function."""
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise ContractError("steps must be a function written with def, a file or source text")
    try:
        text = textwrap.dedent(inspect.getsource(function))
        module = symtable.symtable(text, FILE_NAME, "exec")
    except (OSError, SyntaxError) as error:
        raise ContractError(f"the source of {function.__name__} cannot be read ({error}); give a file") from None
    around = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    used = set(_global_names(module)) - {function.__name__}
    if outside := sorted(name for name in used if name in around and around[name] is not SCOPE.get(name, ...)):
        raise ContractError(
            f"{function.__name__} uses {', '.join(outside)} from outside itself, and only its own text is retained; "
            "define or import that inside the function, or pass it as a parameter"
        )
    return text


def load_function(text: str, name: str) -> Callable[..., Any]:
    scope: dict[str, Any] = SCOPE | {"__name__": "steps"}
    with _explained(name):
        exec(compile(text, FILE_NAME, "exec", dont_inherit=True), scope)
        if not callable(function := scope.get(name)):
            raise ContractError(f"the source must define a function called {name}")
    return function  # type: ignore[no-any-return]


def build(function: Callable[..., Any], name: str, inputs: Sequence[str]) -> list[Step]:
    """Call `function` with a Stream for each input, by keyword, and give the sinks of what it returns."""
    with _explained(name):
        returned = function(**{source: Stream(Step(source, "source")) for source in inputs})
        if isinstance(returned, Mapping):
            returned = [stream.sink(output) for output, stream in returned.items()]
        ends = sinks(returned if isinstance(returned, list | tuple) else [returned])
    for step in ordered(ends):
        if step.frame is not None:
            raise ContractError(f"{name} makes a source of its own, {step.name}; ingest that as a feed")
        if step.to:
            raise ContractError(f"{name} must return its result and deliver it nowhere else, as {step.name} does")
    return ends


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE_NAME]
        place = f", line {lines[-1]}" if lines else ""
        cause = error if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
        raise ContractError(f"{name} cannot be used{place}: {cause}") from error


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _global_names(child)
