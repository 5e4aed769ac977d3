"""A recipient's evidence, compared with what was sent."""

import json
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation

from lab.errors import LabError
from lab.store.findings import Check, Control, verdict

MAX_EVIDENCE_BYTES = 32 << 20
ACCEPTED = ("applied", "duplicate", "accepted", "acknowledged", "ok", "success")


def statement(evidence: bytes, sent: Control) -> dict[str, object]:
    """What JSON or JSON Lines evidence says. Of several objects, the one that names this export counts."""
    try:
        try:
            found = [json.loads(evidence, parse_float=Decimal)]
        except json.JSONDecodeError:
            found = [json.loads(line, parse_float=Decimal) for line in evidence.splitlines() if line.strip()]
    except (ValueError, RecursionError):
        return {}
    objects = [{"sha256": item.get("artifact")} | item for item in found if isinstance(item, dict)]
    by_id = [item for item in objects if item.get("supplier_id") == sent.supplier_id]
    by_hash = [item for item in objects if item["sha256"] == sent.sha256]
    return (by_id or by_hash or objects)[-1] if by_id or by_hash or len(objects) == 1 else {}


def same_number(stated: object, sent: object) -> bool:
    try:
        return Decimal(str(stated)) == Decimal(str(sent))
    except InvalidOperation:
        return False


def compare(evidence: bytes, given: Mapping[str, object], sent: Control) -> list[Check]:
    """A check for each thing that the recipient states, in the evidence itself or as `given` by whoever read it."""
    if not 0 < len(evidence) <= MAX_EVIDENCE_BYTES:
        raise LabError(f"evidence must not be empty or over {MAX_EVIDENCE_BYTES >> 20} MiB. Nothing was recorded.")
    stated = [(k, v) for said in (statement(evidence, sent), given) for k, v in said.items() if v is not None]
    checks = []
    for name, value in stated:
        expected = "accepted" if name == "status" else getattr(sent, name, None)
        if name == "status":
            agrees = str(value).lower() in ACCEPTED
        elif name in ("records", "total") and expected is not None:
            agrees = same_number(value, expected)
        elif name in ("sha256", "supplier_id"):
            agrees = str(value).lower() == str(expected).lower()
        else:
            continue
        found = str(value)[:80]
        message = f"the recipient's {name} is {found}, and should be {expected}"
        checks.append(verdict(name, agrees, message, found, expected, "reject"))
    if not any(check.rule in ("sha256", "records") or check.action == "reject" for check in checks):
        raise LabError(
            f"the evidence states no sha256 or count of records for {sent.supplier_id}, so nothing ties it to these "
            "bytes. Give what the recipient stated with --sha256 or --records. Nothing was recorded."
        )
    return checks
