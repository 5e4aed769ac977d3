"""Users' expressions: whether one looks at a single row, and arithmetic that is exact or fails.

polars wraps integers, rounds decimal products and sums missing values as zero, all silently. These functions read an
expression through its JSON form and rewrite those operations. That form belongs to polars and may change with it;
tests/lineage/test_arithmetic.py fails if it does.
"""

import io
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Literal, get_args

import polars as pl

from lab.errors import ContractError

Node = Any
Missing = Literal["propagate", "skip"]
Rounding = Literal["half_even", "half_up", "half_down", "down", "up", "floor", "ceiling"]

WHOLE = pl.Decimal(38, 0)


def require_named_columns(expression: pl.Expr) -> None:
    """Refuse what would hide an expression's inputs or its failures from the lineage."""

    def inspect(node: Node) -> Node:
        if "Selector" in node or "SubPlan" in node:
            raise ContractError(f"{expression} selects columns by pattern or position; name each column")
        if "AnonymousFunction" in node:
            raise ContractError(f"{expression} calls Python; use an apply step, which records what the function did")
        return node

    _rewrite(_tree(expression), inspect)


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


def exact(expression: pl.Expr, schema: pl.Schema, missing: Missing = "propagate") -> pl.Expr:
    """The same expression, with integers that raise instead of wrapping and decimal products that keep every digit."""

    def dtype(node: Node) -> pl.DataType:
        return dtype_of(_expression(node), schema)

    def widened(node: Node) -> Node:
        return _cast(_cast(node, pl.Int8()) if dtype(node) == pl.Boolean else node, WHOLE)

    def binary(node: Node) -> Node:
        body = node["BinaryExpr"]
        if body["op"] not in ("Plus", "Minus", "Multiply", "TrueDivide"):
            return node
        result = dtype(node)
        if result.is_integer():
            return _cast({"BinaryExpr": body | {side: widened(body[side]) for side in ("left", "right")}}, result)
        if result.is_decimal() and body["op"] == "TrueDivide":
            raise ContractError(f"{_expression(node)} would be rounded; divide in a convert step, which declares how")
        if result.is_decimal() and body["op"] == "Multiply":
            scale = scale_of(dtype(body["left"])) + scale_of(dtype(body["right"]))
            if scale > scale_of(result):
                return {"BinaryExpr": body | {"left": _cast(body["left"], pl.Decimal(38, scale))}}
        return node

    def function(node: Node) -> Node:
        body = node["Function"]
        name = body["function"] if isinstance(body["function"], str) else next(iter(body["function"]))
        if name == "SumHorizontal" and missing == "propagate":
            body = body | {"function": {name: {"ignore_nulls": False}}}
            node = {"Function": body}
        if name in ("Negate", "Abs", "CumSum", "SumHorizontal") and (result := dtype(node)).is_integer():
            node = _cast({"Function": body | {"input": [widened(part) for part in body["input"]]}}, result)
        if name == "CumSum" and missing == "propagate":
            gaps = _expression(body["input"][0]).is_null().cum_max(**body["function"][name])
            node = _tree(pl.when(~gaps).then(_expression(node)))
        return node

    def reduction(node: Node) -> Node:
        [(name, operand)] = node["Agg"].items()
        if name not in ("Sum", "Mean"):
            return node
        values, result = _expression(operand), _expression(node)
        if name == "Sum" and dtype(operand).is_integer():
            result = values.cast(pl.Int128).sum().cast(dtype(node))
        known = values.null_count() == 0 if missing == "propagate" else values.count() > 0
        return _tree(pl.when(known).then(result))

    def rewrite(node: Node) -> Node:
        for kind, change in (("BinaryExpr", binary), ("Function", function), ("Agg", reduction)):
            if kind in node:
                return change(node)
        return node

    tree = _tree(expression)
    changed = _rewrite(tree, rewrite)
    return expression if changed == tree else _expression(changed)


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
    return json.loads(expression.meta.serialize(format="json"))


def _expression(node: Node) -> pl.Expr:
    text = json.dumps(node)
    if re.search(r'{"Float\d*": null}', text):  # JSON has no spelling for these
        raise ContractError('beside arithmetic, write an infinity or NaN as pl.lit("inf").cast(pl.Float64)')
    return pl.Expr.deserialize(io.StringIO(text), format="json")


def _cast(node: Node, dtype: pl.DataType) -> Node:
    return _tree(_expression(node).cast(dtype))


def _rewrite(node: Node, change: Callable[[Node], Node]) -> Node:
    """Apply `change` to each node, leaves first. Expressions inside a list or struct have no type of their own."""
    if isinstance(node, list):
        return [_rewrite(part, change) for part in node]
    if not isinstance(node, dict) or "Literal" in node:
        return node
    return change({key: part if key == "evaluation" else _rewrite(part, change) for key, part in node.items()})
