"""Looking after a store: checking it, merging its small files, and deleting."""
