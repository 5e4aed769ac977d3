"""The ways from a node's wanted rows to the rows that went into them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lab.lineage.sql.nodes import TOKEN, Edge, Narrow, same
from lab.lineage.sql.syntax import RESERVED

POSITION = f"{RESERVED}_position"


@dataclass(eq=False)
class Held(Edge):
    """The token holds the other, at `path`."""

    path: str = ""
    in_token = True

    def links(self, wanted: str, narrow: Narrow) -> str:
        held = f"w.{TOKEN}{self.path}"
        return f"SELECT w.{TOKEN} AS parent, {held} AS {TOKEN} FROM {wanted} w WHERE {held} IS NOT NULL"


@dataclass(eq=False)
class Listed(Edge):
    """The token holds a list, at `path`, of structs that each have a token and the flags."""

    path: str
    in_token = True

    def links(self, wanted: str, narrow: Narrow) -> str:
        members = f"SELECT w.{TOKEN} AS parent, unnest(w.{TOKEN}{self.path}) AS member FROM {wanted} w"
        return f"SELECT parent, member.* FROM ({members})"


@dataclass(eq=False)
class Every(Edge):
    """All rows of an uncorrelated subquery go into each row."""

    def links(self, wanted: str, narrow: Narrow) -> str:
        return f"SELECT w.{TOKEN} AS parent, m.{TOKEN} FROM {wanted} w, {self.child.whole} m"

    def children(self, wanted: str, narrow: Narrow) -> str:
        return f"SELECT {TOKEN} FROM {self.child.whole} WHERE EXISTS (FROM {wanted})"


@dataclass(eq=False)
class Matching(Edge):
    """The `members` that have the token's keys. Each key is a column of theirs, and a field of the token.

    `sets` has the keys of each grouping set, under the condition on the token `w` that says that it is of that set.
    """

    members: str
    sets: Mapping[str, Sequence[str]]

    def links(self, wanted: str, narrow: Narrow) -> str:
        return self._joined(f"w.{TOKEN} AS parent, ", "JOIN", wanted, narrow)

    def children(self, wanted: str, narrow: Narrow) -> str:
        return self._joined("", "SEMI JOIN", wanted, narrow)

    def _joined(self, parent: str, join: str, wanted: str, narrow: Narrow) -> str:
        found, columns = [], ", ".join(f"m.{name}" for name in (TOKEN, *self.flags))
        for is_of_set, keys in self.sets.items():
            groups = f"(FROM {wanted} w WHERE {is_of_set})"
            pairs = [(f"m.{key}", f"w.{TOKEN}.{key}") for key in keys]
            members = f"(FROM ({self.members}) m WHERE {narrow(groups, pairs)})"
            matched = f"{join} {groups} w ON {same(pairs)}" if keys or parent else ""
            found.append(f"SELECT {parent}{columns} FROM {members} m {matched}")
        return " UNION ALL ".join(found)


@dataclass(eq=False)
class InPartition(Edge):
    """A window's edge. `rows` has the rows below, with the partition's `keys` as columns; the token has them too."""

    rows: str
    keys: Sequence[str]

    def partitions(self, wanted: str, narrow: Narrow) -> str:
        """The rows of the partitions that hold a wanted row."""
        pairs = [(f"m.{key}", f"w.{TOKEN}.{key}") for key in self.keys]
        rows = f"(FROM ({self.rows}) m WHERE {narrow(wanted, pairs)})"
        return f"(SELECT m.* FROM {rows} m SEMI JOIN {wanted} w ON {same(pairs)})"


@dataclass(eq=False)
class Read(InPartition):
    """The rows that a window reads. `window` lists them for each row, as `Listed` does."""

    window: str

    def links(self, wanted: str, narrow: Narrow) -> str:
        read = f"SELECT {TOKEN}, {self.window} AS members FROM {self.partitions(wanted, narrow)}"
        pairs = f"({read}) r JOIN {wanted} w ON r.{TOKEN} IS NOT DISTINCT FROM w.{TOKEN}.own"
        members = f"SELECT w.{TOKEN} AS parent, unnest(r.members) AS member FROM {pairs}"
        return f"SELECT parent, member.* FROM ({members}) WHERE member IS NOT NULL"


@dataclass(eq=False)
class Framed(InPartition):
    """An aggregate's frame, as the `first` and `last` POSITION in it, so that a running sum lists no row twice."""

    order: str
    first: str
    last: str

    def links(self, wanted: str, narrow: Narrow) -> str:
        return (
            f"{self._spans(wanted, narrow)} SELECT parent, {self._columns} "
            f"FROM spans JOIN placed ON {POSITION} BETWEEN low AND high"
        )

    def children(self, wanted: str, narrow: Narrow) -> str:
        reach = "SELECT low, max(max(high)) OVER (ORDER BY low) AS reach FROM spans WHERE low IS NOT NULL GROUP BY low"
        return (
            f"{self._spans(wanted, narrow)} SELECT {self._columns} "
            f"FROM placed ASOF JOIN ({reach}) ON {POSITION} >= low WHERE {POSITION} <= reach"
        )

    @property
    def _columns(self) -> str:
        return ", ".join([TOKEN, *self.flags])

    def _spans(self, wanted: str, narrow: Narrow) -> str:
        placed = f"SELECT *, row_number() OVER (ORDER BY {self.order}) AS {POSITION}"
        frames = f"SELECT {TOKEN}, {self.first} AS low, {self.last} AS high FROM placed"
        return (
            f"WITH placed AS MATERIALIZED ({placed} FROM {self.partitions(wanted, narrow)}), "
            f"spans AS (SELECT w.{TOKEN} AS parent, low, high FROM ({frames}) r "
            f"JOIN {wanted} w ON r.{TOKEN} IS NOT DISTINCT FROM w.{TOKEN}.own)"
        )
