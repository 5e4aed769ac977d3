"""Allocator settings for the commands that stream files.

By default each block's buffers go back to the kernel and are faulted in again for the next block. Keeping them does
not raise the peak much. A program that only imports `lab` is left as it is.
"""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def reuse_memory() -> None:
    """Call before polars, pyarrow and numpy are imported, which is when they read these variables."""
    os.environ.setdefault("_RJEM_MALLOC_CONF", "oversize_threshold:0,dirty_decay_ms:10000")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool of threads, which would spin and never work
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(M_ARENA_MAX, 1)  # a thread's own arena is unmapped whenever it empties
