"""Deciding on a batch: which of its records count, given the batches that are in force."""
