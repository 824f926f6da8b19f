"""NumPy's side of remote_work.py, in one process."""

import numpy as np

from remote_work import SIDE, Works


def matmul() -> Works:
    for dtype in ("float32", "float64"):
        a, b = np.ones((2, SIDE, SIDE), dtype)
        yield dtype, lambda a=a, b=b: (a @ b)[-1][-1], SIDE, 1  # type: ignore[misc]
