"""Data-parallel training that goes on while ranks die and return."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from plait._errors import ArgumentError, MismatchError
from plait.torch._members import grow, newcomers, plait_backend, shrink
from plait.torch._resharding import batches_from
from plait.torch._training_state import Position, TrainingState

_Item = TypeVar("_Item")
_MOST_FRUITLESS = 3  # Recoveries in a row that find no rank missing.
_NOT_BEGUN, _END = -1, 2**62  # The offsets before and after an epoch's loop of batches.

log = logging.getLogger("plait")


class Elastic(nn.Module):
    """Takes the place of DistributedDataParallel, on the default group, and takes its options.

    Train in `steps`, or in `epochs` and `batches`. If a rank fails there, the step does nothing,
    and comes again among the ranks that remain. Between steps they admit whoever waits, and give it
    the model, the optimizer and their place in the loop.
    """

    __module__ = "plait.torch"

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__()
        if options.keys() & {"process_group", "device_mesh", "init_sync"}:
            raise ArgumentError("Elastic runs on the default group, and syncs the model itself")
        plait_backend(dist.group.WORLD)
        self.module = module
        self._run = _Run(module, options)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Calls the module. Inside the loop, its gradients are averaged as by DDP."""
        run = self._run
        if not run.in_step and self.training and torch.is_grad_enabled():
            raise ArgumentError(
                "an Elastic model trains only inside its steps() or batches(). Elsewhere call it "
                "after eval() or under no_grad()"
            )
        if run.state is not None and run.failure is None:
            with self.attempt():
                return run.parallel(*arguments, **options)
        return self.module(*arguments, **options)

    @property
    def batch(self) -> int:
        """The number of this batch in its epoch, on all ranks alike, unlike `enumerate`'s."""
        return self._run.number

    @property
    def updates(self) -> int:
        """How many steps the optimizer has applied in the loop, on all ranks alike."""
        return self._run.updates

    def steps(self, count: int, *state: Any) -> Iterator[int]:
        """Counts up to `count`, and gives a step again if it has failed.

        `state` is the optimizer, and anything else with a `state_dict` that changes in training,
        like a scheduler. Inside `epochs` it is left out. Take this rank's share of the data anew in
        each step.
        """
        run = self._run
        with run.training(state) if state or run.state is None else contextlib.nullcontext():
            yield from run.iterate(lambda first: ((n + 1, n) for n in range(first, count)))

    def epochs(self, count: int, *state: Any) -> Iterator[int]:
        """Counts up to `count`. Each takes one loop of `batches` or `steps`. `state` goes here."""
        run = self._run
        with run.training(state) as kept:
            while run.epoch < count:
                yield run.epoch
                run.end_epoch(kept)

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Gives this rank's batches of the epoch, from a loader with a DistributedSampler.

        If the ranks change, the samples that are left are shared among them anew.
        """
        return self._run.iterate(functools.partial(batches_from, loader, self._run.epoch))

    def attempt(self) -> contextlib.AbstractContextManager[None]:
        """For the loop's own collectives: if the group fails, the rest of the block is skipped."""
        return self._run.attempt()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """As DDP's. A failure takes the loop back to the last step of the optimizer."""
        return self._run.parallel.no_sync() if self._run.in_step else contextlib.nullcontext()

    def register_comm_hook(self, state: Any, hook: Callable[..., Any]) -> None:
        """As DDP's, before the loop."""
        if self._run.state is not None or self._run.hook is not None:
            raise ArgumentError("a model takes one hook, and only before its loop begins")
        self._run.hook = state, hook


