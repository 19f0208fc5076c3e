"""Giving freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc keeps freed blocks that lie between small lasting ones, so a long job would grow."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
