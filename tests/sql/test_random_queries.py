"""Random queries, answered by the rewriter and by the obvious design: a set of records on every row, in plain Python.

Every relation has the integer columns k, v and w, with few values, so that NULLs, repeats, ties and empty groups are
the rule. LAB_SQL_SEEDS tries more queries.
"""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from random import Random

import polars as pl
import pytest

LAST = (1,)  # sorts after every `known`


def known(value):
    return LAST if value is None else (0, value)


@dataclass(frozen=True)
class Row:
    k: int | None
    v: int | None
    w: int | None
    behind: frozenset = frozenset()
    order: tuple = ()  # how ties fall

    @property
    def values(self):
        return self.k, self.v, self.w


ABSENT = Row(None, None, None)


def behind(rows):
    return frozenset().union(*(row.behind for row in rows))


def total(rows):
    values = [row.v for row in rows if row.v is not None]
    return sum(values) if values else None


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def by_w(rows):
    return sorted(rows, key=lambda row: (known(row.w), row.order))


def equal(a, b):
    return a is not None and a == b


def distinct(rows):
    return [
        Row(*key, behind(group), tuple(map(known, key))) for key, group in grouped(rows, lambda r: r.values).items()
    ]


class Naive:
    """Each method gives a query's text and its rows."""

    def __init__(self, seed):
        self.random = Random(seed)
        value = lambda: self.random.choice([None, 0, 1, 1, 2, 2, 3])  # noqa: E731
        sizes = {"t": self.random.randint(4, 8), "u": self.random.choice([0, 3, 5, 6])}
        self.tables = {
            name: [Row(value(), value(), value(), frozenset({(name, n)}), (n,)) for n in range(1, size + 1)]
            for name, size in sizes.items()
        }

    def frames(self):
        schema = dict.fromkeys("kvw", pl.Int64)
        return {
            name: pl.DataFrame([r.values for r in rows], schema, orient="row") for name, rows in self.tables.items()
        }

    def pick(self, *choices):
        return self.random.choice(choices)

    def relation(self, depth):
        if depth <= 0:
            name = self.pick("t", "t", "u")
            return name, self.tables[name]
        text, rows = self.random.choice(self.CONSTRUCTS)(self, depth - 1)
        return f"({text})", rows

    def two(self, depth):
        return *self.relation(depth), *self.relation(self.random.randint(0, depth))

    def filter(self, depth):
        a, rows = self.relation(depth)
        kept = [replace(row, v=row.w, w=row.v) for row in rows if row.w != 1]
        return f"FROM {a} SELECT k, w AS v, v AS w WHERE w IS DISTINCT FROM 1", kept

    def join(self, depth):
        a, left, b, right = self.two(depth)
        kind = self.pick("INNER", "LEFT", "RIGHT", "FULL")
        pairs = [(x, y) for x in left for y in right if equal(x.k, y.k)]
        if kind in ("LEFT", "FULL"):
            pairs += [(x, None) for x in left if not any(equal(x.k, y.k) for y in right)]
        if kind in ("RIGHT", "FULL"):
            pairs += [(None, y) for y in right if not any(equal(x.k, y.k) for x in left)]
        rows = [
            Row((x or y).k, (x or ABSENT).v, (y or ABSENT).w, behind([x or ABSENT, y or ABSENT]), order)
            for x, y in pairs
            for order in [(known(x and x.order), known(y and y.order))]
        ]
        return f"SELECT * EXCLUDE (a.w, b.v) FROM {a} a {kind} JOIN {b} b USING (k)", rows

    def condition(self, depth):
        a, left, b, right = self.two(depth)
        text, keep = self.pick(
            (f"SEMI JOIN {b} b ON a.k = b.v", True),
            (f"ANTI JOIN {b} b ON a.k = b.v", False),
            (f"WHERE k IN (SELECT v FROM {b})", True),
            (f"WHERE NOT EXISTS (FROM {b} b WHERE b.v = a.k)", False),
        )
        return f"FROM {a} a {text}", [x for x in left if any(equal(x.k, y.v) for y in right) == keep]

    def group(self, depth):
        a, rows = self.relation(depth)
        by, fewest = self.pick("k", "1", "ALL", "g"), self.pick(0, 0, 1)
        made = [
            Row(k, total(group), by_w(group)[0].v, behind(group), (known(k),))
            for k, group in grouped(rows, lambda row: row.k).items()
            if len(group) > fewest
        ]
        inner = f"SELECT k AS g, sum(v)::BIGINT, first(v ORDER BY w) FROM {a} GROUP BY {by} HAVING count(*) > {fewest}"
        return f"FROM ({inner}) x(k, v, w)", made

    def aggregate(self, depth):
        a, rows = self.relation(depth)
        rows = [row for row in rows if row.k == 2]
        text = f"SELECT count(*) AS k, sum(v)::BIGINT AS v, count(w) AS w FROM {a} x WHERE x.k = 2"
        return text, [Row(len(rows), total(rows), sum(row.w is not None for row in rows), behind(rows))]

    def cube(self, depth):
        a, rows = self.relation(depth)
        word, absences = self.pick(("ROLLUP", (0, 1, 3)), ("CUBE", (0, 1, 2, 3)))
        made = []
        for absent in absences:
            groups = grouped(rows, lambda r, absent=absent: (None if absent & 2 else r.k, None if absent & 1 else r.w))
            for (k, w), group in ({(None, None): rows} if absent == 3 else groups).items():
                made.append(Row(k, total(group), w, behind(group), (known(k), known(w), absent)))
        return f"SELECT k, sum(v)::BIGINT AS v, w FROM {a} GROUP BY {word} (k, w)", made

    def distinct(self, depth):
        a, rows = self.relation(depth)
        return f"SELECT DISTINCT k, v, k AS w FROM {a}", distinct([replace(row, w=row.k) for row in rows])

    def set_operation(self, depth):
        a, left, b, right = self.two(depth)
        left, right = ([replace(row, v=0, w=0) for row in side] for side in (left, right))
        word = self.pick("UNION ALL", "UNION", "INTERSECT", "EXCEPT", "INTERSECT ALL", "EXCEPT ALL")
        here, there = Counter(row.values for row in left), Counter(row.values for row in right)
        repeats = here & there if "INTERSECT" in word else here - there
        rows = {
            "UNION ALL": [replace(row, order=(n, row.order)) for n, side in enumerate((left, right)) for row in side],
            "UNION": distinct(left + right),
            "INTERSECT": [row for row in distinct(left + right) if repeats[row.values]],
            "EXCEPT": [row for row in distinct(left) if not there[row.values]],
        }.get(word)
        if rows is None:
            equals = distinct(left + right if "INTERSECT" in word else left)
            rows = [replace(row, order=(row.order, n)) for row in equals for n in range(repeats[row.values])]
        columns = "SELECT k, 0::BIGINT AS v, 0::BIGINT AS w"
        return f"{columns} FROM {a} {word} {columns} FROM {b}", rows

    def window(self, depth):
        a, rows = self.relation(depth)
        value = lambda read: read[0].v if read else None  # noqa: E731
        up_to_peers = lambda p, n: [r for r in p if known(r.w) <= known(p[n].w)]  # noqa: E731
        frames = {
            "": lambda p, n: p,
            "ORDER BY w": up_to_peers,
            "ORDER BY w ROWS 1 PRECEDING": lambda p, n: p[max(n - 1, 0) : n + 1],
            "ORDER BY w ROWS BETWEEN 2 FOLLOWING AND 3 FOLLOWING": lambda p, n: p[n + 2 : n + 4],
            "ORDER BY w RANGE UNBOUNDED PRECEDING EXCLUDE GROUP": lambda p, n: [
                r for r in p if known(r.w) < known(p[n].w)
            ],
        }
        frame = self.pick(*frames)
        call, clause, reads, gives = self.pick(
            *[("sum(v)", frame, frames[frame], total)] * 3,
            (
                "first_value(v)",
                frame,
                lambda p, n: (frames[frame](p, n) if frame else sorted(p, key=lambda r: r.order))[:1],
                value,
            ),
            ("last_value(v)", "ORDER BY w", lambda p, n: up_to_peers(p, n)[-1:], value),
            ("lag(v, 2)", "ORDER BY w", lambda p, n: p[:n][-2:-1], value),
            ("lead(v IGNORE NULLS)", "ORDER BY w", lambda p, n: [r for r in p[n + 1 :] if r.v is not None][:1], value),
            ("rank()", "ORDER BY w", lambda p, n: p, lambda p, n: 1 + sum(known(r.w) < known(p[n].w) for r in p)),
            ("row_number()", "ORDER BY w", lambda p, n: p, lambda p, n: n + 1),
        )
        made = []
        for partition in map(by_w, grouped(rows, lambda row: row.k).values()):
            for n, row in enumerate(partition):
                read = reads(partition, n)
                result = gives(partition, n) if call.endswith("()") else gives(read)
                made.append(replace(row, v=result, behind=behind([row, *read])))
        return f"SELECT k, ({call} OVER (PARTITION BY k {clause}))::BIGINT AS v, w FROM {a}", made

    def choice(self, depth):
        a, rows = self.relation(depth)
        nth = lambda n: [r for p in grouped(rows, lambda r: r.k).values() for r in by_w(p)[n : n + 1]]  # noqa: E731
        placed = [replace(row, order=(n,)) for n, row in enumerate(by_w(rows))]
        return self.pick(
            (f"FROM {a} QUALIFY row_number() OVER (PARTITION BY k ORDER BY w) = 2", nth(1)),
            (
                f"SELECT DISTINCT ON (k) * FROM {a} ORDER BY w",
                [replace(r, order=(n,)) for n, r in enumerate(by_w(nth(0)))],
            ),
            (f"FROM {a} ORDER BY w LIMIT 3", placed[:3]),
            (f"FROM {a} ORDER BY 3 LIMIT 3 OFFSET 1", placed[1:4]),
        )

    def subquery(self, depth):
        a, left, b, right = self.two(depth)
        partners = lambda x: [y for y in right if equal(x.k, y.k)]  # noqa: E731
        first = lambda read: read[0].v if read else None  # noqa: E731
        text, reads, gives = self.pick(
            (f"SELECT sum(v)::BIGINT FROM {b}", lambda x: right, total),
            (f"SELECT sum(v)::BIGINT FROM {b} b WHERE b.k = a.k", partners, total),
            (
                f"SELECT v FROM {b} b WHERE b.k = a.k ORDER BY w LIMIT 1 OFFSET 1",
                lambda x: by_w(partners(x))[1:2],
                first,
            ),
        )
        rows = [replace(x, v=gives(reads(x)), behind=behind([x, *reads(x)])) for x in left]
        return f"SELECT k, ({text}) AS v, w FROM {a} a", rows

    def lateral(self, depth):
        a, left, b, right = self.two(depth)
        rows = [
            Row(x.k, total(group), w, behind([x, *group]), (x.order, known(w)))
            for x in left
            for w, group in grouped([y for y in right if equal(x.k, y.k)], lambda y: y.w).items()
        ]
        inner = f"SELECT sum(v)::BIGINT AS v, w FROM {b} b WHERE b.k = a.k GROUP BY w"
        return f"SELECT a.k, l.* FROM {a} a, LATERAL ({inner}) l", rows

    def unnest(self, depth):
        a, rows = self.relation(depth)
        made = [replace(row, v=v, order=(row.order, n)) for row in rows for n, v in enumerate((row.v, row.w))]
        return self.pick(
            f"SELECT k, unnest([v, w]) AS v, w FROM {a}", f"SELECT k, e AS v, w FROM {a} a, unnest([a.v, a.w]) x(e)"
        ), made

    def cte(self, depth):
        a, rows = self.relation(depth)
        made = [
            Row(x.k, y.v, x.w, x.behind | y.behind, (x.order, y.order)) for x in rows for y in rows if equal(x.w, y.k)
        ]
        return f"WITH c AS (FROM {a}) SELECT x.k, y.v, x.w FROM c x, c y WHERE x.w = y.k", made

    CONSTRUCTS = (
        *(filter, join, join, condition, group, group, aggregate, cube, distinct, set_operation),
        *(window, window, window, choice, choice, subquery, lateral, unnest, cte),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("LAB_SQL_SEEDS", 45))))
