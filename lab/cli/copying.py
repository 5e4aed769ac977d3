"""The command that copies a store."""

from argparse import Namespace

from lab.cli._parts import Commands, command, open_store, report


def register(commands: Commands) -> None:
    command(commands, "copy", copy).add_argument("destination", metavar="DESTINATION", help="a folder or a URL")


def copy(arguments: Namespace) -> None:
    """Copy the store, commit for commit. Run it again to catch up."""
    report(open_store(arguments).copy(arguments.destination), arguments)
