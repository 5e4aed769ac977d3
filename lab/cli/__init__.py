"""The `lab` command. Each section of docs/commands.md has a module here.

A command imports its libraries in its own body, so that no other command waits for them.
"""

import gc
import io
import logging
import os
import sys
from collections.abc import Sequence

import click

from lab.cli import delivering, deriving, experimenting, keeping, reading, trials  # noqa: F401  # adds to a section
from lab.errors import LabError
from lab.wording import notices

SECTIONS = [delivering.section, reading.section, deriving.section, keeping.section, experimenting.section]


class BySection(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in SECTIONS:
            with formatter.section(section.title):
                formatter.write_dl([(name, c.get_short_help_str(limit=200)) for name, c in section.commands.items()])


class NoRepeats(logging.Filter):
    """A command may make several reads, and each warns of the same thing."""

    last = ""

    def filter(self, record: logging.LogRecord) -> bool:
        before, self.last = self.last, record.getMessage()
        return self.last != before


@click.group(
    cls=BySection,
    commands={name: command for section in SECTIONS for name, command in section.commands.items()},
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True},
)
@click.version_option(package_name="traceable-lab", message="lab %(version)s")
def lab() -> None:
    """A laboratory for traceable data pipelines. `lab COMMAND --help` lists a command's options."""


def run() -> int:
    """The entry point of a process that does nothing else."""
    # Importing the libraries makes many objects and no garbage. Searching them, then and at exit, is wasted.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a character that a file has
    notices.addFilter(NoRepeats())
    status = main()
    gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. click's own `main` would give Ctrl-C the status of held data."""
    try:
        with lab.make_context("lab", list(sys.argv[1:] if argv is None else argv)) as context:
            status = int(lab.invoke(context) or 0)
        sys.stdout.flush()
        return status
    except click.exceptions.Exit as finished:  # after --help or --version
        return finished.exit_code
    except click.ClickException as error:
        error.show()
        return 2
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
