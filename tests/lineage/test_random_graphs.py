"""Random step graphs, run by the columnar engine and by the obvious design: one object for each row."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.lineage import Options, run, source

K, V = pl.col("k"), pl.col("v")
PRECEDENCE = [
    "error",
    "dead_lettered",
    "dropped_by_backpressure",
    "emitted",
    "aggregated",
    "joined",
    "filtered_out",
    "consumed_without_emission",
]


@dataclass(frozen=True)
class Packet:
    k: int | None
    v: int | None
    item: tuple[str, int] | None  # the source item that this is a copy of; None for a row that a step made
    behind: frozenset[tuple[str, int]]


class Naive:
    """Each method returns the engine's stream beside the packets that it should hold."""

    def __init__(self):
        self.ends = defaultdict(list)
        self.visited = defaultdict(set)

    def end(self, packet, outcome):
        if packet.item:
            self.ends[packet.item].append(outcome)

    def keep(self, packets, wanted, outcome):
        for packet in packets:
            if not wanted(packet):
                self.end(packet, outcome)
        return [packet for packet in packets if wanted(packet)]

    def map(self, name, n, stream, packets):
        return stream.map(name, v=V + n), [replace(p, v=add(p.v, n)) for p in packets]

    def filter(self, name, n, stream, packets):
        return stream.filter(name, V.ge(n)), self.keep(packets, lambda p: p.v is not None and p.v >= n, "filtered_out")

    def route(self, name, n, stream, packets):
        """One branch leads nowhere, two meet again, and rows without a key match none."""
        by = stream.route(name, lost=K.eq(n), low=K < 2, high=K >= 2)
        routed = self.keep(packets, lambda p: p.k is not None, "filtered_out")
        wired = self.keep(routed, lambda p: p.k != n, "consumed_without_emission")
        return by["high"].concat(f"{name}+", by["low"]), sorted(wired, key=lambda p: p.k < 2)

    def explode(self, name, n, stream, packets):
        parts = stream.map(f"{name}+", v=pl.int_ranges(V % 3)).explode(name, "v")
        some = self.keep(packets, lambda p: p.v is not None and p.v % 3, "consumed_without_emission")
        return parts, [replace(p, v=v) for p in some for v in range(p.v % 3)]

    def apply(self, name, n, stream, packets):
        policy, outcome = [("skip", "error"), ("dead_letter", "dead_lettered")][n % 2]
        applied = stream.apply(
            name, lambda row: None if row["v"] == 1 else {"v": 6 // row["v"]}, returns={"v": pl.Int64}, on_error=policy
        )
        left = self.keep(self.keep(packets, lambda p: p.v, outcome), lambda p: p.v != 1, "consumed_without_emission")
        return applied, [replace(p, v=6 // p.v) for p in left]

    def queue(self, name, n, stream, packets):
        policy = ["drop_newest", "drop_oldest"][n % 2]
        waiting, delivered = [], []
        for position, packet in enumerate(packets):
            if position % 3 == 0 and waiting:
                delivered.append(waiting.pop(0))
            waiting.append(packet)
            if len(waiting) > 2:
                self.end(waiting.pop(-1 if policy == "drop_newest" else 0), "dropped_by_backpressure")
        return stream.queue(name, capacity=2, policy=policy, arrival=pl.int_range(pl.len()) // 3), delivered + waiting

    def aggregate(self, name, n, stream, packets):
        for packet in packets:
            self.end(packet, "aggregated")
        keys = sorted({p.k for p in packets}, key=lambda k: (k is not None, k))
        return stream.aggregate(name, "k", v=V.sum()), [Packet(k, *summed(packets, k, None)) for k in keys]

    def window(self, name, n, stream, packets):
        return stream.window(name, "k", v=V.sum()), [Packet(p.k, *summed(packets, p.k, p.item)) for p in packets]

    def concat(self, name, n, stream, packets, other, others):
        return stream.concat(name, other), packets + others

    def join(self, name, n, stream, packets, other, others):
        how = ["inner", "left", "full", "asof"][n]
        made, used = [], set()
        for p in packets:
            known = [(q.k, at) for at, q in enumerate(others) if None not in (p.k, q.k)]
            if how == "asof":
                matches = [at for k, at in sorted(known) if k <= p.k][-1:]
            else:
                matches = [at for k, at in known if k == p.k]
            made += [Packet(p.k, add(p.v, others[at].v), p.item, p.behind | others[at].behind) for at in matches]
            used.update(matches)
            if not matches and how == "inner":
                self.end(p, "consumed_without_emission")
            elif not matches:
                made.append(replace(p, v=None))
            for at in matches:
                self.end(others[at], "joined")
        for q in (q for at, q in enumerate(others) if at not in used):
            self.end(q, "joined" if how == "full" else "consumed_without_emission")
            if how == "full":
                made.append(replace(q, v=None, item=None))
        joined = stream.join_asof(name, other, "k") if how == "asof" else stream.join(name, other, "k", how=how)
        return joined.select(f"{name}+", "k", v=V + pl.col("v_right")), made


def add(*values):
    return None if None in values else sum(values)


def summed(packets, k, item):
    group = [p for p in packets if p.k == k]
    return add(*(p.v for p in group)), item, frozenset().union(*(p.behind for p in group))


cells = st.sampled_from([0, 1, 2, 3, 1, 2, None])
tables = st.lists(st.tuples(cells, cells), max_size=7)
KINDS = ["map", "filter", "route", "explode", "apply", "queue", "aggregate", "window", "concat", "join", "join"]
recipes = st.lists(st.tuples(st.sampled_from(KINDS), *[st.integers(0, 3)] * 3), min_size=1, max_size=6)


@settings(max_examples=80, deadline=None)
@given(st.tuples(tables, tables), recipes, st.sampled_from([Options(), Options(cap=5), Options(snapshots=True)]))
def test_the_engine_agrees_with_one_object_for_each_row(sources, recipe, options):
    naive, pool, continued = Naive(), [], set()
    for name, rows in zip("ab", sources, strict=True):
        frame = pl.DataFrame(rows, {"k": pl.Int64, "v": pl.Int64}, orient="row")
        pool.append((source(name, frame), [Packet(*r, (name, n), frozenset({(name, n)})) for n, r in enumerate(rows)]))
    for number, (kind, n, *back) in enumerate(recipe):
        chosen = [(-1 - distance) % len(pool) for distance in back[: 2 if kind in ("concat", "join") else 1]]
        continued.update(chosen)
        for packet in (packet for at in chosen for packet in pool[at][1]):
            naive.visited[packet.item].add(f"s{number}")
        pool.append(getattr(naive, kind)(f"s{number}", n, *(part for at in chosen for part in pool[at])))
    leaves = {f"out{at}": leaf for at, leaf in enumerate(pool) if at not in continued}

    found = run(*(stream.sink(name) for name, (stream, _) in leaves.items()), options=options)

    reached = set()
    for name, (_, packets) in leaves.items():
        assert found.outputs[name].rows() == [(p.k, p.v) for p in packets]
        for row, packet in enumerate(packets):
            naive.end(packet, "emitted")
            reached |= {(*item, name, row) for item in packet.behind}
            if row in (0, len(packets) - 1):
                assert set(found.contributors(name, row).rows()) == packet.behind
    forward = {(name, *row[:3]) for name in "ab" for row in found.reached(name).filter(outcome="emitted").rows()}
    assert forward == reached

    verdicts = sorted((*item, min(ends, key=PRECEDENCE.index), len(ends)) for item, ends in naive.ends.items())
    assert len(verdicts) == sum(map(len, sources))
    assert sorted(found.outcomes().select("source", "item", "outcome", "branches").rows()) == verdicts

    records = found.records()
    assert sorted(records.filter("terminal").select("source", "item", "outcome").rows()) == [v[:3] for v in verdicts]
    ends = Counter(records.drop_nulls("outcome").select("source", "item", "outcome").rows())
    assert ends == Counter((*item, outcome) for item, outcomes in naive.ends.items() for outcome in outcomes)
    steps = records.filter(pl.col("step").cast(pl.String).str.contains(r"^s\d$")).select("source", "item", "step")
    assert set(steps.rows()) == {(*item, step) for item, names in naive.visited.items() if item for step in names}
