"""The ways from a node's wanted rows to the rows that went into them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from lab.lineage.sql.nodes import MEMBERS, TOKEN, WANTED, Edge, Node, aliased, same
from lab.lineage.sql.syntax import RESERVED

POSITION = f"{RESERVED}_position"
_OWN_ROW = f"JOIN {WANTED} w ON r.{TOKEN} IS NOT DISTINCT FROM w.{TOKEN}.own"  # of a window's rows `r`


def flags(sums: Mapping[str, str]) -> dict[str, str]:
    """For each sum, the name of its flag, and the condition that a value is missing."""
    return {f"{RESERVED}_missing{place}": missing for place, missing in enumerate(sums.values())}


def key_names(keys: Iterable[str]) -> dict[str, str]:
    """Expressions that rows are grouped or partitioned by, under the names that a token has them by."""
    return {f"{RESERVED}_key{place}": key for place, key in enumerate(keys)}


def held(child: Node, path: str = "") -> Edge:
    """The token holds the other, at `path`."""
    other = f"w.{TOKEN}{path}"
    links = f"SELECT w.{TOKEN} AS parent, {other} AS {TOKEN} FROM {WANTED} w WHERE {other} IS NOT NULL"
    return Edge(child, links, in_token=True, path=path)


def listed(child: Node, path: str, sums: Mapping[str, str]) -> Edge:
    """The token holds a list, at `path`, of structs that each have a token and the flags."""
    return Edge(child, _unnested(f"w.{TOKEN}{path}", f"{WANTED} w"), in_token=True, sums=sums)


def every(child: Node) -> Edge:
    """All rows of an uncorrelated subquery go into each row."""
    links = f"SELECT w.{TOKEN} AS parent, m.{TOKEN} FROM {WANTED} w, {child.whole} m"
    return Edge(child, links, f"SELECT {TOKEN} FROM {child.whole} WHERE EXISTS (FROM {WANTED})")


def matching(child: Node, columns: str, clause: str, keys: Mapping[str, str], sums: Mapping[str, str]) -> Edge:
    """The rows of a FROM clause that have the token's keys. Among its `columns` is each one's TOKEN."""
    members = f"SELECT {aliased({**keys, **flags(sums)}, columns)} {clause}"
    found = ", ".join(f"m.{name}" for name in (TOKEN, *flags(sums)))
    links = f"SELECT w.{TOKEN} AS parent, {found} FROM {MEMBERS} m {_with_keys(keys)}"
    children = f"SELECT {found} FROM {MEMBERS} m {f'SEMI {_with_keys(keys)}' if keys else ''}"
    return Edge(child, links, children, sums=sums, members=members, keys=list(keys))


def read(partition: Edge, window: str) -> Edge:
    """Of the rows that `partition` matches, those that a window reads. `window` lists them, as for `listed`."""
    rows = f"(SELECT {TOKEN}, {window} AS members FROM {MEMBERS} m SEMI {_with_keys(partition.keys)})"
    return replace(partition, links=_unnested("r.members", f"{rows} r {_OWN_ROW}"), children="")


def framed(partition: Edge, order: str, first: str, last: str) -> Edge:
    """An aggregate's frame, as the `first` and `last` POSITION in it, so that a running sum lists no row twice."""
    placed = f"SELECT m.*, row_number() OVER (ORDER BY {order}) AS {POSITION}"
    frames = f"SELECT {TOKEN}, {first} AS low, {last} AS high FROM placed"
    spans = (
        f"WITH placed AS MATERIALIZED ({placed} FROM {MEMBERS} m SEMI {_with_keys(partition.keys)}), "
        f"spans AS (SELECT w.{TOKEN} AS parent, low, high FROM ({frames}) r {_OWN_ROW}) "
        f"SELECT {', '.join([TOKEN, *flags(partition.sums)])}"
    )
    reach = "SELECT low, max(max(high)) OVER (ORDER BY low) AS reach FROM spans WHERE low IS NOT NULL GROUP BY low"
    return replace(
        partition,
        links=f"{spans}, parent FROM spans JOIN placed ON {POSITION} BETWEEN low AND high",
        children=f"{spans} FROM placed ASOF JOIN ({reach}) ON {POSITION} >= low WHERE {POSITION} <= reach",
    )


def _with_keys(keys: Iterable[str]) -> str:
    return f"JOIN {WANTED} w ON {same((f'm.{key}', f'w.{TOKEN}.{key}') for key in keys)}"


def _unnested(members: str, rows: str) -> str:
    each = f"SELECT w.{TOKEN} AS parent, unnest({members}) AS member FROM {rows}"
    return f"SELECT parent, member.* FROM ({each}) WHERE member IS NOT NULL"
