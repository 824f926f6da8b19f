"""Collectives as ops: each takes a tensor from every member, wherever those are."""

from collections.abc import Sequence
from typing import Any

from plait import _scope
from plait._errors import ArgumentError
from plait._handle import Handle, lowered, tensor

_ALL_REDUCE, _ALL_GATHER, _REDUCE_SCATTER, _ALL_TO_ALL = range(4)


def _collect(kind: int, given: Sequence[Any], op: str = "sum") -> list[Any]:
    if not isinstance(given, list | tuple) or not given:
        raise ArgumentError("a collective takes a list of tensors, one for each member")
    members = [tensor(member) for member in given]
    _, deadline, trace = _scope.current.get()
    if trace is not None:
        return trace.wrap(trace.builder.collect(kind, trace.lower_all(members), op))
    cluster, natives = lowered(members)
    return [Handle(cluster, made) for made in cluster._native.collect(kind, natives, op, deadline)]


def all_reduce(members: Sequence[Any], op: str = "sum") -> list[Any]:
    """Gives each member's device the same reduction. The operators are those of a Group."""
    return _collect(_ALL_REDUCE, members, op)


def all_gather(members: Sequence[Any]) -> list[Any]:
    """Gives each member's device all the tensors, joined along the first axis."""
    return _collect(_ALL_GATHER, members)


def reduce_scatter(members: Sequence[Any], op: str = "sum") -> list[Any]:
    """Gives member i part i of the reduction, which is cut evenly along the first axis."""
    return _collect(_REDUCE_SCATTER, members, op)


def all_to_all(members: Sequence[Any]) -> list[Any]:
    """Gives member i part i of every tensor, joined along the first axis."""
    return _collect(_ALL_TO_ALL, members)


def broadcast(x: Any, devices: Sequence[str]) -> list[Any]:
    """A copy on each of the devices."""
    source = tensor(x)
    return [source.to(device) for device in devices]
