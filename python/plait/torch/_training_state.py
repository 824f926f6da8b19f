"""What a training job must not lose, and how a rank gets it from another."""

import copy
import io
import itertools
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from plait._errors import ArgumentError, MismatchError, PeerError

_loops = itertools.count(1)


class Position(NamedTuple):
    """Of two ranks, that with the greater is ahead."""

    updates: int  # Steps of the optimizers. It is -1 on a newcomer that has no state yet.
    epoch: int
    offset: int  # Steps or samples, in that epoch.
    number: int = 0  # Of the next step or batch, in that epoch.


class TrainingState:
    """The weights and an optimizer's moments change only in a step that has succeeded.

    The rest, like a scheduler, changes in any. So a commit copies it, to go back to.
    """

    def __init__(self, module: torch.nn.Module, others: Sequence[Any], position: Position) -> None:
        self.optimizers = [it for it in others if isinstance(it, torch.optim.Optimizer)]
        self._extras = [it for it in others if not isinstance(it, torch.optim.Optimizer)]
        if not self.optimizers:
            raise ArgumentError("pass the optimizer too, so that a newcomer can get its state")
        for extra in self._extras:
            if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
                raise ArgumentError(f"{extra!r:.80} needs a state_dict and a load_state_dict")
        self._holders: list[Any] = [module, *self.optimizers, *self._extras]
        self._loop = next(_loops)
        self.commit(position)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def commit(self, position: Position) -> None:
        self.position = position
        settings = [{k: v for k, v in group.items() if k != "params"} for group in self._groups()]
        self._kept = copy.deepcopy((settings, [extra.state_dict() for extra in self._extras]))

    def roll_back(self) -> None:
        settings, states = copy.deepcopy(self._kept)
        for group, kept in zip(self._groups(), settings, strict=False):
            group.update(kept)
        for extra, state in zip(self._extras, states, strict=True):
            extra.load_state_dict(state)

    def equalize(self, leaving: bool) -> None:
        """A collective that brings all ranks to the last commit of the one that is furthest.

        If it fails, each rank has either that state or its own. `leaving` says that this rank has
        broken out of the loop.
        """
        self.roll_back()
        table = torch.zeros(dist.get_world_size(), 6, dtype=torch.int64, device="cpu")
        table[dist.get_rank()] = torch.tensor((self._loop, leaving, *self.position), device="cpu")
        dist.all_reduce(table)
        if (latest := int(table[:, 0].max())) > self._loop:
            raise MismatchError(
                f"the job is in its training loop number {latest}, but this rank is in number "
                f"{self._loop}: put all steps into one loop of steps() or epochs()"
            )
        positions = [Position(*row) for row in table[:, 2:].tolist()]
        if int(table[:, 0].min()) < latest:
            dist.barrier()  # It fails, since those ranks leave.
        furthest = max(positions)
        if furthest.updates < 0:
            raise PeerError("every rank that had the model has gone, and only newcomers are left")
        source = positions.index(furthest)
        if furthest.updates > 0 and furthest == min(positions):
            # They may have fed a scheduler with different results of a call that failed.
            dist.broadcast_object_list(kept := [self._kept], source, device=torch.device("cpu"))
            self._kept = kept[0]
            self.roll_back()
        elif dist.get_rank() == source:
            _give([holder.state_dict() for holder in self._holders], source)
        else:
            self._load(_take(source), source)
            self.commit(furthest)
        if not leaving and (left := table[:, 1].nonzero().flatten().tolist()):
            raise MismatchError(
                f"rank {left[0]} has broken out of the loop after a failure, and this rank has not",
                left,
            )

    def _load(self, states: list[Any], source: int) -> None:
        try:
            for holder, state in zip(self._holders, states, strict=True):
                holder.load_state_dict(state)
        except (RuntimeError, ValueError, KeyError) as error:
            raise MismatchError(f"the state of rank {source} does not fit here: {error}") from error


def _give(state: Any, source: int) -> None:
    """Tensors travel outside the pickle, so that the source holds no second copy."""
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) is not torch.Tensor or value.layout != torch.strided:
                return None
            tensors.append(value)
            return tuple(value.shape), value.dtype

    Pickler(outline := io.BytesIO()).dump(state)
    dist.broadcast_object_list([outline.getvalue()], source, device=torch.device("cpu"))
    for tensor in tensors:
        dist.broadcast(tensor.detach().cpu(), source)


def _take(source: int) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, kind: Any) -> Any:
            dist.broadcast(tensor := torch.empty(kind[0], dtype=kind[1], device="cpu"), source)
            return tensor

    dist.broadcast_object_list(outline := [b""], source, device=torch.device("cpu"))
    return Unpickler(io.BytesIO(outline[0])).load()
