"""What `lab verify` prints for the pack of a value."""

from pathlib import Path

from lab.cli.options import wants_json
from lab.cli.printing import print_json, say, show

UNKNOWABLE = (
    "The sender's word stands for contracts, decisions, the order of files, and that no other file was supplied.\n"
    "index.html has the contracts, and each file's hash."
)


def verify_value(pack: Path, run_code: bool) -> int:
    import polars as pl

    from lab.evidence.value.checking import check

    result = check(pack, run_code=run_code)
    status = "damaged" if result.problems else "unconfirmed" if result.unconfirmed else "complete"
    value = None if result.problems else result.value
    sources = {run.id: (pack / run.source).read_text(encoding="utf-8") for run in value.runs} if value else {}
    inputs = {run.id: run.described for run in value.runs} if value else {}
    if wants_json():
        asked = {"subject": value.subject, "where": value.where, "rows": value.rows} if value else {"rows": None}
        found = {"files": result.accounts, "calculations": sources, "inputs": inputs, "caveats": result.caveats}
        doubts = {"problems": result.problems, "unconfirmed": result.unconfirmed}
        print_json({"pack": pack, "status": status} | asked | found | doubts)
    elif value is None:
        say("\n".join([*result.problems, f"{pack} does not verify."]))
    else:
        show(pl.DataFrame(result.accounts))
        for run in value.runs:
            given = "".join(f", with {name} = {each!r}" for name, each in run.definition.parameters.items())
            zone = "" if run.definition.timezone in (None, "UTC") else f", in {run.definition.timezone}"
            say(f"\n{run.id} is{zone}{given}:\n{sources[run.id].strip()}")
            say("\n".join(f"  {table} = {said}" for table, said in inputs[run.id].items()))
        selection = "".join(f", where {column} is {cell or 'missing'}" for column, cell in value.where.items())
        say(f"\nThese files give this value of {value.subject}{selection}:")
        show(pl.DataFrame(value.rows))
        say("\n".join([*result.caveats, *result.unconfirmed, UNKNOWABLE]))
    return int(status != "complete")
