"""Users' polars expressions, in steps and in a contract's rules: arithmetic that is exact, or fails, or is refused.

polars wraps integers, rounds decimal products and sums missing values as zero, all silently. `exact` reads an
expression through its JSON form, lets through the operations listed here, rewrites those that it can make exact, and
refuses the rest. That form belongs to polars and may change with it; tests/lineage/test_arithmetic.py fails if it does.
"""

import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any, Literal, get_args

import polars as pl

from lab.errors import ContractError

Node = Any
Missing = Literal["propagate", "skip"]
Rounding = Literal["half_even", "half_up", "half_down", "down", "up", "floor", "ceiling"]

WHOLE = pl.Decimal(38, 0)
ELEMENT = "_element_"

Span = tuple[int, int]  # rows of a partition: the first and the last, counted from a row's own place
FAR = 2**40  # beyond any partition's end
EVERY_ROW = (-FAR, FAR)

# The kinds of node in the JSON form, and for some the one field that holds their operands.
KINDS = set(
    """
    Agg Alias BinaryExpr Cast Column Eval Explode Filter Function Gather KeepName Literal Over RenameAlias Rolling
    Selector Slice Sort SortBy StructEval SubPlan Ternary
    """.split()  # noqa: SIM905
)
OPERANDS = {"Cast": "expr", "Eval": "expr", "Function": "input", "StructEval": "expr"}

# Operations go by polars' own names. A family, such as Boolean, stands for all its members.
COMPARISONS = {"Eq", "NotEq", "EqValidity", "NotEqValidity", "Lt", "LtEq", "Gt", "GtEq"}
# These choose, compare, count or spell values, and compute no new amount.
HARMLESS = COMPARISONS | set(
    """
    Alias And Append ArgMax ArgMin ArgSort ArgUnique ArgWhere AsStruct BinaryExpr Bitwise Boolean Business Categorical
    Clip Coalesce Column Count CumCount CumMax CumMin Cut DropNans DropNulls Explode ExtendConstant FillNull
    Filter First FirstNonNull Gather GatherEvery Implode IndexOf Item KeepName Last LastNonNull Len Literal LogicalAnd
    LogicalOr Max MaxBy MaxHorizontal Min MinBy MinHorizontal Mode NUnique NullCount Or Over PeakMax PeakMin RLE RLEID
    Range Rank RenameAlias Repeat RepeatBy Replace ReplaceStrict Reverse SearchSorted SetSortedFlag Shift ShiftAndFill
    Sign Slice Sort SortBy StringExpr StructExpr TemporalExpr Ternary ToPhysical TopK TopKBy Unique UniqueCounts
    ValueCounts Xor FillNullWithStrategy.Backward FillNullWithStrategy.Forward FillNullWithStrategy.Max
    FillNullWithStrategy.Min FillNullWithStrategy.One FillNullWithStrategy.Zero ListExpr.ArgMax ListExpr.ArgMin
    ListExpr.Concat ListExpr.Contains ListExpr.CountMatches ListExpr.DropNulls ListExpr.Gather ListExpr.GatherEvery
    ListExpr.Get ListExpr.Join ListExpr.Length ListExpr.Max ListExpr.Min ListExpr.SetOperation ListExpr.Shift
    ListExpr.Slice ListExpr.Sort ListExpr.ToStruct RollingExpr.Max RollingExpr.Min
    """.split()  # noqa: SIM905
)
# These round because they are asked to.
ROUNDINGS = {"Ceil", "Floor", "Round", "Truncate"}
# These have no exact answer, and say so by giving a float.
STATISTICS = {"Exp", "Log", "Median", "Pow.Sqrt", "Quantile", "Std", "Var"}
# polars' streaming engine computes these itself, and raises where a decimal sum would wrap.
STREAMED = {"Alias", "Column", "Count", "Len", "Literal", "Max", "Min", "Minus", "Multiply", "Plus", "Sum"}


def require_named_columns(expression: pl.Expr) -> None:
    """Refuse what would hide an expression's inputs or its failures from the lineage."""
    if operations(expression) & {"Selector", "SubPlan"}:
        raise ContractError(f"{expression} selects columns by pattern or position; name each column")


