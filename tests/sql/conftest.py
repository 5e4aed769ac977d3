from collections import Counter

import polars as pl
import pytest

from lab.lineage.sql import engine
from lab.lineage.sql.bound import ColumnSources
from lab.lineage.sql.nodes import TOKEN, InputTable
from lab.lineage.sql.query import Query
from lab.lineage.sql.trail import Trail


class Tables:
    """Frames as a query's inputs. A row's token is its number, from 1."""

    def __init__(self):
        self.connection = engine.connect()
        self.connection.execute("SET threads = 1")

    def load(self, **frames):
        self.frames = {
            name: frame.with_columns(pl.int_range(1, pl.len() + 1).alias(TOKEN)) for name, frame in frames.items()
        }
        for name, frame in self.frames.items():
            self.connection.register("frame", frame)
            self.connection.execute(f"CREATE OR REPLACE TABLE all_{name} AS FROM frame")
            self.connection.execute(f"CREATE OR REPLACE VIEW {name} AS SELECT * EXCLUDE ({TOKEN}) FROM all_{name}")
        return self

    def query(self, text, **parameters):
        tables = {name: InputTable(name, f"all_{name}", frame.columns[:-1]) for name, frame in self.frames.items()}
        query = Query(self.connection, text, tables, parameters)
        # Every query of every test also shows that the columns of its plan can be followed.
        assert len(ColumnSources(query.plan).columns) == len(query.root.types) + 1, text
        floats = {name for name, (_, dtype) in zip(query.names, query.shown, strict=True) if engine.is_float(dtype)}
        assert floats <= set(query.approximate()), text
        return query

    def given(self, behind):
        return {
            name: self.frames[name].filter(pl.col(TOKEN).is_in(tokens.implode())) for name, tokens in behind.items()
        }

    def explained(self, query, result, rows):
        """The (table, row number) pairs behind some rows, which must prove."""
        trail = Trail(query, result, pl.Series(rows, dtype=pl.Int64))
        behind = trail.contributors()
        assert trail.proves(self.given(behind)), query.text
        return frozenset((name, token) for name, tokens in behind.items() for token in tokens)

    def forwards(self, query, result):
        """Each result row with what is behind it, found by following every row of the tables forwards."""
        trail, behind = Trail(query, result, pl.int_range(result.height, eager=True)), [set() for _ in result.rows()]
        for name, frame in self.frames.items():
            for item, row in trail.reached(name, frame[TOKEN]).rows():
                behind[row].add((name, item))
        return Counter(zip(map(repr, result.rows()), map(frozenset, behind), strict=True))


@pytest.fixture(scope="module")
def tables():
    return Tables()
