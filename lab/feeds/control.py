"""A supplier's control file, and its comparison with what was read."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from lab.errors import LabError
from lab.feeds.contract import nearest
from lab.feeds.formats.objects import unique_keys
from lab.store.findings import Check, Control, Measurements, verdict
from lab.wording import counted

MAX_CONTROL_BYTES = 1 << 20


def load_control(path: str | Path, original: object = None) -> Control:
    """If the path is that of a copy, messages name the `original`."""
    name = original or path
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_CONTROL_BYTES + 1)
        if len(data) > MAX_CONTROL_BYTES:
            raise ValueError(f"it is over the limit of {MAX_CONTROL_BYTES >> 20} MiB")
        return _control(json.loads(data, parse_float=Decimal, object_pairs_hook=unique_keys))
    except OSError as error:
        raise LabError(f"cannot read the control file {name}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise LabError(f"the control file {name} is not JSON: {error}") from None
    except ValueError as error:
        raise LabError(f"the control file {name} cannot be used: {error}") from None


def _control(fields: Any) -> Control:
    if not isinstance(fields, dict):
        raise ValueError('expected an object such as {"records": 120, "total": "5400.25"}')
    for key in fields:
        if key not in Control.__struct_fields__:
            raise ValueError(f"unknown key {key!r}; {nearest(key, Control.__struct_fields__)}")
    if (total := fields.get("total")) is not None:
        if not re.fullmatch(r"[+-]?[0-9]{1,60}(\.[0-9]{1,60})?([eE][+-]?[0-9]{1,2})?", str(total)):
            raise ValueError(f'total must be a plain number such as "5400.25", not {total!r}')
        fields["total"] = f"{Decimal(total):f}"
    if (digest := fields.get("sha256")) is not None:
        if not re.fullmatch(r"[0-9a-fA-F]{64}", str(digest)):
            raise ValueError("sha256 must be 64 hexadecimal digits")
        fields["sha256"] = str(digest).lower()
    control = msgspec.convert(fields, Control, strict=False)
    for name in ("records", "sequence", "pages"):
        if not 0 <= (getattr(control, name) or 0) < 2**63:
            raise ValueError(f"{name} must be a count from 0")
    if control.first_date and control.last_date and control.first_date > control.last_date:
        raise ValueError("first_date is after last_date")
    return control


def compare(control: Control, measurements: Measurements, sha256: str) -> list[Check]:
    """One check for each statement that can be judged without the feed's history."""
    checks = []
    if control.records is not None:
        checks.append(compare_count("control_records", "the control file", control.records, measurements))
    if control.total is not None:
        checks.append(compare_total("control_total", "the control file", Decimal(control.total), measurements))
    if control.sha256 is not None:
        message = f"the control file states the sha256 {control.sha256}, and the file has {sha256}"
        checks.append(verdict("control_sha256", control.sha256.lower() == sha256, message, sha256, control.sha256))
    if control.pages is not None and control.snapshot:
        checks.append(Check("consistency", "pass", found="snapshot", expected="snapshot"))
    elif control.pages is not None:
        message = "the extract was paged with no snapshot token, so its pages may show different moments"
        checks.append(Check("consistency", "note", message, found="unknown", expected="snapshot"))
    return checks


def compare_count(rule: str, source: str, stated: int, measurements: Measurements) -> Check:
    message = (
        f"{source} states {counted(stated, 'record')}, and {counted(measurements.records, 'was read', 'were read')}"
    )
    return verdict(rule, stated == measurements.records, message, measurements.records, stated)


def compare_total(rule: str, source: str, stated: Decimal, measurements: Measurements) -> Check:
    message = f"{source} states a total of {stated:f}, and "
    if measurements.total is None and (stated or measurements.records):
        reason = "there is nothing to compare it with: the contract sums no declared column, or that column is empty"
        return Check(rule, "hold", message + reason, expected=f"{stated:f}")
    total = measurements.total or "0"
    message += f"the records sum to {total}"
    if measurements.invalid:
        message += f", leaving out {measurements.invalid:,} invalid"
    return verdict(rule, stated == Decimal(total), message, total, f"{stated:f}")
