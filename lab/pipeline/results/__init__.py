"""Reading what the ledger names. Nothing here commits, or settles a batch again."""
