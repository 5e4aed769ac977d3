"""What differs between two views of a feed: the totals, the records responsible, and what was made from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl
from msgspec.structs import replace

from lab import thresholds
from lab.errors import LabError, Refused
from lab.expressions import scale_of
from lab.feeds.rules import is_delete
from lab.pipeline.context import Context
from lab.pipeline.derived.export import Export, status_of
from lab.pipeline.derived.inputs import read_at
from lab.pipeline.display import COUNT, TEXT, Shown, table
from lab.pipeline.results.selection import Where, in_totals, period_of
from lab.pipeline.results.view import ORIGIN, Choice, View
from lab.pipeline.settling import correct, versions
from lab.store.entries import Counts, Derived, Exported, Part
from lab.store.state import Batch
from lab.wording import counted

MOST_RECORDS = 1 << 40  # of a batch. A row's `_place` is its record's number, plus this many for each earlier batch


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
            view.gaps.append(f"{batch.label} has {counted(invalid, 'invalid record')}, left out of the comparison.")
        return view

    def outputs(self, part: Part, near: pl.Series | None = None) -> Iterator[pl.LazyFrame]:
        interpreter = versions.Interpreter(self.contract)
        records = (rows.filter(~is_delete(self.contract)) for rows in self.sources(part, near))
        return (interpreter.run(rows.collect())[0].lazy() for rows in records)

    def stored_totals(self, parts: Sequence[Part]) -> Iterator[pl.DataFrame]:
        for part in parts:
            for rows in self.outputs(part):
                yield self.tally(rows.collect()).with_columns(_batch=pl.lit(part.batch))


def sides(context: Context, name: str, old: str | Choice, new: str | Choice | None) -> tuple[View, View]:
    """A word names an output version or a batch. A batch by itself is the new side, against what it would supersede."""
    state = context.ledger.as_of()
    feed, head = state.feed(name), state.head  # both sides read one snapshot, unless they name their own
    batches = {batch.id: batch for batch in feed.batches if batch.id not in feed.versions}

    def view(side: str | Choice) -> View:
        if isinstance(side, str) and side in batches:
            return FileView.of_batch(context, batches[side])
        choice = Choice(version=side) if isinstance(side, str) else side
        return View.chosen(context, name, choice | ({"as_of": head} if choice.get("as_of") is None else {}))

    if new is not None:
        return view(old), view(new)
    if (batch := batches.get(str(old))) is None:
        raise LabError(f"{old} is no batch of {name}. Name two things to compare, or one batch that is held.")
    published = feed.published()
    suspected = next(iter(correct.suspected(context, batch)), published.batch if published else batch.id)
    if (corrected := batch.to_supersede.id if batch.to_supersede else suspected) == batch.id:
        raise LabError(f"{batch.label} is not known to correct any batch. Name that batch first, and then this one.")
    return view(corrected), view(old)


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
    row = pl.int_range(pl.len())
    left, right = (side.select(*on, _n=row, _hash=pl.struct(on).hash()) for side in (old, new))
    # Hashes only narrow the search, to the rows that may have an equal.
    left, right = (a.filter(pl.col("_hash").is_in(b["_hash"].implode())) for a, b in ((left, right), (right, left)))
    left, right = (side.with_columns(_nth=row.over(on)) for side in (left, right))
    pairs = left.join(right, on=[*on, "_nth"], nulls_equal=True)
    return old.remove(row.is_in(pairs["_n"].implode())), new.remove(row.is_in(pairs["_n_right"].implode()))


def differing(old: pl.DataFrame, new: pl.DataFrame, on: list[str]) -> pl.DataFrame:
    """Of rows that differ in their own place: a record that only one side has may be matched by one from elsewhere."""
    in_old, in_new = (pl.col("_place").is_in(side["_place"].implode()) for side in (old, new))
    return pl.concat([old.filter(in_new), new.filter(in_old), *unmatched(old.remove(in_new), new.remove(in_old), on)])


class Pair:
    """Two views, over the columns that both have."""

    def __init__(self, old: View, new: View, where: Where) -> None:
        self.old, self.new, self.where, self.context = old, new, where, old.context
        self.was, self.now = (view.shape().drop("_record", "_line").schema for view in (old, new))
        self.types = {name: common(dtype, self.now[name]) for name, dtype in self.was.items() if name in self.now}
        self.key = [name for name in old.contract.key if name in self.types]
        self.groups = old.groups
        self.places = {batch.id: n * MOST_RECORDS for n, batch in enumerate(self.context.state.feeds[old.feed].batches)}
        summed = [view.shape().schema[view.contract.totals.sum] for view in (old, new) if view.contract.totals]
        self.totalled = len(summed) == 2 and set(self.groups) == set(new.groups)
        self.share = pl.Decimal(38, max(map(scale_of, summed)) if self.totalled else 0)
        self.types |= {"period": TEXT} if self.totalled and "period" in self.groups else {}

    def difference(self, *, summary: bool) -> Difference:
        old, new = self.old, self.new
        answer = Difference(label(old), label(new), self.caveats(), self.totals() if self.totalled else None)
        if not summary:
            rows = self.rows()
            answer.records = self.listed(rows)
            if old.publication == new.publication or old.commit != new.commit:
                affected = list(self.affected(rows))
                answer.affected = table(affected, name=TEXT, kind=TEXT, status=TEXT, verdict=TEXT, records=COUNT)
        return answer

    def caveats(self) -> list[str]:
        found = [caveat for view in (self.old, self.new) for caveat in view.caveats + view.purge_notice()]
        if odd := sorted(set(self.was) ^ set(self.now)):
            found.append(f"Only one side has {', '.join(odd)}, so records were not compared on that.")
        if not self.totalled and (self.old.contract.totals or self.new.contract.totals):
            found.append("The two sides are not totalled by the same columns, so only records were compared.")
        return list(dict.fromkeys(found))

    def totals(self) -> pl.DataFrame:
        """A column that names a total gains an underscore if one of the figures has its name."""
        types = pl.Schema({name: self.types[name] for name in self.groups} | {"total": self.share})
        old, new = (view.totals(self.where).cast(types).with_columns(_all=True) for view in (self.old, self.new))
        new = new.rename({"total": "_total", "records": "_records"})
        both = old.join(new, on=["_all", *self.groups], how="full", coalesce=True, nulls_equal=True)
        was, now = pl.col("total"), pl.col("_total")
        had, has = pl.col("records").fill_null(0), pl.col("_records").fill_null(0)
        figures = {"old_total": was, "new_total": now, "change": now.fill_null(0) - was.fill_null(0)}
        figures |= {"old_records": had, "new_records": has}
        names = [pl.col(name).alias(f"{name}_" if name in figures else name) for name in self.groups]
        both = both.filter(was.ne_missing(now) | (had != has)).sort("_all", *self.groups, nulls_last=True)
        return both.select(*names, **figures)

    def rows(self) -> pl.DataFrame:
        """Some batches at a time, so that memory holds only those and the differences."""
        compared = [*self.types, "_share"]
        left, right = [], []
        for batches in self._batches_to_compare():
            was, now = self._side("old", batches), self._side("new", batches)
            if was["_place"].equals(now["_place"]):  # as after most replays, and then no search is needed
                tests = (was[name].ne_missing(now[name]) for name in compared)
                changed = pl.DataFrame(list(tests)).select(pl.any_horizontal(pl.all())).to_series()
                was, now = was.filter(changed), now.filter(changed)
            was, now = unmatched(was, now, ["_place", *compared])
            left.append(was)
            right.append(now)
        rows = differing(pl.concat(left), pl.concat(right), compared).with_row_index("_id")
        moving = pl.Series(dtype=pl.UInt32)
        if self.totalled:
            narrow = list(dict.fromkeys([*self.groups, "_share"]))
            by_place = unmatched(rows.filter(_side="old"), rows.filter(_side="new"), ["_place", *narrow])
            moving = differing(*by_place, list(dict.fromkeys([*self.key, *narrow])))["_id"]
        return rows.with_columns(_moves=pl.col("_id").is_in(moving.implode()))

    def _batches_to_compare(self) -> Iterator[set[str]]:
        """All but those that both sides read from the same files, by the same rules. The last group may be empty."""
        olds, news = ({part.batch: part for part in view.retained} for view in (self.old, self.new))
        same_rules = self.old.version.declared.fingerprint == self.new.version.declared.fingerprint
        group, records = set[str](), 0
        for batch, part in (olds | news).items():
            a, b = olds.get(batch), news.get(batch)
            if not (same_rules and a and b and (a.reading, a.skipped, a.outputs) == (b.reading, b.skipped, b.outputs)):
                group.add(batch)
                if (records := records + part.counts.accepted) >= thresholds.COMPARED_ROWS:
                    yield group
                    group, records = set(), 0
        yield group

    def _side(self, side: str, batches: set[str]) -> pl.DataFrame:
        view = (self.old if side == "old" else self.new).only(batches)
        totals = view.contract.totals if self.totalled else None
        made = {"period": period_of(view.shape().schema, view.contract)} if totals and totals.period else {}
        columns = [made.get(name, pl.col(name)).cast(dtype).alias(name) for name, dtype in self.types.items()]
        share = (pl.col(totals.sum) if totals else pl.lit(None)).cast(self.share)
        place = pl.col("_batch").replace_strict(self.places, return_dtype=COUNT) + pl.col("_record")
        rows = view.traced(self.where, view.retained)
        return rows.select(*ORIGIN, *columns, _share=share, _side=pl.lit(side), _place=place)

    def listed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """In file order; between publications or commits, in key order, which keeps a revision's two rows together."""
        order = self.key if self.key and self.old.version.name == self.new.version.name else ["_place"]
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
            if count := touched["_place"].n_unique():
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
