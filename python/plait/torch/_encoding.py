"""Writing recorded steps as workers read them, as docs/wire.md describes.

torch/provider/format.h writes the same for single ops. Here a number can also be a *slot*: one that
depends on the arguments' shapes, and so is sent with each call.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from plait.torch import _device
from plait.torch._recorder import Layout, Size, Step, UncapturableError, Value, View

_NONE, _BOOL, _INT, _REAL, _COMPLEX, _TEXT, _LIST, _TENSOR, _DEVICE = range(9)
_SLOT_TAGS = {torch.SymBool: 9, torch.SymInt: 10, torch.SymFloat: 11}
_DESCRIBES, _DRAWS, _HAS_SLOTS = 1, 2, 4
_HELD, _WRITTEN = 1, 2


def compiled(source: str, count: int) -> Callable[..., Any]:
    """A function of t0, t1 and so on, from an expression as PyTorch prints them."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    names = ", ".join(f"t{n}" for n in range(count))
    function: Callable[..., Any] = eval(f"lambda {names}: {source}", dict(SYMPY_INTERP))
    return function


class Slots:
    """Use it once tracing has ended, when PyTorch knows all that it will about each symbol."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, type], int] = {}

    def fixed(self, x: Any) -> Any:
        """A plain number, if it turned out not to vary."""
        if type(x) not in _SLOT_TAGS or x.node.expr.free_symbols:
            return x
        return x.node.pytype(x.node.expr)

    def number(self, x: Any) -> int:
        return self._numbers.setdefault((x.node.expr, x.node.pytype), len(self._numbers))

    def size(self, x: Size) -> int:
        """The size itself, or the complement of its slot."""
        x = self.fixed(x)
        return x if isinstance(x, int) else ~self.number(x)

    def filler(self, sources: Sequence[Any], symbols: Mapping[Any, int]) -> Callable[..., Any]:
        """A function of the sources that gives the slots, as numbers and as bytes."""
        import sympy
        from torch.utils._sympy.printers import PythonPrinter

        names = {old: sympy.Symbol(f"t{n}", **old.assumptions0) for old, n in symbols.items()}
        printer = PythonPrinter()
        terms = (
            f"{kind.__name__}({printer.doprint(expression.xreplace(names))}),"
            for expression, kind in self._numbers
        )
        evaluate = compiled(f"({' '.join(terms)})", len(sources))
        packer = struct.Struct("<" + "".join("d" if k is float else "q" for _, k in self._numbers))
        return lambda *given: (numbers := evaluate(*given), packer.pack(*numbers))

    def layout(self, layout: Layout) -> bytes:
        sizes = [self.size(n) for n in (layout.offset, *layout.sizes, *layout.strides)]
        dtype = _device.native().number_of_type(layout.dtype)
        return struct.pack(f"<BBI{len(sizes)}q", dtype, layout.flags, len(layout.sizes), *sizes)


def _text(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<I", len(encoded)) + encoded


def _plain(x: Any) -> bytes:
    if isinstance(x, torch.dtype):
        x = _device.native().number_of_type(x)
    elif isinstance(x, torch.memory_format):
        x = _device.native().number_of_format(x)
    elif x is torch.strided:
        x = 0
    if x is None or isinstance(x, torch.device):
        return bytes([_NONE if x is None else _DEVICE])
    if isinstance(x, bool):
        return struct.pack("<B?", _BOOL, x)
    if isinstance(x, int):
        return struct.pack("<Bq", _INT, x)
    if isinstance(x, float):
        return struct.pack("<Bd", _REAL, x)
    if isinstance(x, complex):
        return struct.pack("<Bdd", _COMPLEX, x.real, x.imag)
    if isinstance(x, str):
        return bytes([_TEXT]) + _text(x)
    raise UncapturableError(f"a {type(x).__name__} cannot be sent to a worker")


def encode(step: Step, slots: Slots) -> bytes:
    """Its inputs are what it reads, the generator's state if it draws, and the slots."""
    storages: dict[Value, int] = {value: n for n, value in enumerate(step.reads)}

    def value(x: Any) -> bytes:
        if isinstance(x, View):
            return struct.pack("<BI", _TENSOR, storages.get(x.value, 0)) + slots.layout(x.layout)
        if isinstance(x, list | tuple):
            return struct.pack("<BI", _LIST, len(x)) + b"".join(map(value, x))
        x = slots.fixed(x)
        if type(x) in _SLOT_TAGS:
            return struct.pack("<BI", _SLOT_TAGS[type(x)], slots.number(x))
        return _plain(x)

    schema = step.op._schema
    default_type = _device.native().number_of_type(torch.get_default_dtype())
    flags = _HAS_SLOTS | (_DRAWS if step.state else 0) | (_DESCRIBES if step.is_check else 0)
    return b"".join(
        [
            struct.pack("<3H", *_device.native().release),
            _text(schema.name),
            _text(schema.overload_name),
            struct.pack("<BBI", default_type, flags, len(storages)),
            *(
                struct.pack("<Bq", _HELD | (_WRITTEN if written else 0), slots.size(read.nbytes))
                for read, written in step.reads.items()
            ),
            *map(value, step.arguments),
            *map(slots.layout, step.written),
            *map(value, step.returns),
        ]
    )
