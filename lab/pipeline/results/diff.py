"""What differs between two views of a feed: the totals, the records responsible, and what was made from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl
from msgspec.structs import replace

from lab.errors import LabError, Refused
from lab.expressions import scale_of
from lab.feeds.rules import is_delete
from lab.lineage.versions import period_label
from lab.pipeline.context import Context
from lab.pipeline.derived.export import Export, status_of
from lab.pipeline.derived.inputs import read_at
from lab.pipeline.display import COUNT, TEXT, Shown, table
from lab.pipeline.results.selection import Where, in_totals
from lab.pipeline.results.view import ORIGIN, Choice, View
from lab.pipeline.settling import versions
from lab.store.entries import Counts, Derived, Exported, Part
from lab.store.state import Batch

PLACE = ["_batch", "_record"]


@dataclass(repr=False)
class Difference(Shown):
    """`records` reads like a diff of text: a changed record has an `old` row and a `new` one.

    Within a total, the new rows' `share` less the old rows' is its `change`.
    """

    old: str
    new: str
    caveats: list[str]
    totals: pl.DataFrame | None
    records: pl.DataFrame | None = None
    affected: pl.DataFrame | None = None


class FileView(View):
    """All the valid records of one batch, applied or not, as the current version would give them."""

    @classmethod
    def of_batch(cls, context: Context, batch: Batch) -> "FileView":
        version = batch.feed.version()
        view = cls(context, batch.feed.name, version, context.contract(version.declared.contract), context.state.head)
        shape = versions.shape(view.contract)
        readings = [r for r in batch.readings if versions.shape(context.contract(r.contract)) == shape]
        if batch.purged or not readings:
            why = "was purged" if batch.purged else f"has not been read for {version.name}; `lab retry` does that"
            raise Refused(f"{batch.label} cannot be compared: it {why}.")
        reading = batch.judged if batch.judged in readings else readings[-1]
        assert reading
        counts, attempt = Counts(accepted=reading.valid), batch.attempts[-1].started.attempt
        part = Part(batch=batch.id, attempt=attempt, reading=reading.id, counts=counts, skipped=reading.repeats)
        view.parts = [replace(part, periods=("", "~"))]
        if invalid := reading.measurements.invalid:
            view.gaps.append(f"{batch.label} has {invalid:,} invalid records, which were not compared.")
        return view

    def outputs(self, part: Part, near: pl.Series | None = None) -> Iterator[pl.LazyFrame]:
        interpreter = versions.Interpreter(self.contract)
        records = (rows.filter(~is_delete(self.contract)) for rows in self.sources(part, near))
        return (interpreter.run(rows.collect())[0].lazy() for rows in records)

    def stored_totals(self, parts: Sequence[Part]) -> Iterator[pl.DataFrame]:
        for part in parts:
            yield from (
                self.tally(rows.collect()).with_columns(_batch=pl.lit(part.batch)) for rows in self.outputs(part)
            )


def would_supersede(batch: Batch) -> str:
    """The batch that a refused one is, or looks like, the correction of."""
    suspected = (check.found for check in batch.checks if check.rule in ("reissue", "continues"))
    published = batch.feed.published()
    found = batch.to_supersede.id if batch.to_supersede else next(suspected, published.batch if published else None)
    if found in (None, batch.id):
        raise LabError(f"{batch.label} is not known to correct any batch. Name that batch first, and then this one.")
    return str(found)


def sides(context: Context, name: str, old: str | Choice, new: str | Choice | None) -> tuple[View, View]:
    """A word names an output version or a batch. A batch by itself is the new side, against what it would supersede."""
    state = context.ledger.as_of()
    feed, head = state.feed(name), state.head  # both sides read one snapshot, unless they name their own

    def batch_named(side: str | Choice) -> Batch | None:
        return next((batch for batch in feed.batches if batch.id == side and batch.id not in feed.versions), None)

    def view(side: str | Choice) -> View:
        if batch := batch_named(side):
            return FileView.of_batch(context, batch)
        choice = Choice(version=side) if isinstance(side, str) else side
        return View.chosen(context, name, choice | ({"as_of": head} if choice.get("as_of") is None else {}))

    if new is not None:
        return view(old), view(new)
    if (batch := batch_named(old)) is None:
        raise LabError(f"{old} is no batch of {name}. Name two things to compare, or one batch that is held.")
    return view(would_supersede(batch)), view(old)


def diff(old: View, new: View, where: Where, *, summary: bool = False) -> Difference:
    pair = Pair(old, new, where)
    answer = Difference(label(old), label(new), pair.caveats(), pair.totals() if pair.totalled else None)
    if not summary:
        rows = pair.rows()
        answer.records = pair.listed(rows)
        if old.publication == new.publication or old.commit != new.commit:
            affected = list(pair.affected(rows))
            answer.affected = table(affected, name=TEXT, kind=TEXT, status=TEXT, verdict=TEXT, records=COUNT)
    return answer


def label(view: View) -> str:
    if isinstance(view, FileView):
        return f"{view.context.state.batches[view.parts[0].batch].label}, as {view.version.name} reads it"
    publication = f", publication {view.publication}," if view.publication else ""
    return f"{view.feed} {view.version.name}{publication} as of commit {view.commit}"


def common(old: pl.DataType, new: pl.DataType) -> pl.DataType:
    """A type that holds both sides' values without rounding."""
    if old == new:
        return old
    if all(dtype.is_integer() or dtype.is_decimal() for dtype in (old, new)):
        return pl.Decimal(38, max(scale_of(old), scale_of(new)))
    return pl.String()


