"""Collectives as ops: each takes a tensor from every member, wherever those are."""

from collections.abc import Sequence
from typing import Any

from plait import _scope
from plait._errors import ArgumentError
from plait._group import Algorithm
from plait._handle import Handle, lowered, tensor

_ALL_REDUCE, _ALL_GATHER, _REDUCE_SCATTER, _ALL_TO_ALL = range(4)


def _collect(
    kind: int,
    given: Sequence[Any],
    algorithm: Algorithm | None,
    op: str = "sum",
    subdivisions: int | Sequence[int] | None = None,
) -> list[Any]:
    call = (kind, op, algorithm, subdivisions)
    if not isinstance(given, list | tuple) or not given:
        raise ArgumentError("a collective takes a list of tensors, one for each member")
    members = [tensor(member) for member in given]
    _, deadline, trace = _scope.current.get()
    if trace is not None:
        return trace.wrap(trace.builder.collect(call, trace.lower_all(members)))
    cluster, natives = lowered(members)
    return [Handle(cluster, made) for made in cluster._native.collect(call, natives, deadline)]


def all_reduce(
    members: Sequence[Any],
    op: str = "sum",
    *,
    algorithm: Algorithm | None = None,
    subdivisions: int | Sequence[int] | None = None,
) -> list[Any]:
    """Gives each member's device the same reduction. The other arguments are as for a Group."""
    return _collect(_ALL_REDUCE, members, algorithm, op, subdivisions)


def all_gather(members: Sequence[Any], *, algorithm: Algorithm | None = None) -> list[Any]:
    """Gives each member's device all the tensors, joined along the first axis."""
    return _collect(_ALL_GATHER, members, algorithm)


def reduce_scatter(
    members: Sequence[Any], op: str = "sum", *, algorithm: Algorithm | None = None
) -> list[Any]:
    """Gives member i part i of the reduction, which is cut evenly along the first axis."""
    return _collect(_REDUCE_SCATTER, members, algorithm, op)


def all_to_all(members: Sequence[Any], *, algorithm: Algorithm | None = None) -> list[Any]:
    """Gives member i part i of every tensor, joined along the first axis."""
    return _collect(_ALL_TO_ALL, members, algorithm)


def broadcast(x: Any, devices: Sequence[str]) -> list[Any]:
    """A copy on each of the devices."""
    if isinstance(devices, str):
        raise ArgumentError(f'broadcast takes a list of devices, such as ["{devices}"]')
    source = tensor(x)
    return [source.to(device) for device in devices]
