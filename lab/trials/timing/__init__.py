"""Benchmarks. Every timed run is reconciled with the oracle afterwards, outside the timed part."""
