"""Starting workers from a conda environment."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def own_cxx_library() -> Iterator[None]:
    """Programs that start meanwhile get conda's C++ library, which its PyTorch needs.

    A worker would otherwise have loaded the system's by then, and that may be older.
    """
    library, was = Path(sys.base_prefix, "lib/libstdc++.so.6"), os.environ.get("LD_PRELOAD")
    if not (Path(sys.base_prefix, "conda-meta").is_dir() and library.exists()):
        yield
        return
    os.environ["LD_PRELOAD"] = f"{was or ''} {library}".strip()
    try:
        yield
    finally:
        if was is None:
            os.environ.pop("LD_PRELOAD", None)
        else:
            os.environ["LD_PRELOAD"] = was
