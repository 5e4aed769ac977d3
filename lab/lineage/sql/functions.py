"""What is known of DuckDB's functions: which aggregate, which depend on order, and which on more than their inputs."""

import re
from functools import cache

from lab.lineage.sql.syntax import Tree, Unsupported, ask, bare_name, called, everything, function_name

# DuckDB marks these as it marks `year`: the same throughout one query.
SURROUNDINGS = {
    *("now", "today", "transaction_timestamp", "get_current_time", "get_current_timestamp", "txid_current"),
    *("current_date", "current_localtime", "current_localtimestamp", "current_database", "current_schema"),
    *("current_schemas", "current_setting", "getvariable", "in_search_path", "version"),
}
CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
SAMPLING = {"approx_quantile", "approx_top_k", "reservoir_quantile"}
ORDER_DEPENDENT = {
    *("first", "last", "any_value", "arbitrary", "mode", "list", "array_agg", "string_agg", "group_concat", "listagg"),
    *("arg_max", "argmax", "max_by", "arg_max_null", "arg_max_nulls_last"),
    *("arg_min", "argmin", "min_by", "arg_min_null", "arg_min_nulls_last"),
}
SUMS = {"sum", "fsum", "kahan_sum", "sumkahan", "avg", "mean", "favg"}
GENERATORS = {"range", "generate_series", "unnest", "json_each", "json_tree"}  # table functions that read nothing
NOT_REPEATABLE = "Its answer would not follow from its inputs alone."


@cache
def catalogue() -> dict[str, set[str]]:
    """DuckDB's own list. A macro is whatever the functions that it calls are."""
    listed = ask(
        "SELECT DISTINCT function_name, function_type, stability, macro_definition FROM duckdb_functions() "
        "WHERE function_type IN ('aggregate', 'macro') OR stability = 'VOLATILE'"
    )
    aggregates = {name for name, kind, _, _ in listed if kind == "aggregate"}
    volatile = {name for name, _, stability, _ in listed if stability == "VOLATILE"} - {"error"}
    unrepeatable = volatile | SURROUNDINGS | SAMPLING
    macros = [(name, body.lower()) for name, kind, _, body in listed if kind == "macro"]
    for name, body in macros * 2:  # twice, for a macro that calls a later one
        calls = set(re.findall(r"(\w+)\(", body))
        if calls & aggregates:
            aggregates.add(name)
        if calls & (unrepeatable | ORDER_DEPENDENT) or re.search(r"\b(select|current_\w+)\b", body):
            unrepeatable.add(name)
    return {"aggregates": aggregates, "unrepeatable": unrepeatable}


def is_aggregate(tree: Tree) -> bool:
    return function_name(tree) in catalogue()["aggregates"] or tree["type"] == "GROUPING_FUNCTION"


def is_unnest(tree: Tree) -> bool:
    return function_name(tree) in ("unnest", "unlist")


def require_repeatable(query: Tree) -> None:
    """Refuse a query whose answer is not a function of the tables that it names.

    Give this both the parsed tree and the bound plan. Only the plan shows what a macro calls, and only the tree
    shows a call that DuckDB works out while it binds, such as the `now()` in `now() - INTERVAL 1 DAY`.
    """
    for part in everything(query):
        name = called(part)
        has_receiver = part.get("schema", "").lower() not in ("", "main", "system", "pg_catalog")  # as in day.age()
        if name in catalogue()["unrepeatable"] or (name == "age" and len(part["arguments"]) + has_receiver == 1):
            raise Unsupported(f"{name}()", NOT_REPEATABLE)
        if bare_name(part) in CLOCK_WORDS:
            raise Unsupported(bare_name(part), f"{NOT_REPEATABLE} Pass the time as a parameter, such as $day.")
        if part.get("sample"):
            raise Unsupported("a sample", NOT_REPEATABLE)
        if part.get("type") == "TABLE_FUNCTION" and function_name(part["function"]) not in GENERATORS:
            raise Unsupported(f"{function_name(part['function'])}()", f"{NOT_REPEATABLE} Ingest the data as a feed.")
