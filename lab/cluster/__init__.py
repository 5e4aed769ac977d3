"""What a store needs to span machines: PostgreSQL, object storage, RabbitMQ and Dask."""
