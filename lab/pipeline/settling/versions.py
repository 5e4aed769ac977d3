"""Output versions: the fingerprint that a name is bound to, and the effect that records have under it."""

import hashlib
import re
from collections.abc import Iterable

import msgspec
import polars as pl
from msgspec.structs import replace

from lab import zones
from lab.errors import ContractError, LabError
from lab.expressions import sum_present
from lab.feeds.contract import Contract
from lab.feeds.terms import NUMERIC, TEMPORAL, Column
from lab.feeds.values import schema
from lab.lineage.versions import total
from lab.pipeline.context import Context
from lab.pipeline.settling import keys, skips
from lab.pipeline.settling.grid import Grid
from lab.store import segments
from lab.store.entries import Counts, Declared, Part, Reading, Segment
from lab.store.state import Feed

FIRST = "v1"


def shape(contract: Contract) -> dict[str, object]:
    """What two readings must share for their records to be comparable."""
    types = {name: (column.type, column.scale or 0) for name, column in sorted(contract.columns.items())}
    shared = {"mode": contract.mode, "key": contract.key, "types": types, "time zone": contract.timezone}
    rules = {"changes": contract.changes, "window": contract.window}
    return shared | {mode: rule for mode, rule in rules.items() if mode == contract.mode}


def meaning(contract: Contract) -> dict[str, object]:
    source = contract.transform.source if contract.transform else None
    return shape(contract) | {"totals": contract.totals, "transformation": source}


def fingerprint(contract: Contract) -> str:
    return hashlib.sha256(msgspec.json.encode(meaning(contract))).hexdigest()


def require_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise LabError(f"{name!r} cannot name an output version: use up to 64 letters, digits, dots, - and _")
    return name


def require_same(context: Context, declared: Declared, contract: Contract) -> None:
    if declared.fingerprint != fingerprint(contract):
        bound = meaning(context.contract(declared.contract))
        changed = [name for name, value in meaning(contract).items() if value != bound.get(name)]
        raise ContractError(
            f"this contract differs from output version {declared.version} of {contract.name} in its "
            f"{' and '.join(changed)}. Nothing was changed. Replay it into a new output version: "
            "lab replay CONTRACT --version NAME",
            version=declared.version,
            changed=changed,
        )


def target(context: Context, feed: Feed | None, contract: Contract, name: str | None) -> str:
    """The version that a delivery under this contract goes to. The first is bound only when a batch is applied."""
    if feed is None or feed.current is None:
        output_shape(contract)
        return require_name(name or FIRST)
    name = name or feed.current
    if name not in feed.versions:
        raise LabError(f"{feed.name} has no output version {name}. Make it with: lab replay CONTRACT --version {name}")
    require_same(context, feed.versions[name].declared, contract)
    return name


def output_shape(contract: Contract) -> pl.DataFrame:
    """No rows, in the columns of a contract's output. A transformation or totals that cannot work are refused."""
    outputs, _ = Interpreter(contract).run(no_records(contract))
    totals_of(outputs, contract)
    return outputs


def declare(context: Context, contract: Contract, name: str, *, reread: bool = False) -> Declared:
    return Declared(
        feed=contract.name,
        version=require_name(name),
        fingerprint=fingerprint(contract),
        contract=context.retain(contract),
        shape=segments.write(context.files, output_shape(contract)),
        mode=contract.mode,
        reread=reread,
    )


def with_settings(contract: Contract, judged: Contract) -> Contract:
    """A version's key, types and totals, with the reading and policy settings that a batch was judged by."""
    if shape(contract) == shape(judged):
        return replace(judged, totals=contract.totals, transform=contract.transform)
    columns = dict(contract.columns)
    for name in columns.keys() & judged.columns.keys():
        new, old = columns[name], judged.columns[name]
        same_type = new.type == old.type and new.scale == old.scale
        columns[name] = old if same_type and name not in contract.key else _written_as(new, old)
    file = judged.file
    if not judged.columns.keys() <= columns.keys():
        file = replace(file, trailer=contract.file.trailer, unpivot=contract.file.unpivot)
    return replace(contract, file=file, columns=columns, edition=max(contract.edition, judged.edition))


def _written_as(new: Column, old: Column) -> Column:
    """A column of a new type, which is found in a file and spelt there as the old one was."""
    if new.type in NUMERIC and old.type in NUMERIC:
        new = replace(new, minus=old.minus, plus=old.plus, sign=old.sign)
    if new.type in TEMPORAL and old.type in TEMPORAL:
        new = replace(new, format=old.format)
    return replace(new, header=old.header, null=old.null)


def totals_carry_over(old: Contract, new: Contract) -> bool:
    """Whether records that can no longer be read would give the same totals in a new version, and still be known."""
    other_records_may_stand = {old.mode, new.mode} & {"changes", "window"} and shape(old) != shape(new)
    if other_records_may_stand or not set(keys.identity(old)) <= set(keys.identity(new)):
        return False
    if (totals := new.totals) is None:
        return True
    if (old.totals, old.transform, old.timezone) != (totals, new.transform, new.timezone):
        return False
    was, now = schema(old), schema(new)
    if new.transform:
        return was.items() <= now.items()
    grouped = [*totals.by, *([totals.period.column] if totals.period else [])]
    loses_no_digit = (new.columns[totals.sum].scale or 0) >= (old.columns[totals.sum].scale or 0)
    return loses_no_digit and all(was[name] == now[name] for name in grouped)