def require_row_wise(expression: pl.Expr) -> None:
    require_named_columns(expression)

    def without_nested(node: Node) -> Node:
        # Work inside one cell's list stays in its row, but polars cannot tell that without a schema.
        if "Eval" in node and node["Eval"]["variant"] != "Cumulative":
            return node["Eval"]["expr"]
        return node

    tree = _tree(expression)
    plain = _rewrite(tree, without_nested)
    if not (expression if plain == tree else _expression(plain)).meta.is_row_separable():
        raise ContractError(
            f"{expression} depends on other rows than its own (as a mean, a shift or a guessed date format does); "
            "that belongs in a window or aggregate step of a calculation"
        )


def operations(expression: pl.Expr) -> set[str]:
    def of(node: Node) -> set[str]:
        return {_operation(node)}.union(*map(of, _operands(node)))

    return of(_tree(expression))


def spans(expression: pl.Expr) -> set[Span]:
    """The rows that a window's expression reads for one row. Where that is not known, it is EVERY_ROW."""

    def of(node: Node) -> set[Span]:
        if _operation(node) in ("Column", "Literal"):
            return {(0, 0)}
        own, operands = _own_spans(node), [of(operand) for operand in _operands(node)]
        if EVERY_ROW in own or any(EVERY_ROW in operand for operand in operands):
            return {EVERY_ROW}
        values = operands[0] if own != {(0, 0)} else set().union(*operands)
        return {(max(a + c, -FAR), min(b + d, FAR)) for a, b in own for c, d in values}

    return of(_tree(expression))


def _own_spans(node: Node) -> set[Span]:
    """The rows that one operation reads of its operands."""
    name, operands = _operation(node), _operands(node)
    if name in ("Shift", "ShiftAndFill", "Diff.Ignore"):
        places = _literal(operands[1])
        if not isinstance(places, int) or not all("Literal" in fill for fill in operands[2:]):
            return {EVERY_ROW}
        return {(-places, -places), (0, 0)} if name == "Diff.Ignore" else {(-places, -places)}
    if name in ("CumSum", "CumMin", "CumMax", "CumCount"):
        return {(0, FAR) if node["Function"]["function"][name]["reverse"] else (-FAR, 0)}
    if name.startswith("RollingExpr."):
        options = node["Function"]["function"]["RollingExpr"]["options"]
        ahead = (options["window_size"] - 1) // 2 if options["center"] else 0
        return {(ahead + 1 - options["window_size"], ahead)}
    by_itself = _with_operands(node, lambda operand: operand if "Literal" in operand else {"Column": ELEMENT})
    with suppress(pl.exceptions.PolarsError):  # without a schema, polars cannot tell for work inside a list
        if operands and _expression(by_itself).meta.is_row_separable():
            return {(0, 0)}
    return {EVERY_ROW}


def exact(expression: pl.Expr, schema: pl.Schema, missing: Missing = "propagate", *, streamed: bool = False) -> pl.Expr:
    """The same expression, made to raise where it would wrap or round. An operation that cannot be is refused now.

    `streamed` promises that the query holds only STREAMED operations, so that its decimal sums need no check.
    """
    rewritten = _exact(json.dumps(_tree(expression)), tuple(schema.items()), missing, streamed)
    return expression if rewritten is None else rewritten


@lru_cache(256)
def _exact(text: str, columns: tuple[tuple[str, pl.DataType], ...], missing: Missing, streamed: bool) -> pl.Expr | None:
    """None if nothing needs changing. Every batch asks for the same few, and each takes milliseconds to work out."""
    tree = json.loads(text)
    changed = _rewrite(tree, _Exact(pl.Schema(columns), missing, streamed).change)
    return None if changed == tree else _expression(changed)


