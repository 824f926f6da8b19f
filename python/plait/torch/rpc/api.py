"""The functions of torch.distributed.rpc."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from plait import _exit
from plait._errors import ArgumentError, Error
from plait.torch.rpc import (
    _backward,
    _futures,
    _gathering,
    _joining,
    _profiling,
    _rref,
    _state,
    autograd,
)
from plait.torch.rpc._agent import ANNOUNCED, checked_seconds, stop_stragglers
from plait.torch.rpc._context import Contexts
from plait.torch.rpc._futures import Future
from plait.torch.rpc._rref import RRef
from plait.torch.rpc._state import current_agent
from plait.torch.rpc._workers import WorkerInfo
from plait.torch.rpc.backend_registry import BackendType
from plait.torch.rpc.constants import DEFAULT_SHUTDOWN_TIMEOUT, UNSET_RPC_TIMEOUT
from plait.torch.rpc.options import RpcBackendOptions, TensorPipeRpcBackendOptions

__all__ = ["RRef", "get_worker_info", "remote", "rpc_async", "rpc_sync", "shutdown"]

To = str | int | WorkerInfo
_get_current_rpc_agent = current_agent
_MOST_THREADS = 4096
_starting = threading.Lock()


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Makes this process the worker `name`, which then runs whatever the others call on it.

    With a `world_size` it waits for that many. Without one, workers join and leave at any time.
    """
    options = _checked_options(backend, rpc_backend_options)
    WorkerInfo(name, rank := operator.index(rank))
    size = operator.index(world_size) if world_size else None
    if _state.agent is not None or not _starting.acquire(blocking=False):
        raise Error("RPC is already initialized")
    try:
        agent = _joining.join(name, rank, size, options)
        agent.contexts = Contexts(agent)
        agent.on_lost.append(_profiling.forget)
        _prepare_process()
        _state.agent = agent
    finally:
        _starting.release()
    agent.add_thread()


def _checked_options(backend: object, options: object) -> TensorPipeRpcBackendOptions:
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"Argument backend must be a member of BackendType, but is {backend!r}")
    if options is None:
        return TensorPipeRpcBackendOptions()
    if not isinstance(options, RpcBackendOptions):
        raise TypeError(
            "Argument rpc_backend_options must be an instance of RpcBackendOptions, from "
            f"plait.torch.rpc, but is a {type(options).__module__}.{type(options).__name__}"
        )
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(
            ("" if backend else f"Could not infer backend for options {options}: ")
            + "`rpc_backend_options` must be a `TensorPipeRpcBackendOptions`"
        )
    checked_seconds("rpc_timeout", options.rpc_timeout)
    threads = options.num_worker_threads
    if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
        raise ArgumentError(
            f"num_worker_threads is {threads!r}, but must be from 1 to {_MOST_THREADS}"
        )
    return options


@functools.cache
def _prepare_process() -> None:
    _futures.extend_collect_all()
    _backward.watch_ddp()
    _profiling.extend_legacy_profiler()
    ddp: Any = sys.modules["torch.nn.parallel.distributed"]  # It looks into results that are RRefs.
    ddp.RRef, ddp.RPC_AVAILABLE = RRef, True
    _exit.on_exit(_end_with_program)


def _end_with_program(reason: str) -> None:
    _close(reason, "its program ended without shutdown")
    stop_stragglers()


def shutdown(graceful: bool = True, timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    """Leaves the group. Afterwards `init_rpc` may be called again.

    If `graceful`, it first serves calls until all workers that live have come here and no call is
    left. In a group without a world_size it waits only for the calls from and to this worker.
    """
    current_agent()
    seconds = checked_seconds("timeout", timeout)
    try:
        if graceful:
            _wait_all_workers(seconds)
    finally:
        _close(_exit.reason_in_flight())


def _close(reason: str, otherwise: str = "") -> None:
    if (agent := _state.agent) is not None:
        try:
            agent.close(reason or otherwise, bool(reason))
        finally:
            _state.agent = None


def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """That of this worker, or of the one with that name."""
    info: WorkerInfo = current_agent().get_worker_info(worker_name)
    return info


def get_rpc_timeout() -> float:
    """The timeout of a call that is given none, in seconds."""
    return float(current_agent().timeout)


def _arguments(func: object, args: Iterable[Any] | None) -> Any:
    if not callable(func):
        raise TypeError(f"function should be callable, but is {func!r}")
    return () if args is None else tuple(args)


def rpc_sync(
    to: To,
    func: Callable[..., Any],
    args: Iterable[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Runs `func(*args, **kwargs)` on the worker `to`, and gives its result or raises its error.

    `timeout` is in seconds, and 0 is none. A call that has timed out still runs to its end.
    """
    agent = _state.agent or current_agent()
    peer = agent.workers.peer_of(to)
    return agent.result_of(agent.start(peer, func, _arguments(func, args), kwargs, timeout))


def rpc_async(
    to: To,
    func: Callable[..., Any],
    args: Iterable[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Future:
    """The same, and gives a `torch.futures.Future`. Change no tensor in `args` until it is done."""
    agent = _state.agent or current_agent()
    peer = agent.workers.peer_of(to)
    args = _arguments(func, args)
    return _rref.collected(agent.start(peer, func, args, kwargs, timeout, ANNOUNCED))


def remote(
    to: To,
    func: Callable[..., Any],
    args: Iterable[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> RRef[Any]:
    """The same, but the result stays on that worker. It gives an RRef to it at once."""
    agent = current_agent()
    peer = agent.workers.peer_of(to)
    return _rref.create(agent, peer, func, _arguments(func, args), kwargs, timeout)


# These are private in PyTorch, but libraries use them.


def _all_gather(
    obj: Any, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    """Gives each of these workers, by default all, the `obj` of each. It has no default timeout."""
    seconds = 0 if timeout == UNSET_RPC_TIMEOUT else checked_seconds("timeout", timeout)
    return _gathering.all_gather(current_agent(), obj, worker_names or None, seconds)


def _barrier(worker_names: Iterable[str] | None = None) -> None:
    _all_gather(None, worker_names)


def _wait_all_workers(timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    _gathering.await_quiescence(current_agent(), timeout)


@contextlib.contextmanager
def _wait_all() -> Iterator[None]:
    """At its end, waits for the asynchronous calls that this thread has made in it."""
    outer, _state.thread.futures = _state.thread.futures, []
    try:
        yield
    finally:
        futures, _state.thread.futures = _state.thread.futures, outer
        _futures.wait_for_all(futures)


def _is_current_rpc_agent_set() -> bool:
    return _state.agent is not None


def _set_rpc_timeout(timeout: float) -> None:
    current_agent().timeout = checked_seconds("timeout", timeout)


def _rref_context_get_debug_info() -> dict[str, str]:
    calls, _, owned, held, _ = current_agent().native.counts()
    counts = {"num_owner_rrefs": owned, "num_user_rrefs": held, "num_pending_futures": calls}
    return {name: str(count) for name, count in counts.items()}


def _get_debug_info() -> dict[str, Any]:
    agent = current_agent().get_debug_info()
    return {**_rref_context_get_debug_info(), **agent, **autograd._get_debug_info()}
