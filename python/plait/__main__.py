"""The `plait` command, which is a native program."""

import contextlib
import os
import sys
from pathlib import Path

from plait import _core
from plait._conda import own_cxx_library


def main() -> None:
    # As in an activated environment, `python` means the interpreter that has Plait.
    scripts = os.path.dirname(sys.executable)
    path = os.environ.get("PATH", os.defpath)
    if sys.prefix != sys.base_prefix and scripts not in path.split(os.pathsep):
        os.environ["PATH"] = scripts + os.pathsep + path
    os.environ.setdefault("PLAIT_PYTHON", sys.executable)  # Where a worker finds PyTorch.
    with own_cxx_library() if sys.argv[1:2] == ["worker"] else contextlib.nullcontext():
        os.execv(Path(_core.__file__).parent / "bin" / "plait", ["plait", *sys.argv[1:]])


if __name__ == "__main__":
    main()
