"""Inductor writes code that reads memory in this process, so it has to refuse remote tensors."""

from typing import Any, NoReturn

from plait._errors import Error
from plait.torch import _device


class _Refusal:
    supports_caching = False

    def __init__(self, *_: Any, **__: Any) -> None:
        self.create()

    @staticmethod
    def create(*_: Any, **__: Any) -> NoReturn:
        raise Error(
            "Inductor cannot compile ops on remote tensors. Use plait.torch.function to run a "
            'module on workers as one call, or torch.compile(..., backend="eager"), or keep '
            "these ops out of the compiled code with torch.compiler.disable"
        )


def generator(name: str) -> type:
    """The attributes in which Inductor looks for a device's code generators.

    They are made on demand, since importing Inductor takes seconds.
    """
    if name not in ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen"):
        raise AttributeError(f"module 'torch.{_device.NAME}' has no attribute {name!r}")
    from torch._inductor.codegen import common

    common.register_device_op_overrides(_device.NAME, common.DeviceOpOverrides())
    return _Refusal
