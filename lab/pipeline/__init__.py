"""Receive, validate, apply, publish, export and dispatch."""
