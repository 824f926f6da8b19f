"""PyTorch's part of `plait doctor`: a line for each finding, of a topic, a verdict and a text."""

import importlib.util
import sys

from plait import _torch_build
from plait._errors import Error

_PARTS = {
    "adapter": _torch_build.BACKEND,
    "remote": _torch_build.REMOTE,
    "kernels": _torch_build.PROVIDER,
}


def _say(topic: str, verdict: str, text: object) -> None:
    print(topic, verdict, " ".join(str(text).split()), sep="\t")


def examine(build: bool) -> None:
    if importlib.util.find_spec("torch") is None:
        advice = (
            f"only the backend and remote models need it: {sys.executable} -m pip install torch"
        )
        return _say("PyTorch", "failed" if build else "absent", advice)
    try:
        torch = _torch_build.installed()
    except Error as error:
        return _say("PyTorch", "failed", error)
    _say("PyTorch", "ok", f"{torch.version} in {torch.folder}")
    for topic, part in _PARTS.items():
        if not torch.suits(part):
            _say(topic, "absent", "it needs PyTorch {}.{} or later".format(*part.oldest))
            continue
        try:
            path = (_torch_build.build if build else _torch_build.path_of)(part, torch)
            if path == _torch_build.prebuilt_path(part, torch):
                _say(topic, "ok", "it came with the wheel")
            elif path.exists():
                _say(topic, "ok", f"compiled in {path.parent}")
            else:
                _torch_build.find_compiler(part, torch)
                _say(topic, "absent", "compiled at its first use, or now by: plait doctor --build")
        except Error as error:
            _say(topic, "failed", error)


if __name__ == "__main__":
    examine("--build" in sys.argv)
