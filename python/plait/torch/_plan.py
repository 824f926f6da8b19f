"""Recorded steps as one partitioned call."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from plait.torch import _device
from plait.torch._encoding import Slots, encode
from plait.torch._recorder import Step, Value


class Filled(NamedTuple):
    """The slots of one call."""

    numbers: tuple[Any, ...]
    packed: bytes


def _needed(steps: Sequence[Step], wanted: Iterable[Value], replays: bool) -> list[Step]:
    """A random op stays even if nothing uses it, since the numbers of later ones depend on it."""
    live = set(wanted)
    kept = []
    for step in reversed(steps):
        if step.is_check or (step.state and not replays) or not live.isdisjoint(step.outputs):
            kept.append(step)
            live.update(step.reads, [step.state] if step.state else [])
    return kept[::-1]


class Plan:
    """It computes those of `wanted` that the steps make, from `needs`.

    If it `replays`, its random ops draw from states that were saved, and leave the generator alone.
    """

    def __init__(
        self, name: str, steps: Sequence[Step], wanted: Iterable[Value], slots: Slots, replays: bool
    ) -> None:
        wanted = list(dict.fromkeys(wanted))
        steps = _needed(steps, wanted, replays)
        made = {value for step in steps for value in step.outputs}

        # A weight is an argument once for each device that uses it.
        def use(value: Value, step: Step) -> tuple[Value, int]:
            return value, step.device.index if value.is_weight else -1

        uses = [use(value, step) for step in steps for value in step.reads if value not in made]
        uses += [(it.state, -1) for it in steps if replays and it.state and it.state not in made]
        self._arguments = list(dict.fromkeys(uses))
        self._results = [value for value in wanted if value in made]
        self._results += [step.outputs[0] for step in steps if step.is_check]
        self._sizes = [slots.size(value.nbytes) for value in self._results]
        self.needs = [value for value, _ in self._arguments] + [v for v in wanted if v not in made]

        drawing = [step for step in steps if step.state and not replays]
        order: list[tuple[Any, int]] = [(None, -1), *((s.state, -1) for s in drawing[:1])]
        order += [*self._arguments, *((value, -1) for step in steps for value in step.outputs)]
        numbers = {key: n for n, key in enumerate(order)}
        nodes = [
            (
                encode(step, slots),
                step.op.overloadpacket.__name__.encode() + step.site.suffix,
                [
                    *(numbers[use(value, step)] for value in step.reads),
                    *([numbers[step.state, -1]] if step.state else []),
                    0,
                ],
                len(step.outputs),
                step.device.index,
                step.site.file.encode(errors="surrogateescape"),
                step.site.line,
            )
            for step in steps
        ]
        last_state = [step.outputs[sum(step.reads.values())] for step in drawing[-1:]]
        results = [numbers[value, -1] for value in last_state + self._results]
        homes = [home for _, home in self._arguments]
        self._graph = steps and _device.native().Graph(
            name, homes, bool(drawing), nodes, results, steps[0].device.index
        )

    def run(self, filled: Filled, values: dict[Value, Tensor]) -> None:
        """Adds its results to `values`, in which each value is the storage of a tensor."""
        if self._graph:
            sizes = [n if n >= 0 else filled.numbers[~n] for n in self._sizes]
            arguments = [values[value] for value, _ in self._arguments]
            made = self._graph.call(filled.packed, arguments, sizes)
            values.update(zip(self._results, made, strict=True))

    def explain(self, filled: Filled, values: dict[Value, Tensor]) -> str:
        if not self._graph:
            return "It runs no op.\n"
        text: bytes = self._graph.explain(filled.packed, [values[v] for v, _ in self._arguments])
        return text.decode(errors="replace")
