"""A first contract for files that have none."""
