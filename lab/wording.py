"""What every layer needs in order to speak to people: a count in words, and the log that notices go to."""

import logging

notices = logging.getLogger("lab")


def counted(count: int, one: str, many: str | None = None) -> str:
    """A count with the words that agree with it: "1 batch", "1,200 batches".

    Give `many` unless the plural only adds "s" or "es" at the end: `counted(n, "row is", "rows are")`.
    """
    regular = one + ("es" if one.endswith(("s", "x", "ch", "sh")) else "s")
    return f"{count:,} {one if count == 1 else many or regular}"