def unmatched(old: pl.DataFrame, new: pl.DataFrame, on: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each side less the rows that the other has, occurrence for occurrence."""
    if old.is_empty() or new.is_empty() or not on:
        return old, new
    old, new = (side.with_columns(_nth=pl.int_range(pl.len()).over(on)) for side in (old, new))
    left, right = (
        a.join(b, on=[*on, "_nth"], how="anti", nulls_equal=True, maintain_order="left").drop("_nth")
        for a, b in ((old, new), (new, old))
    )
    return left, right


def differing(old: pl.DataFrame, new: pl.DataFrame, on: list[str]) -> pl.DataFrame:
    """A record on both sides is compared with itself. Any other may be matched by an equal one from another place."""
    old, new = unmatched(old, new, [*PLACE, *on])
    changed = [a.join(b, on=PLACE, how="semi", maintain_order="left") for a, b in ((old, new), (new, old))]
    alone = (a.join(b, on=PLACE, how="anti", maintain_order="left") for a, b in ((old, new), (new, old)))
    return pl.concat([*changed, *unmatched(next(alone), next(alone), on)])


class Pair:
    """Two views, over the columns that both have."""

    def __init__(self, old: View, new: View, where: Where) -> None:
        self.old, self.new, self.where, self.context = old, new, where, old.context
        self.was, self.now = (view.shape().drop("_record", "_line").schema for view in (old, new))
        self.types = {name: common(dtype, self.now[name]) for name, dtype in self.was.items() if name in self.now}
        self.key = [name for name in old.contract.key if name in self.types]
        self.groups = old.groups
        sums = old.contract.totals, new.contract.totals
        self.totalled = all(sums) and set(self.groups) == set(new.groups)
        self.share: pl.DataType = pl.Decimal(38, 0)
        if self.totalled and sums[0] and sums[1]:
            self.share = pl.Decimal(38, max(scale_of(self.was[sums[0].sum]), scale_of(self.now[sums[1].sum])))
            self.types |= {"period": TEXT} if "period" in self.groups else {}

    def caveats(self) -> list[str]:
        found = [caveat for view in (self.old, self.new) for caveat in view.caveats + view.purge_notice()]
        if odd := sorted(set(self.was) ^ set(self.now)):
            found.append(f"Only one side has {', '.join(odd)}, so records were not compared on that.")
        if not self.totalled and (self.old.contract.totals or self.new.contract.totals):
            found.append("The two sides are not totalled by the same columns, so only records were compared.")
        return list(dict.fromkeys(found))

    def totals(self) -> pl.DataFrame:
        sides = []
        for side, view in (("old", self.old), ("new", self.new)):
            totals = view.totals(self.where)
            totals = totals.cast({name: self.types[name] for name in self.groups}).cast({"total": self.share})
            named = {"total": f"{side}_total", "records": f"{side}_records"}
            sides.append(totals.rename(named).with_columns(_all=True))
        both = sides[0].join(sides[1], on=["_all", *self.groups], how="full", coalesce=True, nulls_equal=True)
        both = both.with_columns(pl.col("old_records", "new_records").fill_null(0))
        was, now = pl.col("old_total"), pl.col("new_total")
        both = both.filter(was.ne_missing(now) | (pl.col("old_records") != pl.col("new_records")))
        change = (now.fill_null(0) - was.fill_null(0)).alias("change")
        both = both.sort("_all", *self.groups, nulls_last=True)
        return both.select(*self.groups, was, now, change, "old_records", "new_records")

    def rows(self) -> pl.DataFrame:
        """Batch by batch, so that memory holds one batch and the differences."""
        olds, news = ({part.batch: part for part in view.retained} for view in (self.old, self.new))
        same_rules = self.old.version.declared.fingerprint == self.new.version.declared.fingerprint
        compared = [*self.types, "_share"]
        left, right = [self._side("old", None)], [self._side("new", None)]
        for batch in olds | news:
            a, b = olds.get(batch), news.get(batch)
            if same_rules and a and b and (a.reading, a.skipped, a.outputs) == (b.reading, b.skipped, b.outputs):
                continue
            was, now = self._side("old", a), self._side("new", b)
            if was["_record"].equals(now["_record"]):
                tests = (was[name].ne_missing(now[name]) for name in compared)
                changed = pl.DataFrame(list(tests)).select(pl.any_horizontal(pl.all())).to_series()
                was, now = was.filter(changed), now.filter(changed)
            was, now = unmatched(was, now, [*PLACE, *compared])
            left.append(was)
            right.append(now)
        rows = differing(pl.concat(left), pl.concat(right), compared).with_row_index("_id")
        moving = pl.Series(dtype=pl.UInt32)
        if self.totalled:
            narrow = list(dict.fromkeys([*self.groups, "_share"]))
            by_place = unmatched(rows.filter(_side="old"), rows.filter(_side="new"), [*PLACE, *narrow])
            moving = differing(*by_place, list(dict.fromkeys([*self.key, *narrow])))["_id"]
        return rows.with_columns(_moves=pl.col("_id").is_in(moving.implode()))

    def _side(self, side: str, part: Part | None) -> pl.DataFrame:
        view = self.old if side == "old" else self.new
        shape, totals = view.shape(), view.contract.totals
        columns = {name: pl.col(name).cast(dtype) for name, dtype in self.types.items()}
        share = pl.lit(None)
        if self.totalled and totals:
            share = pl.col(totals.sum)
            if period := totals.period:
                dtype = shape.schema[period.column]
                columns["period"] = period_label(period.column, dtype, period.every, view.contract.timezone)
        columns |= {"_share": share.cast(self.share), "_side": pl.lit(side)}
        frames = (view.no_rows(self.where).lazy(), *(view.scan(part, self.where) if part else ()))
        return pl.concat(frame.select(*ORIGIN, **columns).collect() for frame in frames)

    def listed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """In file order; between publications or commits, in key order, which keeps a revision's two rows together."""
        places = {batch.id: place for place, batch in enumerate(self.context.state.feeds[self.old.feed].batches)}
        order = [pl.col("_batch").replace_strict(places), pl.col("_record")]
        if self.key and self.old.version.name == self.new.version.name:
            order = [pl.col(name) for name in self.key]
        rows = rows.sort(*order, pl.col("_side") == "new", maintain_order=True)
        lineage = self.old.lineage(list({part.batch: part for part in (*self.old.parts, *self.new.parts)}.values()))
        values = pl.struct(list(self.types)) if self.types else pl.lit(None)
        return rows.select(side="_side", **lineage, moves_total="_moves", share="_share", values=values)

    def affected(self, rows: pl.DataFrame) -> Iterator[dict[str, object]]:
        """Calculations and exports of the old side that the differences touch.

        Tracing the old rows is not enough: a total that a record should have been in, and was not, is wrong too.
        """
        state = self.context.state
        for entry in state.derived.values():
            batches = self._bearing_on(entry)
            if not batches or entry.id in state.purged:
                continue
            touched, certain = rows.filter(pl.col("_batch").is_in(batches)), False
            about: dict[str, object] = {"name": entry.id, "kind": "calculation"}
            if isinstance(entry, Exported):
                about |= {"kind": "export", "status": status_of(state, entry)}
                if entry.kind != "result":
                    touched, certain = self._exported(touched, Export(self.context, entry).where, entry.kind)
            if count := touched.select(PLACE).n_unique():
                yield about | {"verdict": "differs" if certain else "may differ", "records": count}

    def _bearing_on(self, result: Derived) -> list[str]:
        """The batches whose differences matter to a result: those that it read, and their corrections."""
        old, new, state = self.old, self.new, self.context.state
        inputs = (used for used in result.inputs.values() if (used.feed, used.version) == (old.feed, old.version.name))
        read = {batch for used in inputs for batch in used.batches}
        if old.version.name != new.version.name and old.publication == new.publication:
            return list(read)
        was, now = ({part.batch for part in view.parts} for view in (old, new))
        if isinstance(old, FileView):
            return list(was | now) if was & read else []
        if read_at(state, result) >= new.commit:
            return []
        # A publication that was only followed by a later one is still true of its day.
        batches = [state.batches[name] for name in read & was if name in now or not state.batches[name].admission]
        for batch in batches:  # which grows
            batches += [batch.superseded_by] if batch.superseded_by and batch.superseded_by not in batches else []
        return [batch.id for batch in batches]

    def _exported(self, rows: pl.DataFrame, where: Where, kind: str) -> tuple[pl.DataFrame, bool]:
        """The differing rows that bear on an export, and whether its selection could be applied to both sides."""
        usable = {k: v for k, v in where.items() if k in self.types and self.types[k] == self.was.get(k, TEXT)}
        rows = rows.filter(in_totals(usable, self.types, self.old.contract))
        if kind == "totals" and self.totalled:
            sign = pl.when(_side="new").then(1).otherwise(-1).cast(COUNT)
            share, groups = pl.col("_share"), [pl.col(name) for name in self.groups] or [pl.lit(0)]
            nets = ((share * sign).sum(), sign.sum(), (sign * share.is_not_null()).sum())
            rows = rows.filter("_moves", pl.any_horizontal(net.over(groups) != 0 for net in nets))
        return rows, usable == where and (kind == "records" or self.totalled)
