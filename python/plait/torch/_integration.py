"""What PyTorch's Python side needs to know of the device "plait"."""

import contextlib
import functools
import types
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from plait.torch import (
    _autocast,
    _device,
    _inductor,
    _optimizers,
    _random,
    _results,
    _sparse,
    _transformers,
)

_library = torch.library.Library("aten", "IMPL")


def _device_module(native: Any) -> types.ModuleType:
    """`torch.plait`, which is to this device what `torch.cuda` is to a GPU."""

    def seed(seed: int) -> None:
        native.set_state(torch.Generator().manual_seed(seed).get_state())

    def synchronize(device: object = None) -> None:
        for cluster in _device.open_clusters():
            cluster.sync()

    module = types.ModuleType(f"torch.{_device.NAME}")
    vars(module).update(
        # Or libraries would pick it by themselves, as they do a GPU.
        is_available=lambda: False,
        is_initialized=lambda: True,
        device_count=_device.count,
        current_device=lambda: 0,
        device=lambda index: contextlib.nullcontext(),
        synchronize=synchronize,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed=seed,
        manual_seed_all=lambda seed: _random.follow_seed(),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        __getattr__=_inductor.generator,
    )
    return module


class _OnCallersThread:
    """PyTorch's autograd engine, without its threads for devices.

    It starts those once, and so has none for a device that came after the first backward pass. And
    remote ops only need issuing, which several threads would do in an order that varies.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if inputs := args[4] if len(args) > 4 else kwargs.get("inputs"):
            _results.check_inputs(args[0] if args else kwargs["tensors"], inputs)
        with torch.autograd.set_multithreading_enabled(False):
            return self._engine.run_backward(*args, **kwargs)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


# On any device but the CPU, recurrent layers expect these two, for which the CPU has no kernel.
def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    admit, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_keep, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_keep, h_new = _biased(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (state - new) * (x_keep + h_keep).sigmoid() + new, new


def _saved_as_local(storage: torch.UntypedStorage) -> str | None:
    return "cpu" if storage.device.type == _device.NAME else None


def _restored(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    if location.partition(":")[0] != _device.NAME:
        return None
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(location).untyped_storage()


def _guard_storages() -> None:
    """These two would read a remote storage at its address, where there is no memory."""
    storages: Any = torch.UntypedStorage
    write, swap = storages._write_file, storages._byteswap

    def write_file(self: Any, *given: Any) -> None:
        write(self.cpu() if self.device.type == _device.NAME else self, *given)

    def byteswap(self: Any, *given: Any) -> None:
        here = self.cpu() if self.device.type == _device.NAME else self
        swap(here, *given)
        if here is not self:
            self.copy_(here)

    storages._write_file, storages._byteswap = write_file, byteswap


def _adapt_chunked_loss() -> None:
    """It picks its precision by the device, and on a new kind would sum in a half type."""
    options: Any = nn.LinearCrossEntropyOptions
    adjust = options._adjust

    @functools.wraps(adjust)
    def as_on_cpu(*args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get("device"), "type", None) == _device.NAME:
            kwargs["device"] = torch.device("cpu")
        return adjust(*args, **kwargs)

    options._adjust = as_on_cpu


def register(native: Any) -> None:
    torch.utils.rename_privateuse1_backend(_device.NAME)
    torch._register_device_module(_device.NAME, _device_module(native))
    native.register()
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _OnCallersThread(variable._execution_engine)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        # A transformer then keeps its padding, instead of making nested tensors.
        with warnings.catch_warnings():
            # PyTorch 2.13 has a kernel of its own here, and warns when it is replaced.
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _library.impl("_nested_tensor_from_mask_left_aligned", lambda *_: False, key)
    _sparse.register(_library)
    _autocast.register()
    _random.register(native)
    _optimizers.register()
    _transformers.register()
    _guard_storages()
    _adapt_chunked_loss()
    # A file that holds remote tensors opens anywhere, with no cluster and no Plait.
    torch.serialization.register_package(11, _saved_as_local, _restored)  # type: ignore[arg-type]
