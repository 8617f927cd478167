"""Returns freed heap memory to the operating system."""

import ctypes
import platform


def trim_heap() -> None:
    """Call `malloc_trim`: variable tensor shapes fragment glibc's heap, which grows per clip."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
