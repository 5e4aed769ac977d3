"""Taking a delivery in: finding it, retaining its bytes, and reading them into typed records."""
