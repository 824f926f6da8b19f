"""PLAIT_AS_RPC: puts plait.torch.rpc behind PyTorch's names."""

import importlib
import sys

_PARTS = ("api", "backend_registry", "constants", "functions", "internal", "options")
_MODULES = {
    "torch.distributed.rpc": "plait.torch.rpc",
    **{f"torch.distributed.rpc.{part}": f"plait.torch.rpc.{part}" for part in _PARTS},
    "torch.distributed.autograd": "plait.torch.rpc.autograd",
    "torch.distributed.optim.optimizer": "plait.torch.rpc.optimizer",
    "torch.distributed.nn.api.remote_module": "plait.torch.rpc.remote_module",
}
_CLASSES = {
    "torch.distributed.optim": "DistributedOptimizer",
    "torch.distributed.nn": "RemoteModule",
}
_USERS = (
    "torch.distributed._shard.sharded_tensor.api",
    "torch.distributed._shard.sharded_tensor.utils",
)


def replace_pytorchs() -> None:
    own = importlib.import_module("plait.torch.rpc")
    for theirs, ours in _MODULES.items():
        sys.modules[theirs] = sys.modules[ours]
        parent, _, name = theirs.rpartition(".")
        if parent in sys.modules:
            setattr(sys.modules[parent], name, sys.modules[ours])
    for package, name in _CLASSES.items():
        setattr(importlib.import_module(package), name, getattr(own, name))
    for user in filter(None, map(sys.modules.get, _USERS)):
        vars(user)["rpc"] = own
