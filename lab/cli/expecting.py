"""The command for deliveries that should have come."""

from argparse import Namespace
from datetime import datetime

from lab.cli._parts import Commands, age, command, open_store, show
from lab.errors import LabError


def register(commands: Commands) -> None:
    parser = command(commands, "due", due)
    parser.add_argument("feeds", metavar="FEED|CONTRACT", nargs="*", help="default: every feed with a calendar")
    parser.add_argument("--max-age", type=age, metavar="36h", help="also fail if the usable data is older")
    parser.add_argument("--days", action="store_true", help="list each expected day, and what came for it")
    parser.add_argument("--at", type=datetime.fromisoformat, metavar="TIME", help="as things stood then; default: now")


def due(arguments: Namespace) -> int:
    """Compare each feed's calendar with what has been applied. Exits 1 if a feed is late or stale."""
    if arguments.days and arguments.max_age is not None:
        raise LabError("--days lists a calendar's days, and cannot go with --max-age")
    store = open_store(arguments)
    feeds = store.due(*arguments.feeds, now=arguments.at, max_age=arguments.max_age)
    show(store.arrivals(*arguments.feeds, now=arguments.at) if arguments.days else feeds, arguments)
    return int((feeds["status"] != "ok").any())
