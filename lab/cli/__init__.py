"""The `lab` command. Each module here registers a group of commands and imports its libraries only when one runs."""

import argparse
import gc
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from lab.errors import LabError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lab", description="A laboratory for traceable data pipelines.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            import_module(f"{__name__}.{module.name}").register(commands)
    return parser


def run() -> int:
    """The entry point of a process that does nothing else."""
    # Importing the libraries makes many objects and no garbage. Searching them, then and at exit, is wasted.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a character that a file has
    status = main()
    gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        status = int(arguments.handler(arguments) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # as a shell reports SIGPIPE: files after the last one printed were not ingested
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("LAB_DEBUG"):
            raise
        named = isinstance(error, LabError | OSError)
        print(f"lab: {error}" if named else f"lab: {type(error).__name__}: {error}", file=sys.stderr)
        return error.exit_status if isinstance(error, LabError) else 2