def test_a_random_query_has_the_rows_and_contributors_that_plain_python_gives(tables, seed):
    naive = Naive(seed)
    text, rows = naive.relation(1 + seed % 3)
    query = tables.load(**naive.frames()).query(f"FROM {text}")
    result, expected = query.result(), Counter((repr(row.values), row.behind) for row in rows)
    assert tables.forwards(query, result) == expected, text
    for place in naive.random.sample(range(result.height), min(2, result.height)):
        assert (repr(result.row(place)), tables.explained(query, result, [place])) in expected, text
    assert tables.explained(query, result, range(result.height)) == behind(rows), text


@pytest.mark.parametrize("seed", range(8))
def test_where_limit_cuts_through_a_tie_the_stored_rows_are_the_ones_explained(tables, seed):
    naive = Naive(seed)
    query = tables.load(**naive.frames()).query("SELECT k FROM t ORDER BY w LIMIT 2")
    first, *others = by_w(naive.tables["t"])
    # Any row that ties with the second could have been stored.
    for second in (row for row in others if row.w == others[0].w):
        stored = pl.DataFrame({"k": [first.k, second.k]}, {"k": pl.Int64})
        named = [naive.tables["t"][n - 1] for _, n in tables.explained(query, stored, [0, 1])]
        assert Counter((row.k, row.w) for row in named) == Counter((row.k, row.w) for row in (first, second))
