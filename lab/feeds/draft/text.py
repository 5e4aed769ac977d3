"""A draft as TOML. A line that needs a person's decision is marked CHECK."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from lab.feeds.terms import Section


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def toml(value: Any) -> str:
    if isinstance(value, Section):
        said = msgspec.to_builtins(value)
        value = {
            key: said[key] for key in sorted(said, key=lambda key: {"type": 0, "scale": 1, "header": 2}.get(key, 3))
        }
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, str) and "\\" in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return printable(json.dumps(value, ensure_ascii=False))


def setting(key: str, value: Any, *doubts: str, active: bool = True) -> str:
    return checked(f"{'' if active else '# '}{key} = {toml(value)}", doubts)


def checked(line: str, doubts: Iterable[str]) -> str:
    said = "; ".join(doubts)
    return f"{line}  # CHECK: {printable(said)}" if said else line


def comments(lines: Iterable[str]) -> list[str]:
    return [f"# {printable(line)}" for line in lines]
