"""`lab init`."""

import argparse

from lab.cli._parts import Commands, command, print_json


def register(commands: Commands) -> None:
    parser = command(commands, "init", init, store=False)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--encoding", default="utf-8", help="the file's encoding, such as cp1252 (default: utf-8)")
    parser.add_argument("--sheet", help="the sheet of a workbook (default: the fullest)")


def init(arguments: argparse.Namespace) -> None:
    """Print a draft contract for a file, with CHECK on what the file cannot settle."""
    from lab.feeds.draft.drafting import draft

    text = draft(arguments.file, arguments.encoding, arguments.sheet)
    if arguments.json:
        print_json({"contract": text})
    else:
        print(text, end="")
