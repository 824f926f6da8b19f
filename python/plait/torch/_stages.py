"""Which submodule goes to which device."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import nn

from plait import _core
from plait._cluster import current_cluster
from plait._errors import ArgumentError
from plait.torch import _device, _names, _opening
from plait.torch._moving import move_weight, own_weights

Devices = Mapping[str, str | torch.device] | str | torch.device | None


class Cost(NamedTuple):
    memory: int
    work: int  # The bytes that an input meets: all but those of tables that are looked up.


def _cost(modules: Sequence[nn.Module]) -> Cost:
    sizes = [(sum(w.nbytes for w in own_weights(module)), module) for module in modules]
    tables = nn.Embedding | nn.EmbeddingBag
    return Cost(sum(n for n, _ in sizes), sum(n for n, m in sizes if not isinstance(m, tables)))


def _units(name: str, module: nn.Module, largest: float) -> Iterator[tuple[str, Cost]]:
    """Submodules that stay whole, in order. One that is taken apart comes first, on its own."""
    whole = _cost(list(module.modules()))
    if whole.memory <= largest:
        yield name, whole
        return
    yield name, _cost([module])
    for child_name, child in module.named_children():
        yield from _units(f"{name}.{child_name}".lstrip("."), child, largest)


def balance(costs: Sequence[Cost], stages: int) -> list[int]:
    """The stage of each. It minimises the largest share of memory or work that one has."""
    totals = [max(sum(kind), 1) for kind in zip(*costs, strict=True)]

    def fill(limit: float) -> list[int]:
        starts, used = [], [0, 0]
        for cost in costs:
            more = [a + b for a, b in zip(used, cost, strict=True)]
            full = any(n > limit * total for n, total in zip(more, totals, strict=True))
            starts.append(full and any(used) and any(cost))
            used = list(cost) if starts[-1] else more
        return list(accumulate(map(int, starts)))

    low, high = 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if fill(middle)[-1] < stages else (middle, high)
    return fill(high)


def _automatic(module: nn.Module) -> dict[str, str | torch.device]:
    # Not GPUs, since the workers of one host all see the same ones.
    devices = [name for name in current_cluster().devices if "/device:CPU:" in name]
    units = list(_units("", module, _cost(list(module.modules())).memory / (4 * len(devices))))
    stages = balance([cost for _, cost in units], len(devices))
    # What only holds others is left out, so that its own ops follow their inputs.
    parents = {name.rpartition(".")[0] for name, _ in units if name}
    return {
        name: devices[stage]
        for (name, cost), stage in zip(units, stages, strict=True)
        if cost.memory or name not in parents
    }


def _named(module: nn.Module, devices: Devices) -> dict[str, torch.device]:
    if isinstance(devices, str | torch.device):
        devices = _automatic(module) if devices == "auto" else {"": devices}
    if not isinstance(devices, Mapping | None):
        raise ArgumentError(
            f'devices must be a device, "auto", or a mapping from names of submodules to devices, '
            f"not {type(devices).__name__}"
        )
    known = [name for name, _ in module.named_modules(remove_duplicate=False)]
    for name in devices or ():
        if name not in known:
            hint = _core.suggest(str(name), known)
            raise ArgumentError(f'{type(module).__name__} has no submodule "{name}"{hint}')
    return {name: _opening.device(device) for name, device in (devices or {}).items()}


def assign(module: nn.Module, devices: Devices) -> dict[nn.Module, torch.device]:
    """The device of each submodule that is named, is inside one that is, or has weights."""
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"it takes a torch.nn.Module, not {type(module).__name__}")
    named = _named(module, devices)
    _names.remember(module)
    inherited: dict[str, torch.device | None] = {}
    assigned: dict[nn.Module, torch.device] = {}
    latest = next(iter(named.values()), None)
    for name, part in module.named_modules(remove_duplicate=False):
        device = inherited[name] = named.get(name, inherited.get(name.rpartition(".")[0]))
        if device is None and (weight := next(own_weights(part), None)) is not None:
            device = weight.device if _device.is_remote(weight) else latest or _opening.device("")
        if device is not None and (name in named or part not in assigned):
            assigned[part] = latest = device
    return assigned


def settle(assigned: Mapping[nn.Module, torch.device]) -> None:
    """Moves each weight to the first submodule that has it."""
    homes = {
        w: device for part, device in reversed(list(assigned.items())) for w in own_weights(part)
    }
    for weight in reversed(homes):
        move_weight(weight, homes[weight])
