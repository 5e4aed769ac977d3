"""A query as a graph of simple queries, in which every row has a name.

A *node* is one stage of the query: a table, a join, a grouping, some windows, a sort. Its SQL gives the stage's columns
and a *token*, which tells each row from the stage's other rows and is the same in every run. A table row's token is its
id, a joined row's holds the tokens of both sides, and a group's holds its keys.

An *edge* leads from a node's rows to the rows of another node that went into them. To explain a result row, its token
is *wanted*, and each edge in turn finds the tokens that are wanted below. Most edges only open the token. The rest run
a stage again for the wanted keys alone, so the lineage of other rows is never worked out.

A correlated node cannot be run by itself, so there a group's token lists its members outright.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import duckdb
from duckdb.sqltypes import DuckDBPyType

from lab.lineage.sql.syntax import MAX_DEPTH, RESERVED, Tree, Unsupported, too_deep
from lab.quoting import quoted

TOKEN = f"{RESERVED}_token"
MAX_WIDTH = 200  # each join of a result with itself doubles a token, and the time to follow it
MENTION = re.compile(rf"\b{RESERVED}_(whole|rows)(\d+)\b")
WANTED, MEMBERS = f"{RESERVED}_the_wanted", f"{RESERVED}_the_members"  # stand for relations, in an edge's SQL


def slot(place: int) -> str:
    """The name of a node's column. The user's names come back where the user's expressions need them."""
    return f"{RESERVED}_c{place}"


def slots(count: int) -> list[str]:
    return [slot(place) for place in range(count)]


def aliased(columns: Mapping[str, str], *more: str) -> str:
    return ", ".join([*(f"{value} AS {alias}" for alias, value in columns.items()), *more])


def select_list(values: Sequence[str], token: str) -> str:
    return aliased({slot(place): value for place, value in enumerate(values)} | {TOKEN: token})


def struct(fields: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{key}: {value}" for key, value in fields.items()) + "}" if fields else "0"


def same(pairs: Iterable[tuple[str, str]]) -> str:
    return " AND ".join(f"({left}) IS NOT DISTINCT FROM ({right})" for left, right in pairs) or "true"


def among(rows: str, tokens: str) -> str:
    """The rows of one relation whose token is in another."""
    return f"SELECT r.* FROM {rows} r SEMI JOIN {tokens} w ON r.{TOKEN} IS NOT DISTINCT FROM w.{TOKEN}"


@dataclass(eq=False)
class Edge:
    """Where rows are found by keys, MEMBERS stands for those of the `members` that may have a wanted row's keys."""

    child: "Node"
    links: str  # a query for each WANTED token as `parent`, beside each token that went into it, and its flags
    children: str = ""  # the same without `parent`, if that can be had for less
    in_token: bool = False  # whether following it only opens the token
    path: str | None = None  # where the token holds the other, if it holds just one
    sums: Mapping[str, str] = field(default_factory=dict)  # over the rows below; each has a flag for a missing value
    members: str = ""  # a query for the rows below, with the keys and flags as columns
    keys: Sequence[str] = ()  # which are also fields of the token
    of_rows: str = "true"  # the wanted rows `w` that it leads from: those of one grouping set


@dataclass(eq=False, repr=False)
class Node:
    number: int
    names: list[str]  # of the columns that the user sees; those after them are for later stages
    sql: str
    types: list[DuckDBPyType] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    correlated: bool = False
    width: int = 1  # how many tokens of tables and groups its own is made of
    below: list["Node"] = field(default_factory=list)  # itself and all whose rows go into it, parents first
    shared: bool = False  # a CTE, which DuckDB computes once however often it is read
    reduces: bool = False  # it has far fewer rows than it reads, as a rule
    table: str | None = None  # the input that a leaf reads
    proof: str | None = None  # its SQL in a proof, if that differs
    refusal: str | None = None  # why its rows cannot be explained; a condition may still read them

    def __post_init__(self) -> None:
        self.rows = f"{RESERVED}_rows{self.number}"  # how SQL mentions it; in a proof, only the rows recomputed
        self.whole = f"{RESERVED}_whole{self.number}"  # how a condition mentions it: all its rows, in a proof too
        self.wanted = f"{RESERVED}_wanted{self.number}"  # the view of its wanted tokens
        self.proven = f"{RESERVED}_proven{self.number}"  # the table of its recomputed rows
        self.slots = slots(len(self.types))

    @property
    def recomputed(self) -> str:
        """Its wanted rows, as a proof computes them."""
        return among(f"({self.proof or self.sql})", self.wanted)

    @property
    def titled(self) -> str:
        """A select list that gives its columns their names."""
        return ", ".join(f"{slot(place)} AS {quoted(title)}" for place, title in enumerate(self.names))


