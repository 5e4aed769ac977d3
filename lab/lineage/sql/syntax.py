"""Queries as DuckDB's own parser sees them, so that no second parser can read one differently.

A tree is the JSON of `json_serialize_sql`. Trees are never changed in place.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from threading import Lock
from typing import Any, TypeAlias

import duckdb

from lab.errors import ContractError
from lab.quoting import literal, quoted

Tree: TypeAlias = dict[str, Any]

RESERVED = "__lab"  # starts every name that the rewriter adds
OPEN_PIVOT = f"{RESERVED}_values"  # stands for the values of a PIVOT that lists none
_AFTER_PIVOT_COLUMN = {"using", "group", "order", "limit", "union", "intersect", "except", ",", ")", ";", ""}
MAX_DEPTH = 64  # of queries within queries; a CTE counts as within the query that reads it
_parsing = Lock()


class Unsupported(ContractError):
    """A query that is refused, because its rows could not be explained exactly."""

    def __init__(self, construct: str, advice: str = "") -> None:
        super().__init__(f"the query uses {construct}. {advice or 'There is no rule for its lineage.'}")


def too_deep() -> Unsupported:
    return Unsupported(f"more than {MAX_DEPTH} levels of nesting", "Store its inner parts as calculations.")


@cache
def _parser() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, "enable_external_access": False})


def ask(query: str) -> list[tuple[Any, ...]]:
    """Ask DuckDB about SQL itself, on a connection that has no data."""
    with _parsing:
        return _parser().execute(query).fetchall()


@lru_cache(256)
def parse(text: str) -> Tree:
    """The one query in a text."""
    answer = json.loads(
        ask(f"SELECT json_serialize_sql({literal(_with_closed_pivots(text))})")[0][0], object_hook=_bare
    )
    if answer["error"] and answer["error_type"] == "parser":
        raise ContractError(f"the query cannot be read: {answer['error_message']}")
    if answer["error"] or len(answer["statements"]) != 1:
        raise ContractError("expected one SELECT query; use WITH for its parts")
    tree: Tree = answer["statements"][0]["node"]
    return tree


def words(text: str) -> list[tuple[int, str]]:
    """Each token but the comments, with its offset in the text's UTF-8."""
    encoded, tokens = text.encode(), duckdb.tokenize(text)
    ends = [*(start for start, _ in tokens[1:]), len(encoded)]
    return [
        (start, encoded[start:end].decode().strip())
        for (start, kind), end in zip(tokens, ends, strict=False)
        if kind != duckdb.token_type.comment
    ]


def _with_closed_pivots(text: str) -> str:
    """DuckDB has no tree for `PIVOT t ON x`, which is two statements to it. It has one for `ON x IN name`."""
    if "pivot" not in text.lower():
        return text
    encoded, places = text.encode(), []
    stages = [""]  # for each open bracket, how far into a PIVOT it is: "source", "column", "listed" or ""
    for start, word in [*words(text), (len(encoded), "")]:
        word = word.lower()
        if stages[-1] in ("column", "listed") and word in _AFTER_PIVOT_COLUMN:
            places += [start] if stages[-1] == "column" else []
            stages[-1] = "column" if word == "," else ""
        if word == "(":
            stages.append("")
        elif word == ")" and len(stages) > 1:
            stages.pop()
        elif word in ("pivot", "pivot_wider"):
            stages[-1] = "source"
        elif (stages[-1], word) == ("source", "on"):
            stages[-1] = "column"
        elif (stages[-1], word) == ("column", "in"):
            stages[-1] = "listed"
        elif stages[-1] == "source" and word in ("join", "select"):
            stages[-1] = ""
    for start in reversed(places):
        encoded = encoded[:start] + f"\nIN {OPEN_PIVOT} ".encode() + encoded[start:]
    return encoded.decode()


def _bare(part: Tree) -> Tree:
    """Without its place in the text, so that equal expressions have equal trees."""
    return {key: each for key, each in part.items() if not key.startswith("query_location")}


def expression(text: str) -> Tree:
    tree: Tree = parse(f"SELECT {text}")["select_list"][0]
    return tree


def column(*names: str) -> Tree:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": list(names)}