class _Exact:
    """Rewrites one node, whose operands are already exact."""

    def __init__(self, schema: pl.Schema, missing: Missing, streamed: bool) -> None:
        self.schema, self.missing, self.streamed = schema, missing, streamed
        self.narrowed: list[Node] = []  # the casts that bring a 38-digit result back to its integer type

    def change(self, node: Node) -> Node:
        name = _operation(node)
        rules = {
            **dict.fromkeys(COMPARISONS, self.comparison),
            **dict.fromkeys(("Plus", "Minus", "Multiply", "TrueDivide", "FloorDivide", "Modulus"), self.arithmetic),
            **dict.fromkeys(("Negate", "Abs", "SumHorizontal", "CumSum"), self.function),
            **dict.fromkeys(("Sum", "Mean"), self.reduction),
            **dict.fromkeys(("Cast", "StringExpr.ToDecimal"), self.cast),
            **dict.fromkeys(("Eval", "ListExpr.Sum", "ListExpr.Mean"), self.in_list),
            "Pow.Generic": self.power,
            "Diff.Ignore": self.difference,
            "RollingExpr.Sum": self.rolling_sum,
        }
        if name in rules:
            return rules[name](node)
        if name in ROUNDINGS | STATISTICS or {name, name.partition(".")[0]} & HARMLESS:
            return node
        return self.only_on_floats(node)

    def only_on_floats(self, node: Node) -> Node:
        if self.dtype(node).is_float() and any(self.dtype(part).is_float() for part in _operands(node)):
            return node
        raise ContractError(
            f"{_expression(node)} could wrap, round or leave out a missing value unnoticed, so it is not among the "
            "listed operations (docs/lineage.md, Arithmetic). Write it with those, or cast to a float to accept that"
        )

    def dtype(self, node: Node) -> pl.DataType:
        return dtype_of(_expression(node), self.schema)

    def wide(self, node: Node) -> Node:
        if node in self.narrowed:
            return node["Cast"]["expr"]
        return _cast(_cast(node, pl.Int8()) if self.dtype(node) == pl.Boolean else node, WHOLE)

    def narrow(self, node: Node, dtype: pl.DataType) -> Node:
        self.narrowed.append(_cast(node, dtype))
        return self.narrowed[-1]

    def as_written(self, node: Node) -> Node:
        """Beside a decimal, the literal 0.75 means those digits, and not the nearest float."""
        body = dict(node["BinaryExpr"])
        for side, other in (("left", "right"), ("right", "left")):
            number = _literal(body[side])
            if isinstance(number, float) and self.dtype(body[other]).is_decimal():
                body[side] = _tree(pl.lit(Decimal(repr(number))))
        return {"BinaryExpr": body}

    def comparison(self, node: Node) -> Node:
        body = self.as_written(node)["BinaryExpr"]
        wide = {side: self.wide(body[side]) for side in ("left", "right") if body[side] in self.narrowed}
        return {"BinaryExpr": body | wide}

    def arithmetic(self, node: Node) -> Node:
        operator = node["BinaryExpr"]["op"]
        node = node if operator == "TrueDivide" else self.as_written(node)
        body, result = node["BinaryExpr"], self.dtype(node)
        if result.is_nested():
            return self.only_on_floats(node)
        if result.is_integer():
            sides = {side: self.wide(body[side]) for side in ("left", "right")}
            if operator in ("FloorDivide", "Modulus"):
                sides = {side: _cast(part, pl.Int128()) for side, part in sides.items()}
            return self.narrow(_cast({"BinaryExpr": body | sides}, WHOLE), result)
        if result.is_decimal() and operator == "TrueDivide":
            raise ContractError(f"{_expression(node)} would be rounded; divide in a convert step, or multiply out")
        if result.is_decimal() and operator == "Multiply":
            scale = scale_of(self.dtype(body["left"])) + scale_of(self.dtype(body["right"]))
            if scale > scale_of(result):
                return {"BinaryExpr": body | {"left": _cast(body["left"], pl.Decimal(38, scale))}}
        return node

    def power(self, node: Node) -> Node:
        base, exponent = _operands(node)
        times = _literal(exponent)
        if not isinstance(times, int) or not 1 <= times <= 8 or self.dtype(base).is_float():
            return self.only_on_floats(node)
        return reduce(lambda product, _: self.binary(product, "Multiply", base), range(times - 1), base)

    def difference(self, node: Node) -> Node:
        values, places = _operands(node)
        return self.binary(values, "Minus", _tree(_expression(values).shift(_expression(places))))

    def binary(self, left: Node, operator: str, right: Node) -> Node:
        return self.arithmetic({"BinaryExpr": {"left": left, "op": operator, "right": right}})

    def function(self, node: Node) -> Node:
        name, body = _operation(node), node["Function"]
        if name == "SumHorizontal" and self.missing == "propagate":
            body = body | {"function": {name: {"ignore_nulls": False}}}
            node = {"Function": body}
        if (result := self.dtype(node)).is_integer():
            node = self.narrow({"Function": body | {"input": [self.wide(part) for part in body["input"]]}}, result)
        if name != "CumSum":
            return node
        values, running = _expression(body["input"][0]), _expression(node)
        if result.is_decimal():
            running = _within_38_digits(running, values, result)
        gaps = values.is_null().cum_max(**body["function"][name])
        return _tree(pl.when(~gaps).then(running) if self.missing == "propagate" else running)

    def reduction(self, node: Node) -> Node:
        [(name, operand)] = node["Agg"].items()
        values, result, dtype = _expression(operand), _expression(node), self.dtype(operand)
        if name == "Sum" and dtype.is_integer():
            result = values.cast(pl.Int128).sum().cast(self.dtype(node))
        elif name == "Sum" and dtype.is_decimal() and not self.streamed:
            result = _within_38_digits(result, values, dtype)
        if self.missing == "skip":
            return _tree(sum_present(values, result))
        return _tree(pl.when(values.null_count() == 0).then(result))

    def rolling_sum(self, node: Node) -> Node:
        body, [values] = node["Function"], _operands(node)
        options, dtype = body["function"]["RollingExpr"]["options"], self.dtype(values)
        skips_missing = options["min_samples"] < options["window_size"] and self.missing == "propagate"
        if options["weights"] or skips_missing or not (dtype.is_integer() or dtype.is_decimal()):
            return self.only_on_floats(node)
        whole = _tree(_expression(values).to_physical().cast(pl.Int128))
        summed = _expression({"Function": body | {"input": [whole]}}).cast(WHOLE)
        if dtype.is_integer():
            return self.narrow(_tree(summed), self.dtype(node))
        unit = pl.lit(Decimal(1).scaleb(-scale_of(dtype)))
        return _tree(_within_38_digits(summed * unit, _expression(values), dtype))

    def cast(self, node: Node) -> Node:
        """A cast may change how a number is held, but not the number."""
        [operand] = _operands(node)
        source, target, value = self.dtype(operand), self.dtype(node), _expression(operand)
        wraps = node.get("Cast", {}).get("options") == "Overflowing"
        if wraps or (source.is_nested() and re.search("Decimal|Float", f"{source}{target}")):
            return self.only_on_floats(node)
        if not (target.is_integer() or target.is_decimal()):
            return node
        if source == pl.String and target.is_decimal():
            rounded = value.str.contains(rf"\.\d{{{scale_of(target)},}}[1-9]|[eE]-")
        elif source.is_float() or scale_of(source) > scale_of(target):
            rounded = value.round(scale_of(target)) != value
        else:
            return node
        return _tree(_unless(rounded, _expression(node), "the cast would round"))

    def in_list(self, node: Node) -> Node:
        """Work on a list's elements follows the same rules, with the element as its one column."""
        lists = _operands(node)[0]
        if "Eval" not in node:
            each = pl.element().sum() if _operation(node) == "ListExpr.Sum" else pl.element().mean()
            node = _tree(_expression(lists).list.agg(each))
        if not isinstance(dtype := self.dtype(lists), pl.List):
            return self.only_on_floats(node)
        element = json.dumps({"Column": ELEMENT})
        inner = json.loads(json.dumps(node["Eval"]["evaluation"]).replace('"Element"', element))
        inner = _rewrite(inner, _Exact(pl.Schema({ELEMENT: dtype.inner}), self.missing, False).change)
        return {"Eval": node["Eval"] | {"evaluation": json.loads(json.dumps(inner).replace(element, '"Element"'))}}


