"""From TOML to a contract that is known to make sense."""

import ast
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterable
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from lab import zones
from lab.errors import ContractError
from lab.feeds.terms import (
    COUNTED_TIMES,
    EDITION,
    EXACT,
    MAX_COLUMNS,
    MAX_SCALE,
    NUMERIC,
    TEMPORAL,
    ChangesSection,
    Column,
    Header,
    Terms,
    Transform,
    fold,
    spelled,
    typed,
)

FEED_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
SQL_SCHEMAS = ("information_schema", "pg_catalog")
NOT_FLOAT = ("text", "boolean", *EXACT, *TEMPORAL)


class Contract(Terms, frozen=True):
    @classmethod
    def load(cls, path: str | Path) -> "Contract":
        path = Path(path)
        try:
            return cls.parse(path.read_text("utf-8-sig"), path.parent)
        except OSError as error:
            raise ContractError(f"cannot read the contract {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ContractError(f"{path} is not a contract: expected TOML text in UTF-8") from None
        except ContractError as error:
            raise ContractError(f"{path}: {error}", **error.facts) from None

    @classmethod
    def parse(cls, text: str, folder: str | Path | None = None) -> "Contract":
        """A checked contract from TOML. `transform.file` is relative to `folder`. This evaluates any `rules`."""
        try:
            document = tomllib.loads(text.removeprefix("\ufeff"), parse_float=Decimal)
        except tomllib.TOMLDecodeError as error:
            raise ContractError(f"the contract is not valid TOML: {error}") from None
        return _build(document, Path(folder or ".")).in_latest_edition()

    @classmethod
    def decode(cls, data: bytes | str) -> "Contract":
        try:
            contract = msgspec.json.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise ContractError(f"a stored contract cannot be read: {error}") from None
        if contract.edition > EDITION:
            raise ContractError("a stored contract was written by a later release of lab; upgrade to read it")
        return contract if "edition" in msgspec.json.decode(data) else replace(contract, edition=1)

    def in_latest_edition(self) -> "Contract":
        """The contract as it reads new files."""
        return replace(self, edition=self.latest_edition)

    def for_sheet(self, sheet: str | None) -> "Contract":
        """The contract of a batch that is one sheet of a workbook."""
        return self if sheet is None else replace(self, file=replace(self.file, sheet=sheet))


def _build(document: dict[str, Any], folder: Path) -> Contract:
    _check_keys(document, inspect.type_info(Contract), "")
    if isinstance(document.get("columns"), dict):
        # Converted one by one, because msgspec leaves a mapping's key out of its messages.
        columns = {name: _convert(table, Column, f"columns.{name}") for name, table in document["columns"].items()}
        document = document | {"columns": columns}
    contract: Contract = _convert(document, Contract, "")
    _check_feed(contract)
    columns = {name: _column(name, column, contract.timezone) for name, column in contract.columns.items()}
    contract = replace(contract, columns=columns, transform=_transform(contract.transform, folder))
    _check_file(contract)
    _check_totals(contract)
    _check_policy(contract)
    _check_collections(contract)
    _check_window(contract)
    if contract.rules or contract.file.skip_rows or any(column.pattern is not None for column in columns.values()):
        from lab.feeds.rules import check_expressions

        check_expressions(contract)
    keys = {
        name: [_literal(value, columns[name], contract.timezone, f"policy.required_keys.{name}") for value in values]
        for name, values in sorted(contract.policy.required_keys.items())
    }
    return replace(contract, policy=replace(contract.policy, required_keys=keys), changes=_changes(contract))


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ContractError(message)


def nearest(word: str, known: Collection[str]) -> str:
    close = get_close_matches(word.lower(), known, n=1, cutoff=0.5)
    return f"did you mean {close[0]}?" if close else f"expected one of {', '.join(known)}"


def _check_keys(value: Any, expected: inspect.Type, where: str) -> None:
    match expected, value:
        case inspect.UnionType(types=options), _:
            for option in options:
                _check_keys(value, option, where)
        case inspect.StructType(fields=fields), dict():
            known = {field.name: field.type for field in fields if field.name != "edition"}
            for key, item in value.items():
                path = f"{where}.{key}".lstrip(".")
                if key not in known:
                    raise ContractError(f"unknown key {path}; {nearest(key, known)}", key=path)
                _check_keys(item, known[key], path)
        case inspect.DictType(value_type=inner), dict():
            for key, item in value.items():
                _check_keys(item, inner, f"{where}.{key}")
        case inspect.ListType(item_type=inner), list():
            for item in value:
                _check_keys(item, inner, where)
        case inspect.LiteralType(values=choices), _ if value not in choices:
            raise ContractError(f"{where} cannot be {value!r}; expected one of {', '.join(map(repr, choices))}")


def _convert(value: Any, kind: type, where: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        place = (where + path.rstrip("`")).lstrip(".") or "the contract"
        message = message.replace("Object missing required field", "missing").replace("`object", "`table")
        raise ContractError(f"{place}: {message[0].lower()}{message[1:].replace(' | null', '')}") from None


def _check_names(
    contract: Contract, where: str, names: Iterable[str | None], types: Collection[str] = (), *, required: bool = False
) -> None:
    """Each name must be a declared column, once, and of one of these types if any are given."""
    given = [name for name in names if name is not None]
    for name in given:
        if name not in contract.columns:
            raise ContractError(f"{where} names {name}, which is not a column; {nearest(name, contract.columns)}")
        kind = contract.columns[name].type
        _require(not types or kind in types, f"{where} names the {kind} column {name}; expected {' or '.join(types)}")
        _require(given.count(name) == 1, f"{where} names {name} twice")
        _require(contract.columns[name].required or not required, f"{where} names {name}, which is not required")


def _check_feed(contract: Contract) -> None:
    _require(FEED_NAME.fullmatch(contract.name), f"name {contract.name!r} must be 1 to 100 letters, digits, - and _")
    _require(contract.name.lower() not in SQL_SCHEMAS, f"name {contract.name!r} is reserved in SQL; choose another")
    _require(0 < len(contract.columns) <= MAX_COLUMNS, f"[columns] must declare 1 to {MAX_COLUMNS} columns")
    _require(
        len({name.lower() for name in contract.columns}) == len(contract.columns), "two columns differ only in case"
    )
    try:
        zones.zone(contract.timezone)
    except KeyError:
        raise ContractError(f"timezone {contract.timezone!r} is unknown; expected a name like Europe/London") from None
    _check_names(contract, "key", contract.key, NOT_FLOAT, required=True)


def _composed(text: str) -> str:
    """In the one Unicode spelling that cells are compared in."""
    return unicodedata.normalize("NFC", text)


def _literal(value: Any, column: Column, timezone: str, where: str) -> Any:
    try:
        return spelled(typed(_composed(value) if isinstance(value, str) else value, column, timezone))
    except (ValueError, ArithmeticError):
        scale = f" of scale {column.scale}" if column.type == "decimal" else ""
        raise ContractError(f"{where}: {value} is not a value of this {column.type} column{scale}") from None


def _column(name: str, column: Column, timezone: str) -> Column:
    where = f"columns.{name}"
    _require(not name.startswith("_"), f"{where}: names that start with _ are reserved; rename it and set `header`")
    # polars would take the last two for a wildcard and a regular expression.
    usable = name and name.isprintable() and name == name.strip() and name != "*" and not name.startswith("^")
    _require(usable, f"{name!r} cannot name a column; rename it and set `header`")
    if column.type == "decimal":
        _require(column.scale is not None, f"{where} needs a scale from 0 to {MAX_SCALE}: its number of decimal places")
    else:
        _require(column.scale is None, f"{where}: only a decimal has a scale")
    _require(column.pattern is None or column.type == "text", f"{where}: only text has a pattern")
    _check_amount(where, column)
    _check_format(where, column)
    if column.references:
        _require(FEED_NAME.fullmatch(column.references.feed), f"{where}.references.feed is not the name of a feed")
        _require(column.type != "float", f"{where}: a float cannot refer to another feed")
    bounds = {key: value for key, value in (("min", column.min), ("max", column.max)) if value is not None}
    _require(not bounds or column.type in NUMERIC + TEMPORAL, f"{where}: only numbers and times have a min or max")
    bounds = {key: _literal(value, column, timezone, f"{where}.{key}") for key, value in bounds.items()}
    ordered = [typed(value, column, timezone) for value in bounds.values()]
    _require(ordered == sorted(ordered), f"{where}: min is above max")
    one_of = column.one_of and [_literal(value, column, timezone, f"{where}.one_of") for value in column.one_of]
    return replace(column, one_of=one_of, null=[_composed(marker.strip()) for marker in column.null], **bounds)


def _check_header(where: str, header: Header | None) -> None:
    names = [header] if isinstance(header, str) else header if isinstance(header, list) else []
    _require(all(map(fold, names)), f"{where} is empty; give a column's name or position")


def _check_amount(where: str, column: Column) -> None:
    """The headers of a column, and the settings that make one number of two cells."""
    sign = column.sign
    for key in ("header", "minus", "plus"):
        _check_header(f"{where}.{key}", getattr(column, key))
    given = [key for key in ("minus", "plus", "sign") if getattr(column, key) is not None]
    _require(len(given) < 2, f"{where} has both {' and '.join(given)}; an amount gets its sign in one way")
    _require(not given or column.type in NUMERIC, f"{where}: only a number has a {''.join(given)}")
    if sign:
        _check_header(f"{where}.sign.header", sign.header)
        both = set(map(fold, sign.negative)) & set(map(fold, sign.positive))
        _require(not both, f"{where}.sign has the mark {min(both, default='')!r} as both negative and positive")


def _check_format(where: str, column: Column) -> None:
    if column.format is None:
        return
    _require(column.type in TEMPORAL, f"{where}: only a date or timestamp has a format")
    if column.format in COUNTED_TIMES:
        return
    codes = [code for code in re.findall("%(.?)", column.format) if code != "%"]
    for code in codes:
        _require(code and code in "YymbBdaAHIMSfpz", f"{where}.format cannot have %{code}")
    parts = [sum(code in spellings for code in codes) for spellings in ("Yy", "mbB", "d")]
    example = f'as "%d %b %Y" does, or be one of {", ".join(COUNTED_TIMES)}'
    _require(parts == [1, 1, 1], f"{where}.format must give a year, a month and a day, {example}")
    _require(len(set(codes)) == len(codes) and not {"H", "I"} <= set(codes), f"{where}.format gives a part twice")
    _require(("I" in codes) == ("p" in codes), f"{where}.format needs %I and %p together, or neither")


def check_encoding(encoding: str, where: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ContractError(f"{where} {encoding!r} is not a Python text codec, such as cp1252") from None


def _check_file(contract: Contract) -> None:
    file = contract.file
    check_encoding(file.encoding, "file.encoding")
    if file.language is not None:
        from babel.localedata import exists

        _require(exists(file.language), f"file.language {file.language!r} is unknown; expected a code like de or pt_BR")
    if file.unpivot:
        _check_names(contract, "file.unpivot", (file.unpivot.names, file.unpivot.values))
        unpivoted = (contract.columns[name] for name in (file.unpivot.names, file.unpivot.values))
        _require(not any(c.second_header for c in unpivoted), "an unpivoted column cannot read a second column")
        _require(file.header_rows, "file.unpivot needs a header")
        _require(contract.sources(), "file.unpivot needs one more column, by which to find the header")
        _require(not file.trailer, "file.trailer cannot be combined with file.unpivot")
    if file.trailer:
        named = (file.trailer.total, file.trailer.count)
        _require(any(named), "file.trailer must name the column of its `total`, of its `count`, or both")
        _check_names(contract, "file.trailer", named)
        _check_names(contract, "file.trailer.total", named[:1], EXACT)
        others = [name for name, column in contract.columns.items() if column.required and name not in named]
        _require(others, "file.trailer needs another required column, which the trailer leaves empty")
    if file.balance:
        _check_names(contract, "file.balance.of", [file.balance.of], EXACT)
        _check_header("file.balance.header", file.balance.header)
        _require(not file.unpivot, "file.balance cannot be combined with file.unpivot")
    timed = [name for name in contract.key if contract.columns[name].type == "timestamp"]
    why = "two records an hour apart would share a key; take it out of the key, or ask for times with an offset"
    _require(not (file.repeated_hour and timed), f"file.repeated_hour: with {', '.join(timed)} in the key, {why}")
    _check_sources(contract)


def _check_sources(contract: Contract) -> None:
    owners: dict[str | int, str] = {}
    for cells, (name, names, position) in contract.sources().items():
        has_header = contract.file.header_rows or position is not None
        _require(has_header, f"columns.{name}: with header_rows = 0, name each column by position, as header = 1 does")
        for header in names if position is None else [position + 1]:
            place = header if isinstance(header, int) else fold(header)
            if cells == name:
                owner = owners.setdefault(place, name)
                _require(owner == name, f"columns {owner} and {name} both have the header {header!r}")
            else:  # What completes one column may also be declared as another.
                _require(owners.get(place) != name, f"columns.{name} reads the column {header!r} twice")


def _check_totals(contract: Contract) -> None:
    if not (totals := contract.totals):
        return
    for name in totals.by:
        _require(name not in ("period", "total", "records"), f"totals.by: totals have a column {name} of their own")
    _require(len(set(totals.by)) == len(totals.by), "totals.by names a column twice")
    _require(totals.sum not in totals.by, f"totals.by names {totals.sum}, which is the summed column")
    if not contract.transform:  # A transformation may make or retype any of these columns.
        _check_names(contract, "totals.sum", [totals.sum], EXACT)
        _check_names(contract, "totals.by", totals.by, NOT_FLOAT)
        _check_names(contract, "totals.period.column", [totals.period.column] if totals.period else [], TEMPORAL)


def _check_policy(contract: Contract) -> None:
    policy = contract.policy
    if isinstance(policy.max_invalid, str):
        share = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)%", policy.max_invalid)
        _require(share and float(share[1]) <= 100, 'policy.max_invalid must be a count, or a share such as "2%"')
    if policy.records:
        _require(policy.records[0] <= policy.records[1], "policy.records must be [fewest, most]")
    _require(policy.on_failure == "reject" or contract.mode == "replace", 'policy.on_failure needs mode = "replace"')
    _require(policy.on_failure != "keep" or contract.key, 'policy.on_failure = "keep" needs a key')
    _check_names(contract, "policy.required_keys", policy.required_keys, NOT_FLOAT)
    _check_names(contract, "policy.may_lack", policy.may_lack)
    _check_names(contract, "policy.not_all_null", policy.not_all_null)


def _check_collections(contract: Contract) -> None:
    for group in contract.groups:
        _check_names(contract, "groups.by", group.by, NOT_FLOAT)
        _check_names(contract, "groups.balance", [group.balance], EXACT)
    if contract.calendar:
        _check_names(contract, "calendar.effective", [contract.calendar.effective], TEMPORAL)


def _check_window(contract: Contract) -> None:
    is_window = contract.mode == "window"
    _require(contract.window or not is_window, 'mode = "window" needs [window], with the `column` of its dates')
    if contract.window:
        _require(is_window, '[window] needs mode = "window"')
        _check_names(contract, "window.column", [contract.window.column], TEMPORAL, required=True)


def _changes(contract: Contract) -> ChangesSection:
    changes, delete = contract.changes, contract.changes.delete
    _require(contract.mode == "changes" or changes == ChangesSection(), '[changes] needs mode = "changes"')
    _require(contract.mode != "changes" or contract.key, 'mode = "changes" needs a key, to say which record changes')
    _check_names(contract, "changes.order", [changes.order], EXACT + TEMPORAL, required=True)
    _require(changes.order not in contract.key, "changes.order is part of the key, so no record would replace another")
    if delete is None:
        return changes
    _check_names(contract, "changes.delete.column", [delete.column], NOT_FLOAT)
    _require(delete.column not in (*contract.key, changes.order), "changes.delete.column is the order or in the key")
    column = contract.columns[delete.column]
    values = [_literal(value, column, contract.timezone, "changes.delete.values") for value in delete.values]
    return replace(changes, delete=replace(delete, values=values))


def _transform(transform: Transform | None, folder: Path) -> Transform | None:
    if transform is None:
        return None
    _require((transform.source is None) != (transform.file is None), "[transform] needs either `file` or `source`")
    try:
        source = (folder / transform.file).read_text("utf-8-sig") if transform.file else transform.source or ""
        ast.parse(source, "transform")
    except OSError as error:
        raise ContractError(f"cannot read transform.file {error.filename}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise ContractError(f"the transformation is not valid Python: {error}") from None
    _require(re.search(r"\btransform\b", source), "the transformation must define transform(records)")
    return Transform(source=source)