@dataclass
class Graph:
    """The nodes of one query, and the inputs that they may read."""

    connection: duckdb.DuckDBPyConnection
    tables: Mapping[str, "InputTable"]
    origin_named: bool
    limited: bool  # to MAX_DEPTH and MAX_WIDTH, as a new query is; one that is stored stays readable
    nodes: list[Node] = field(default_factory=list)
    breaks_ties: bool = False  # whether some stage's answer depends on the order of equal rows
    depth: int = 0  # of the query that is being planned
    kept: dict[int, str] = field(default_factory=dict)  # nodes whose rows are now in a table

    def mentioned(self, sql: str, how: str | None = None) -> Iterator[Node]:
        """The nodes that a text mentions; or only those that it mentions as "rows", or as "whole"."""
        return (self.nodes[int(match[2])] for match in MENTION.finditer(sql) if how in (None, match[1]))

    def expand(self, sql: str, *, proving: bool = False) -> str:
        """A query that mentions nodes, as one that DuckDB can run."""
        shared: dict[str, str] = {}

        def inline(text: str, proving: bool) -> str:
            return MENTION.sub(lambda match: relation(self.nodes[int(match[2])], proving and match[1] == "rows"), text)

        def relation(node: Node, proving: bool) -> str:
            if proving:
                return f"({inline(node.recomputed, True)})" if node.correlated else node.proven
            if node.number in self.kept:
                return self.kept[node.number]
            if not node.shared or node.correlated:
                return f"({inline(node.sql, False)})"
            if (cte := f"{RESERVED}_cte{node.number}") not in shared:
                shared[cte] = inline(node.sql, False)
            return cte

        body = inline(sql, proving)
        ctes = ", ".join(f"{cte} AS ({text})" for cte, text in shared.items())
        return f"WITH {ctes} FROM ({body})" if shared else body

    def describe(self, sql: str, outer: Sequence[str] = ()) -> duckdb.DuckDBPyRelation:
        """Bind a query without running it. `outer` has the FROM clauses that it may be correlated with."""
        for clause in reversed(outer):
            sql = f"SELECT {RESERVED}_inner.* FROM {clause}, LATERAL ({sql}) {RESERVED}_inner"
        return self.connection.sql(self.expand(sql))


@dataclass(frozen=True)
class InputTable:
    """An input. `relation` has the `columns`, the `origin` columns that are there when named, and a TOKEN."""

    name: str
    relation: str
    columns: Sequence[str]
    origin: Sequence[str] = ()


@dataclass(frozen=True)
class Scope:
    """Where a query stands: the CTEs that it can see, and the FROM clauses of the queries around it."""

    graph: Graph
    planner: Callable[[Tree, "Scope"], Node]
    ctes: Mapping[str, Callable[[], Node]] = field(default_factory=dict)
    outer: tuple[str, ...] = ()

    def plan(self, query: Tree) -> Node:
        if self.graph.limited and self.graph.depth == MAX_DEPTH:
            raise too_deep()
        self.graph.depth += 1
        node = self.planner(query, self)
        self.graph.depth -= 1
        return node

    def inside(self, clause: str) -> "Scope":
        return replace(self, outer=(*self.outer, clause)) if clause else self

    def describe(self, sql: str) -> duckdb.DuckDBPyRelation:
        return self.graph.describe(sql, self.outer)

    def is_correlated(self, sql: str) -> bool:
        try:
            if self.outer:
                self.graph.describe(sql)
        except duckdb.BinderException:
            return True
        return False

    def add(self, names: Sequence[str], sql: str, *edges: Edge) -> Node:
        width = sum(edge.child.width for edge in edges if edge.in_token) or 1
        if self.graph.limited and width > MAX_WIDTH:
            what = f"joins or unions that together read tables more than {MAX_WIDTH} times"
            raise Unsupported(what, "Store its inner parts as calculations.")
        types = self.describe(sql).types[:-1]
        node = Node(len(self.graph.nodes), list(names), sql, types, list(edges), self.is_correlated(sql), width)
        node.below = sorted({node}.union(*(edge.child.below for edge in edges)), key=lambda each: -each.number)
        self.graph.nodes.append(node)
        return node