def sum_present(values: pl.Expr, total: pl.Expr | None = None) -> pl.Expr:
    """The sum, or another `total`, of the values that are present. With none it is missing, where polars gives zero."""
    return pl.when(values.count() > 0).then(values.sum() if total is None else total)


def _unless(broken: pl.Expr, value: pl.Expr, message: str) -> pl.Expr:
    """`value`, or an error that quotes `message`. An expression can raise only by failing, here at a cast."""
    alarm = pl.when(broken).then(pl.lit(message)).cast(pl.Int8)
    return pl.when(alarm.is_null()).then(value)


def _within_38_digits(total: pl.Expr, values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    size = values.cast(pl.Float64).abs().sum()
    return _unless(size >= 10.0 ** (38 - scale_of(dtype)), total, "a sum overflows 38 digits")


def converted(
    amount: pl.Expr, times: pl.Expr, per: pl.Expr, schema: pl.Schema, scale: int, rounding: Rounding
) -> pl.Expr:
    """amount * times / per, computed on whole numbers and rounded once. Missing if any of the three is."""
    if rounding not in get_args(Rounding):
        raise ContractError(f"unknown rounding {rounding!r}; choose from {', '.join(get_args(Rounding))}")

    def digits(value: pl.Expr) -> tuple[pl.Expr, int]:
        dtype = dtype_of(value, schema)
        if not (dtype.is_integer() or dtype.is_decimal()):
            raise ContractError(f"{value} is {dtype}; an exact conversion needs integers or decimals")
        return value.to_physical().cast(WHOLE), scale_of(dtype)

    (a, a_scale), (t, t_scale), (p, p_scale) = digits(amount), digits(times), digits(per)
    shift = scale + p_scale - a_scale - t_scale
    numerator = a * t * pl.lit(Decimal(10 ** max(shift, 0)))
    denominator = p * pl.lit(Decimal(10 ** max(-shift, 0)))
    negative = (numerator < 0) != (denominator < 0)
    quotient = numerator.abs() // denominator.abs()
    below = numerator.abs() - quotient * denominator.abs()
    above = denominator.abs() - below
    away = {
        "half_even": (below > above) | ((below == above) & (quotient.to_physical() % 2 == 1)),
        "half_up": below >= above,
        "half_down": below > above,
        "down": pl.lit(False),
        "up": below > 0,
        "floor": (below > 0) & negative,
        "ceiling": (below > 0) & ~negative,
    }[rounding]
    size = quotient + away.cast(pl.Int8)
    return pl.when(negative).then(-size).otherwise(size) * pl.lit(Decimal(1).scaleb(-scale))


def dtype_of(expression: pl.Expr, schema: pl.Schema) -> pl.DataType:
    return pl.LazyFrame(schema=schema).select(expression).collect_schema().dtypes()[0]


def scale_of(dtype: pl.DataType) -> int:
    return dtype.scale if isinstance(dtype, pl.Decimal) else 0


def _tree(expression: pl.Expr) -> Node:
    calls_python = f"{expression} calls Python; use an apply step, which records what the function did"
    try:
        text = expression.meta.serialize(format="json")
    except pl.exceptions.ComputeError:  # a function that cannot be pickled, or nothing installed to pickle it with
        raise ContractError(calls_python) from None
    if re.search(r'{"(AnonymousFunction|(Cum)?(Fold|Reduce)Horizontal)":', text):
        raise ContractError(calls_python)
    return json.loads(text)


def _expression(node: Node) -> pl.Expr:
    text = json.dumps(node)
    if re.search(r'{"Float\d*": null}', text):  # JSON has no spelling for these
        raise ContractError('beside arithmetic, write an infinity or NaN as pl.lit("inf").cast(pl.Float64)')
    return pl.Expr.deserialize(io.StringIO(text), format="json")


def _cast(node: Node, dtype: pl.DataType) -> Node:
    return _tree(_expression(node).cast(dtype))


def _literal(node: Node) -> object:
    """The Python number that a node spells, if it does."""
    return next(iter(node["Literal"].get("Dyn", {}).values()), None) if "Literal" in node else None


def _variant(value: Node) -> str:
    return value if isinstance(value, str) else next(iter(value))


def _operation(node: Node) -> str:
    """polars' name for what a node does, such as Plus, Sum or ListExpr.Sum."""
    kind = _variant(node)
    if kind == "BinaryExpr":
        return str(node[kind]["op"])
    if kind != "Function":
        return _variant(node[kind]) if kind == "Agg" else kind
    function = node[kind]["function"]
    name = _variant(function)
    if name == "RollingExpr":
        return f"{name}.{_variant(function[name]['function'])}"
    is_family = name in ("Diff", "FillNullWithStrategy", "ListExpr", "Pow", "StringExpr")
    return f"{name}.{_variant(function[name])}" if is_family else name


def _with_operands(node: Node, change: Callable[[Node], Node]) -> Node:
    """`node` with `change` applied to each expression directly in it. What runs inside a list is not among them."""

    def search(part: Node) -> Node:
        if isinstance(part, list):
            return [search(item) for item in part]
        if part == "Len" or (isinstance(part, dict) and len(part) == 1 and _variant(part) in KINDS):
            return change(part)
        return {key: search(item) for key, item in part.items()} if isinstance(part, dict) else part

    if isinstance(node, str) or _variant(node) in ("Column", "Literal", "Selector", "SubPlan"):
        return node
    [(kind, body)] = node.items()
    if kind == "Alias":
        return {kind: [change(body[0]), body[1]]}
    if kind in OPERANDS:
        return {kind: body | {OPERANDS[kind]: search(body[OPERANDS[kind]])}}
    return {kind: search(body)}


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    _with_operands(node, found.append)
    return found


def _rewrite(node: Node, change: Callable[[Node], Node]) -> Node:
    """Apply `change` to each node, leaves first."""
    return change(_with_operands(node, lambda operand: _rewrite(operand, change)))
