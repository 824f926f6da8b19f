"""An exception on its way to another worker."""

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from plait._errors import Error


class _Text(str):
    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)  # KeyError shows this, which would otherwise be one long line.


def _pickled(value: object) -> bytes:
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return b""


def _unpickled(data: bytes) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(data)
    return None


class Failure(NamedTuple):
    """Each part is pickled by itself, since the other side may lack a class."""

    kinds: list[bytes]  # Its class, and then that one's bases.
    text: str
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, error: BaseException, where: str) -> "Failure":
        kind = type(error)
        summary = traceback.TracebackException(kind, error, None)
        frames = "".join(traceback.format_tb(error.__traceback__))
        text = (
            f"{summary}\n\n{kind.__qualname__} was raised {where}:\n"
            f"Traceback (most recent call last):\n{frames}"
        )
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is not None:
            text += "It followed this:\n" + "".join(traceback.format_exception(cause))
        return cls(
            [_pickled(base) for base in kind.__mro__ if issubclass(base, Exception)],
            text.rstrip(),
            {name: _pickled(value) for name, value in vars(error).items()},
        )

    def error(self) -> Exception:
        """A new exception of the original type. SystemExit and its like become plait.Error."""
        kind = next(filter(None, map(_unpickled, self.kinds)), Error)
        error = _construct(kind, self.text)
        vars(error).update((name, _unpickled(it)) for name, it in self.attributes.items() if it)
        return error


def _construct(kind: Any, text: str) -> Exception:
    with contextlib.suppress(Exception):
        error: Exception = kind(_Text(text))
        if text in str(error):
            return error
    # Its constructor wants other arguments. PyTorch then raises a RuntimeError, so this is both.
    given, text = text, f"Original exception on remote side was {kind.__qualname__}: {text}"
    members = {
        "__str__": lambda _: text,
        "__reduce__": lambda self: (_construct, (kind, given), vars(self)),
        "__module__": kind.__module__,
    }
    with contextlib.suppress(Exception):
        both: Any = type(kind.__name__, (kind, RuntimeError), members)
        bare: Exception = both.__new__(both)
        bare.args = (text,)
        return bare
    return Error(text)
