"""Named steps over polars frames that remember where every row came from and where every item ended."""

import lazy_loader

# The names in __init__.pyi are imported on first use: every ingest needs the totals here, and few need the rest.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
