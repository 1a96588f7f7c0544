"""Process-wide memory settings."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def disable_heap_trimming() -> None:
    """Makes glibc allocate large blocks on the heap and never trim it. Only the CLI commands call this.

    By default, each large tensor gets a new memory mapping, which causes a page fault for every page.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
