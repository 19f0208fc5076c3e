"""Giving freed memory back to the system."""

import ctypes
import gc
import platform


def release_freed_memory() -> None:
    """glibc keeps freed blocks that lie between small lasting ones, so a long job would grow."""
    # The collector counts objects, not bytes, so a few cycles that hold tensors can wait for long.
    gc.collect(1)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
