"""The names of torch.distributed.rpc.internal that programs use."""

import enum


class RPCExecMode(enum.Enum):
    SYNC = "sync"
    ASYNC = "async"
    REMOTE = "remote"
