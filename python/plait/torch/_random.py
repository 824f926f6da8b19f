"""The process's generator and the workers' as one, for code that saves and restores its state."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plait.torch import _device

_WAITS = "_plait_local_draws_wait"
_MARK = "_plait_mark"


class _Default(torch.Generator):
    """It takes the place of `torch.default_generator`, and has the same engine."""

    pid = 0  # A forked child cannot reach the workers.

    def _is_shared(self) -> bool:
        return self.pid == os.getpid() and not _device.is_faking()

    def get_state(self) -> Tensor:
        native = _device.native()
        if self._is_shared():
            native.hand_back_state()
        state = super().get_state()
        if native.local_draws_wait():
            setattr(state, _WAITS, True)
        if recorder := getattr(_device.this_thread, "recorder", None):
            setattr(state, _MARK, recorder.mark())
        return state

    def clone_state(self) -> torch.Generator:
        if self._is_shared():
            _device.native().hand_back_state()
        return super().clone_state()

    def set_state(self, state: Tensor) -> torch.Generator:
        recorder = getattr(_device.this_thread, "recorder", None)
        if recorder and recorder.in_backward and hasattr(state, _MARK):
            recorder.state = getattr(state, _MARK).state
            return self
        super().set_state(state)
        if self._is_shared():
            _device.native().drop_state()
            # A checkpoint must draw again as it first did. It restores the latest state afterwards.
            if torch._C._current_graph_task_id() != -1:
                _device.native().set_local_draws_wait(hasattr(state, _WAITS))
        return self

    def manual_seed(self, seed: int) -> torch.Generator:
        follow_seed()
        return super().manual_seed(seed)

    def seed(self) -> int:
        follow_seed()
        return super().seed()

    def __reduce__(self) -> Any:
        return torch.Generator, *torch.Generator().set_state(self.get_state()).__reduce__()[1:]


def follow_seed() -> None:
    """The next random op on a worker takes over the local generator's state."""
    _device.this_thread.seeded = True
    _device.native().drop_state()


@contextlib.contextmanager
def recorded_by(recorder: Any) -> Iterator[None]:
    """A checkpoint then saves and restores the state of the graph's generator."""
    _device.this_thread.recorder = recorder
    try:
        yield
    finally:
        _device.this_thread.recorder = None


@contextlib.contextmanager
def in_step() -> Iterator[None]:
    """Local and remote random ops then draw, in their order, the numbers of one process."""
    native = _device.native()
    was = native.local_draws_wait()
    native.set_local_draws_wait(True)
    try:
        yield
    finally:
        native.set_local_draws_wait(was)


def register(native: Any) -> None:
    generator = _Default()
    generator.pid = os.getpid()
    native.make_default_generator(generator)
    torch.default_generator = torch.random.default_generator = generator
