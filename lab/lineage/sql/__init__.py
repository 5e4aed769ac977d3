"""Which rows made which, for one DuckDB query. docs/sql.md has the rules, and `nodes` the method."""