def no_records(contract: Contract) -> pl.DataFrame:
    return pl.DataFrame(schema={"_record": pl.Int64(), "_line": pl.Int64(), **schema(contract)})


def groups(contract: Contract) -> list[str]:
    """The columns that name one total."""
    return [*contract.totals.by, *(["period"] if contract.totals.period else [])] if contract.totals else []


def totals_of(outputs: pl.DataFrame, contract: Contract) -> pl.DataFrame | None:
    if (totals := contract.totals) is None:
        return None
    period = (totals.period.column, totals.period.every) if totals.period else None
    needed = {*totals.by, totals.sum, *(period[:1] if period else ())}
    if absent := sorted(needed - set(outputs.columns)):
        raise ContractError(f"[totals] needs {', '.join(absent)}, which the transformation does not give")
    return total(outputs, by=totals.by, period=period, timezone=contract.timezone, sum=totals.sum)


def combined(partials: Iterable[pl.DataFrame], contract: Contract) -> pl.DataFrame:
    """Partial totals added up. A total of nothing but missing values stays missing."""
    frame = pl.concat(partials).lazy()
    sums = sum_present(pl.col("total")), pl.col("records").sum()
    by = groups(contract)
    frame = frame.group_by(by).agg(sums).sort(by, nulls_last=True) if by else frame.select(sums)
    # The streaming engine raises where a decimal sum would wrap; the other one does not.
    return frame.filter(pl.col("records") > 0).collect(engine="streaming")


class Running:
    """Totals that grow, a frame of output rows at a time."""

    def __init__(self, contract: Contract) -> None:
        self._contract, self._partials = contract, list[pl.DataFrame]()
        self._grid = Grid(contract) if contract.totals else None

    def add(self, outputs: pl.DataFrame) -> None:
        if self._grid and not self._grid.add(outputs) and (sums := totals_of(outputs, self._contract)) is not None:
            self._partials += [sums] if sums.height else []

    def totals(self) -> pl.DataFrame | None:
        partials = [*self._partials, *(self._grid.frames() if self._grid else ())]
        if len(partials) == 1:  # as with every small file, for which adding up would cost as much again
            return partials[0].sort(groups(self._contract) or "records", nulls_last=True)
        return combined(partials, self._contract) if partials else None


class Interpreter:
    """Runs a version's transformation and totals."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        source = contract.transform.source if contract.transform else None
        self._transformation = None
        if source:
            from lab.lineage.transformation import load_transform  # late, as most feeds never need the engine

            self._transformation = load_transform(source)
        self._early, self._early_segments = Running(contract), list[Segment]()

    def run(self, records: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Outputs, and the records that ended without one."""
        return self._transformation.run(records) if self._transformation else (records, records.clear())

    def total_early(self, segment: Segment, records: pl.DataFrame) -> None:
        """Total a segment while it is in memory, in the hope that the file is all new. A user's code must wait."""
        if self._transformation is None:
            self._early.add(records)
            self._early_segments.append(segment)

    def part(self, context: Context, reading: Reading, skipped: pl.DataFrame, counts: Counts, attempt: str) -> Part:
        """Write the effect of a reading's records, less the skipped ones."""
        files, outputs, ends = context.files, [], []
        totalled_early = skipped.is_empty() and tuple(self._early_segments) == reading.segments
        running = self._early if totalled_early else Running(self.contract)
        for segment in () if totalled_early else reading.segments:
            omitted = skipped.filter(pl.col("_record").is_between(segment.first, segment.last))
            if omitted.height == segment.records:
                continue
            emitted, ended = self.run(skips.without(segments.scan(files, segment.file), omitted).collect())
            running.add(emitted)
            if self._transformation:
                outputs.append(segments.write_any(files, [emitted]))
                ends.append(segments.write_any(files, [ended]))
        part = Part(
            batch=reading.batch,
            attempt=attempt,
            reading=reading.id,
            counts=counts,
            skipped=segments.write_any(files, [skips.as_stored(skipped, self.contract.mode)]),
            outputs=tuple(filter(None, outputs)) if self._transformation else None,
            ends=tuple(filter(None, ends)),
            zone_rules=None if self.contract.timezone == "UTC" else zones.VERSION,
        )
        return with_totals(context, part, running.totals())

    def without(self, context: Context, part: Part, skipped: pl.DataFrame, lost: pl.DataFrame) -> Part:
        """The effect of a part that has `lost` some records. Where it is safe, the others are not read again."""
        contract = self.contract
        if not self._transformation and part.zone_rules in (None, zones.VERSION):
            if not (contract.totals and part.totals) or (less := totals_of(lost, contract)) is None:
                return part
            stored = segments.read(context.files, part.totals)
            left = combined([stored, less.with_columns(-pl.col("total", "records")).select(stored.columns)], contract)
            zero_may_be_missing = not contract.columns[contract.totals.sum].required and (left["total"] == 0).any()
            if not zero_may_be_missing:
                return with_totals(context, part, left)
        return self.part(context, context.state.readings[part.reading], skipped, part.counts, part.attempt)


def with_totals(context: Context, part: Part, totals: pl.DataFrame | None) -> Part:
    if totals is None:
        return part
    labels = totals.get_column("period", default=pl.Series([]))
    periods = (str(labels.min()), str(labels.max())) if labels.count() else None
    return replace(part, totals=segments.write(context.files, totals), periods=periods)
