"""A laboratory for traceable data pipelines.

`__init__.pyi` lists the public names. Each is imported on first use, so a command pays only for the libraries it needs.
"""

import sqlite3  # noqa: F401  # before pyarrow, which under conda loads a libstdc++ that is too old for conda's SQLite

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