class _Run:
    """Every rank goes through the same recovery, wherever in a step it has failed."""

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self._module = module
        self._options = options
        # Of the loop that is running, or None.
        self.state: TrainingState | None = None
        self.epoch = 0
        self._iterated = -1  # The last epoch that has had its loop.
        self.number = 0
        self.in_step = False
        self.parallel: Any = None
        self.hook: tuple[Any, Callable[..., Any]] | None = None
        self.failure: RuntimeError | None = None
        self._new = dist.get_rank() in newcomers()
        self.updates = 0
        self._fruitless = 0

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            backend = plait_backend(dist.group.WORLD)
            if self.state is None or backend.get_error().name == "SUCCESS":
                raise
            self.failure = self.failure or error

    @contextlib.contextmanager
    def training(self, others: tuple[Any, ...]) -> Iterator[TrainingState]:
        if self.state is not None:
            raise ArgumentError("this model's loop is running already")
        state = TrainingState(self._module, others, Position(-1 if self._new else 0, 0, _NOT_BEGUN))
        plain = torch.autograd.backward

        # A generator cannot catch what its loop's body raises.
        @functools.wraps(plain)
        def backward(*arguments: Any, **options: Any) -> None:
            with self.attempt():
                plain(*arguments, **options)

        with contextlib.ExitStack() as stack:
            for optimizer in state.optimizers:
                stack.callback(optimizer.register_step_pre_hook(self._before_update).remove)
            stack.callback(setattr, torch.autograd, "backward", plain)
            stack.callback(self._end)
            torch.autograd.backward, self.state = backward, state
            self._settle(state)
            self._new, self.epoch, self._iterated = False, state.position.epoch, -1
            try:
                yield state
            except GeneratorExit:
                if self.failure is not None:  # What follows the loop needs a rank 0.
                    self._settle(state, leaving=True)
                raise

    def end_epoch(self, state: TrainingState) -> None:
        """If the group has failed since its last batch, the rest of the epoch comes again."""
        if self.failure is None:
            with self.attempt():
                dist.barrier()
        if self.failure is None:
            self.epoch += 1
            state.commit(Position(self.updates, self.epoch, _NOT_BEGUN))
        else:
            self._settle(state)
            self.epoch, self._iterated = state.position.epoch, -1

    def _end(self) -> None:
        self.state = None
        self._unwrap()

    def _before_update(self, optimizer: Any, arguments: Any, options: Any) -> None:
        if any(callable(it) for it in (*arguments[1:], *options.values())):
            raise ArgumentError("an optimizer's closure cannot be undone: call backward() first")
        if self.failure is None:
            self.updates += 1
        else:
            optimizer.zero_grad(set_to_none=True)  # It skips what has no gradient.

    def iterate(self, items: Callable[[int], Iterator[tuple[int, _Item]]]) -> Iterator[_Item]:
        """`items` goes on from an offset, and gives each item with the offset after it."""
        state = self.state
        if state is None or self._iterated == self.epoch:
            raise ArgumentError("each of a model's epochs() takes one loop of batches() or steps()")
        self._iterated = self.epoch
        if state.position.offset != _NOT_BEGUN:
            state.roll_back()  # The commit has the effects of the code that has just run again.
        else:
            state.commit(state.position._replace(offset=0))
        while True:
            if self.failure is not None:
                self._settle(state)
            self.number = state.position.number
            for offset, item in items(state.position.offset):
                self.in_step = True
                try:
                    yield item
                except GeneratorExit:
                    if self.failure is None or self.updates > state.position.updates:
                        state.commit(Position(self.updates, self.epoch, _END))
                    raise
                finally:
                    self.in_step = False
                self.number += 1
                if not self._end_step(state, offset):
                    break
            else:
                state.commit(Position(self.updates, self.epoch, _END))
                if self._share_buffers():
                    return

    def _share_buffers(self) -> bool:
        """DDP does that in its next call, but a rank may evaluate alone, or through `module`."""
        if self.parallel.will_sync_module_buffers():
            with self.attempt():
                self.parallel._sync_buffers()
                self.parallel.require_forward_param_sync = False
        return self.failure is None

    def _end_step(self, state: TrainingState, offset: int) -> bool:
        """Returns whether the group is the same and well."""
        world = dist.group.WORLD
        if self.updates > state.position.updates:
            state.commit(Position(self.updates, self.epoch, offset, self.number))
            if self.failure is None:
                self._fruitless = 0
                with self.attempt():
                    grow()
        if self.failure is None and dist.group.WORLD is not world:
            self._settle(state)
            return False
        return self.failure is None

    def _settle(self, state: TrainingState, leaving: bool = False) -> None:
        """Returns with a group in which all ranks have one state."""
        while True:
            self._unwrap()
            if self.failure is not None:
                self._shrink(self.failure)
            with self.attempt():
                state.equalize(leaving)
                self.updates = state.position.updates
                for optimizer in state.optimizers:
                    optimizer.zero_grad(set_to_none=True)
                self.parallel = DistributedDataParallel(
                    self._module, init_sync=False, **self._options
                )
                if self.hook is not None:
                    self.parallel.register_comm_hook(*self.hook)
                return

    def _shrink(self, cause: RuntimeError) -> None:
        self.failure, size = None, dist.get_world_size()
        # Out of a backward pass, PyTorch keeps only the message, and wraps it in more.
        found = re.search(r"[^:\n]*on group .*?(?=\n\n|\nAt:|\Z)", str(cause), re.DOTALL)
        words = found[0].strip() if found else str(cause)
        if isinstance(cause, MismatchError) or " disagree" in words:
            raise MismatchError(
                f"{words}\nIf a counter decides on a call or a break, use the model's `batch` or "
                "`updates`: a newcomer's own counters begin anew"
            ) from cause
        if self._fruitless == _MOST_FRUITLESS:
            raise cause
        left = shrink().size()
        self._fruitless = self._fruitless + 1 if left == size else 0
        if dist.get_rank() == 0:
            log.warning("plait: going on with %d of %d ranks, after: %s", left, size, words)

    def _unwrap(self) -> None:
        if self.parallel is not None:
            self.parallel._remove_autograd_hooks()
        self.parallel = None
