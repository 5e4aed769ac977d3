"""Conditions on a record that reach beyond it: references to other feeds, and groups that stay together."""

import polars as pl

from lab.errors import ContractError, LabError
from lab.feeds.contract import Contract
from lab.feeds.terms import Group
from lab.pipeline import outcomes
from lab.pipeline.context import Context
from lab.pipeline.results.view import View
from lab.store import segments
from lab.store.entries import Reading


def referenced_feeds(contract: Contract) -> list[str]:
    return [column.references.feed for column in contract.columns.values() if column.references]


def columns_of(context: Context, reading: Reading, names: list[str]) -> pl.DataFrame:
    """Some columns of a reading that has valid records."""
    wanted = dict.fromkeys(["_record", "_line", *names])
    return pl.concat(segments.scan(context.files, s.file).select(*wanted).collect() for s in reading.segments)


def unreferenced(context: Context, reading: Reading, contract: Contract) -> list[pl.DataFrame]:
    """Problems of the records whose reference fails in the state as last read."""
    found = []
    for name, column in contract.columns.items():
        if not (reference := column.references) or not reading.segments:
            continue
        ours = columns_of(context, reading, [name]).drop_nulls(name)
        try:
            view = View.of(context, context.state, reference.feed)
            theirs = view.records(reference.where)[reference.column].cast(ours.schema[name])
        except (LabError, pl.exceptions.PolarsError) as error:
            if isinstance(error, LabError) and error.facts.get("file"):
                raise
            raise ContractError(f"{name} refers to {reference.feed}.{reference.column}, but {error}") from error
        wanted = " and ".join(f"{key} {value}" for key, value in reference.where.items())
        where = f"is not a current {reference.column} of {reference.feed}" + (f" with {wanted}." if wanted else ".")
        if view.purged:
            where += f" Records of {reference.feed} were purged, and cannot be referred to."
        message = pl.format("{} {} {}", pl.lit(name), outcomes.shown(name), pl.lit(where))
        failed = ours.filter(~pl.col(name).is_in(theirs.drop_nulls().implode()))
        found.append(outcomes.problems(failed, name, "references", message))
    return found


def broken_groups(context: Context, reading: Reading, group: Group, skipped: pl.DataFrame) -> pl.DataFrame:
    """Problems of the records, otherwise acceptable, whose group does not balance or has lost a member."""
    members = columns_of(context, reading, [*group.by, *([group.balance] if group.balance else [])])
    failed = skipped.filter(pl.col("outcome").is_in([outcomes.INVALID, outcomes.CONFLICT]))
    lost = [members.join(failed, on="_record", how="semi").select(group.by)]
    if reading.invalid:
        lost.append(segments.read(context.files, reading.invalid).select(group.by))
    broken = [pl.concat(lost).with_columns(_why=pl.lit("another of its records failed"))]
    if group.balance:
        once = members.join(outcomes.load(context.files, reading.repeats), on="_record", how="anti")
        amount = pl.col(group.balance)
        amount = amount.cast(pl.Int128) if members.schema[group.balance].is_integer() else amount
        sums = once.group_by(group.by).agg(_sum=amount.sum()).filter(pl.col("_sum") != 0)
        broken.append(sums.select(*group.by, _why=pl.format("its {} sums to {}", pl.lit(group.balance), "_sum")))
    reasons = pl.concat(broken).unique(group.by, keep="first")
    records = members.join(skipped, on="_record", how="anti").join(reasons, on=group.by, nulls_equal=True)
    message = pl.format("group {} cannot be applied, because {}.", outcomes.named(group.by), "_why")
    return outcomes.problems(records, group.by[0], "group", message)
