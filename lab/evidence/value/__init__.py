"""A pack for one value: the files that it was made from, as they were supplied, and what was done to them."""
