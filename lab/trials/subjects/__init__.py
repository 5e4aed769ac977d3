"""Pipelines on trial. Each module imports only its own library, so that timing one does not charge it for another."""
