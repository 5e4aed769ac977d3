"""A small ledger over immutable files."""