def query_text(query: Tree) -> str:
    return _text(json.dumps({"error": False, "statements": [{"node": query}]}))


@lru_cache(4096)
def _text(serialised: str) -> str:
    return str(ask(f"SELECT json_deserialize_sql({literal(serialised)})")[0][0])


def text_of(tree: Tree) -> str:
    """An expression as SQL, without its alias."""
    if tree["class"] == "COLUMN_REF":
        return ".".join(map(quoted, tree["column_names"]))
    return query_text(parse("SELECT 1") | {"select_list": [tree | {"alias": ""}]}).removeprefix("SELECT ")


def table_text(table: Tree) -> str:
    """An item of a FROM clause as SQL."""
    return query_text(parse("SELECT 1") | {"from_table": table}).removeprefix("SELECT 1 FROM ")


def order_text(order: Tree) -> str:
    direction = {"ASCENDING": " ASC", "DESCENDING": " DESC"}.get(order["type"], "")
    nulls = "" if order["null_order"] == "ORDER_DEFAULT" else " " + order["null_order"].replace("_", " ")
    return f"{text_of(order['expression'])}{direction}{nulls}"


def ascending(tree: Tree) -> Tree:
    return {"type": "ORDER_DEFAULT", "null_order": "ORDER_DEFAULT", "expression": tree}


def sort_key(orders: list[Tree]) -> str:
    """One value that sorts as several do. Given one, DuckDB finds a group's first rows without sorting the group."""
    parts = []
    for order in orders:
        direction = "desc" if order["type"] == "DESCENDING" else "asc"
        nulls = "first" if order["null_order"].endswith("FIRST") else "last"
        parts.append(f"{text_of(order['expression'])}, '{direction} nulls {nulls}'")
    return f"create_sort_key({', '.join(parts)})"


def everything(tree: Any, skipping: str = "") -> Iterator[Tree]:
    """Every part of a tree, outermost first, but for what is under one key."""
    if isinstance(tree, dict):
        yield tree
        tree = [part for key, part in tree.items() if key != skipping]
    for part in tree if isinstance(tree, list) else ():
        yield from everything(part, skipping)


def expressions(tree: Any, kind: str = "") -> list[Tree]:
    """Every expression in a tree, or those of one class, but none of those in its subqueries."""
    return [part for part in everything(tree, "subquery") if "class" in part and kind in ("", part["class"])]


def rewrite(tree: Any, rule: Callable[[Tree], Tree | None]) -> Any:
    """A copy in which each expression that `rule` answers for is replaced, and not looked into."""
    if not isinstance(tree, dict):
        return [rewrite(part, rule) for part in tree] if isinstance(tree, list) else tree
    if "class" in tree and (replaced := rule(tree)) is not None:
        return replaced | {"alias": tree["alias"]}
    return {key: part if key == "subquery" else rewrite(part, rule) for key, part in tree.items()}


def called(part: Tree) -> str:
    """The function that a part of a tree, or of a bound plan, calls; or nothing."""
    return str(part["qname"]["path"][-1] if "qname" in part else part.get("function_name", "")).lower()


def function_name(tree: Tree) -> str:
    """The same, unless it is called as a window."""
    return called(tree) if tree.get("class") == "FUNCTION" else ""


def arguments(call: Tree) -> list[Tree]:
    return [argument["expression"] for argument in call["arguments"]]


def with_arguments(call: Tree, *given: Tree) -> Tree:
    return call | {"arguments": [{"name": "", "expression": tree} for tree in given]}


def bare_name(tree: Tree) -> str:
    """The name in an unqualified column reference, in lower case; or nothing."""
    is_bare = tree.get("class") == "COLUMN_REF" and len(tree["column_names"]) == 1
    return str(tree["column_names"][0]).lower() if is_bare else ""


def ordinal(tree: Tree) -> int | None:
    """The place, from 0, that `GROUP BY 2` or `ORDER BY 2` means."""
    if tree["class"] == "CONSTANT" and tree["literal"]["kind"] == "INTEGER":
        return int(tree["literal"]["text"]) - 1
    return int(tree["index"]) - 1 if tree["class"] == "POSITIONAL_REFERENCE" else None
