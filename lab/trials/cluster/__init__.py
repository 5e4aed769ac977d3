"""Trials against real services on this machine: PostgreSQL, object stores, RabbitMQ and Dask."""
