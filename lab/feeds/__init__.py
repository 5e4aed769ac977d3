"""Bytes to typed records and problems, under a feed contract."""
