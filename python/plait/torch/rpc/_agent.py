"""This worker: it makes calls, and runs those of the others on a pool of threads."""

import ctypes
import functools
import itertools
import logging
import math
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from plait import _core
from plait._errors import ArgumentError, Error, PeerError, error_for
from plait.torch.rpc._failures import Failure
from plait.torch.rpc._futures import Future
from plait.torch.rpc._pickling import DeviceMap, Parcel, pack, unpack
from plait.torch.rpc._state import thread
from plait.torch.rpc._workers import WorkerInfo, Workers
from plait.torch.rpc.constants import UNSET_RPC_TIMEOUT
from plait.torch.rpc.options import TensorPipeRpcBackendOptions

# How a call is made. These are the bits of the native `call`.
OWN = 1  # The library's own: it runs even while the program's calls fill the pool.
CREATES = 2  # Its result is the value of its subject. Otherwise it is a method of that value.
ANNOUNCED = 4

_REQUEST, _RESULT, _RETURNED, _FREED, _LOST = range(5)
_GRACE = 1.0  # Seconds for running calls when it closes.

Key = tuple[int, int]  # Of a reference: its creator, and its number there.

log = logging.getLogger("plait")
_stragglers: list[threading.Thread] = []  # They still run calls of an agent that has closed.


class Agent:
    def __init__(
        self, native: _core.Agent, peer: int, fixed: bool, options: TensorPipeRpcBackendOptions
    ) -> None:
        self.native = native
        self.peer = peer
        self.fixed = fixed  # Whether the group has a world_size.
        self.workers = Workers(native, fixed)
        self.info = self.workers[peer].info
        self.timeout = options.rpc_timeout
        self.closed = False
        self.lock = threading.RLock()
        self.values: dict[Key, Any] = {}  # Of the references that this worker owns and has shared.
        self.reference_numbers = itertools.count()
        self.contexts: Any = None
        self.rounds: dict[object, int] = {}  # How many of each kind of gathering it has begun.
        self.on_lost: list[Callable[[int], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self._size = options.num_worker_threads
        self._device_maps = dict(options.device_maps)
        self._numbers = itertools.count(1)
        self._futures: dict[int, Future] = {}
        self._loans: dict[int, Parcel] = {}
        self._threads: list[threading.Thread] = []

    # What PyTorch's agent offers.

    def get_worker_info(self, worker: str | int | None = None) -> WorkerInfo:
        return self.info if worker is None else self.workers[self.workers.peer_of(worker)].info

    def get_worker_infos(self) -> list[WorkerInfo]:
        return [worker.info for worker in self.workers.members().values()]

    def get_debug_info(self) -> dict[str, str]:
        calls, requests, _, _, inboxes = self.native.counts()
        counts = {
            "thread_pool_size": self._size,
            "client_active_calls": calls,
            "server_active_calls": requests,
            "loans": len(self._loans),
            "inboxes": inboxes,
        }
        return {f"agent.{name}": str(count) for name, count in counts.items()}

    def device_map(self, peer: int) -> DeviceMap | None:
        return self._device_maps.get(self.workers[peer].info.name) if self._device_maps else None

    # Calling.

    def lend(self, parcel: Parcel) -> int:
        self._loans[loan := next(self._numbers)] = parcel
        return loan

    def start(
        self,
        peer: int,
        func: Any,
        args: Any,
        kwargs: Any,
        timeout: Any,
        how: int = 0,
        subject: _core.Reference | None = None,
        inbox: str = "",
        name: str = "",
    ) -> Any:
        """Gives the call's number, or if it is ANNOUNCED its future.

        With a `subject` that it does not create, `func` is the name of a method of that value, or
        a function that gets the value first.
        """
        seconds = (
            self.timeout if timeout == UNSET_RPC_TIMEOUT else checked_seconds("timeout", timeout)
        )
        context = thread.context
        if context is not None:
            context = context.include(peer)
        devices = self.device_map(peer) if self._device_maps else None
        name = name or name_of(func)
        profiled = None
        if thread.note_call is not None and not how & OWN:
            mode = "remote" if how & CREATES else "async" if how & ANNOUNCED else "sync"
            profiled = thread.note_call(self, peer, mode, name)
        parcel, large = pack(
            (context and context.id, devices, profiled, func, args, kwargs),
            context,
            devices,
            context is not None and type(func) is types.BuiltinFunctionType,
        )
        call = next(self._numbers)
        made: Any = call
        if how & ANNOUNCED:
            made = self._futures[call] = Future(self, call)
        loan = self.lend(parcel) if large else 0
        try:
            self.native.call(peer, call, name, parcel, loan, seconds, how, subject, inbox)
        except Error:
            self._futures.pop(call, None)
            self._loans.pop(loan, None)
            raise
        if context is not None:
            context.hook_leaves()
        return made

    def notify(self, peer: int, func: Callable[..., None], *args: Any) -> None:
        """A call of the library's own, with small arguments, that gets no response."""
        if not self.closed:
            parcel, _ = pack((None, None, None, func, args, None))
            self.native.call(peer, 0, "", parcel, 0, 0, OWN, None, "")

    def post(self, peer: int, inbox: str, value: Any, devices: DeviceMap | None = None) -> None:
        parcel, large = pack(value, None, devices)
        self.native.post(peer, inbox, parcel, self.lend(parcel) if large else 0, False)

    def result_of(self, call: int) -> Any:
        try:
            arrival = self.native.take(call, math.inf)
        except BaseException:
            self.native.abandon(call)
            raise
        return opened(arrival)

    def settle(self, call: int, seconds: float) -> None:
        """Completes the call's future, if the response comes in time and nobody else has it."""
        arrival = self.native.take(call, seconds)
        if arrival is None or (arrival[4] and arrival[4][0] == "failed precondition"):
            return
        if (future := self._futures.pop(call, None)) is None:
            return
        try:
            result = opened(arrival)
        except Exception as error:
            future._complete(None, error)
        except BaseException as error:
            future._complete(None, Error(f"unpickling the result was interrupted by {error!r}"))
            raise
        else:
            future._complete(result, None)

    # Serving.

    def add_thread(self) -> None:
        worker = threading.Thread(target=self._serve, name="plait-rpc", daemon=True)
        try:
            worker.start()
        except RuntimeError as error:
            log.warning("the pool of worker %r cannot grow: %s", self.info.name, error)
        else:
            self._threads.append(worker)

    def _serve(self) -> None:
        take = self.native.next
        while work := take():
            try:
                self._do(*work)
            except BaseException:
                log.exception("a thread of the pool of worker %r failed", self.info.name)
            del work  # It holds tensors and references.

    def _do(
        self,
        kind: int,
        number: int,
        peer: int,
        buffers: list[Any],
        references: list[_core.Reference],
        refusal: Any,
        key: Any,
        creates: bool,
        needs_thread: bool,
    ) -> None:
        if needs_thread:
            self.add_thread()
        if not torch.is_grad_enabled():  # An earlier call has left it so.
            torch.set_grad_enabled(True)
        if kind != _REQUEST:
            return self._tidy(kind, number, peer, key)
        context = devices = func = None
        created = key if creates else None
        try:
            if refusal:
                raise error_for(*refusal)
            context_id, devices, profiled, func, args, kwargs = unpack(buffers, references)
            if context_id is not None:
                context = thread.context = self.contexts.meet(context_id, peer)
            if key and not creates:
                value = self.value_of(key)
                if type(value) is Failure:
                    return self._finish(number, value, None, None, None)
                func, args = (
                    (getattr(value, func), args) if type(func) is str else (func, (value, *args))
                )
            if profiled:
                result = profiled.run(func, args, kwargs)
            else:
                result = func(*args, **kwargs) if kwargs else func(*args)
            if hasattr(func, "_wrapped_async_rpc_function"):
                finish = functools.partial(self._finish_later, number, func, created, context)
                _as_future(result).add_done_callback(functools.partial(finish, devices))
                return None
        except BaseException as error:
            result = self._failure(error, func)
        finally:
            thread.context = None
        if number:
            self._finish(number, result, created, context, devices)

    def _tidy(self, kind: int, number: int, peer: int, key: Key) -> None:
        if kind == _RESULT:
            self.settle(number, 0)
        elif kind == _RETURNED:
            self._loans.pop(number, None)
        elif kind == _FREED:
            self.values.pop(key, None)
        else:
            for listener in self.on_lost:
                listener(peer)

    def value_of(self, key: Key) -> Any:
        """For a reference that is settled. It may be a Failure."""
        try:
            return self.values[key]
        except KeyError:
            loss = self.workers[key[0]].loss()
            raise PeerError(f"the RRef was never created, since {loss}", loss.ranks) from None

    def _failure(self, error: BaseException, func: Any) -> Failure:
        where = f"on {self.workers[self.peer].description}"
        if type(error) is TypeError and _is_operator(func):
            # PyTorch's RPC has a RuntimeError for this, in these words.
            words = "Overloaded torch operator invoked from Python failed to match any schema"
            error = ArgumentError(f"{words}: {error}")
        failure = Failure.of(error, where if func is None else f"by {name_of(func)} {where}")
        if not (self.closed and type(error) is SystemExit):
            print(failure.text, file=sys.stderr)  # Nobody may ever ask for the result.
        return failure

    def _finish(
        self, number: int, result: Any, created: Key | None, context: Any, devices: DeviceMap | None
    ) -> None:
        raised = type(result) is Failure
        if created:
            self.values[created], result = result, None
        if devices:
            devices = {there: here for here, there in devices.items()}
        try:
            if context is not None and not torch.is_grad_enabled():
                torch.set_grad_enabled(True)
            parcel, large = pack(result, context, devices)
        except BaseException as error:
            raised = True
            parcel, large = pack(self._failure(error, None))
        self.native.reply(number, parcel, self.lend(parcel) if large else 0, raised)
        if context is not None:
            context.hook_leaves()

    def _finish_later(
        self, number: int, func: Any, created: Key | None, context: Any, devices: Any, future: Any
    ) -> None:
        try:
            result = future.value()
        except Exception as error:
            result = self._failure(error, func)
            error.__traceback__ = None  # The future keeps it, and it would keep the future.
        with torch.enable_grad():
            self._finish(number, result, created, context, devices)

    def close(self, reason: str, hurried: bool) -> None:
        """A call that has just told the main thread to stop should still get its response."""
        if self.closed:
            return
        own = threading.current_thread()
        give_up = time.monotonic() + (0 if hurried else _GRACE)
        try:
            while self.native.counts()[1] > (own in self._threads) and time.monotonic() < give_up:
                time.sleep(0.001)
        finally:
            self.closed = True
            self.native.close(reason)
        for call in list(self._futures):
            self.settle(call, 0)
        _join(self._threads)
        _stragglers.extend(it for it in self._threads if it.is_alive())
        self._loans.clear()
        self.values.clear()
        while self.on_close:
            self.on_close.pop()()


def _join(threads: list[threading.Thread]) -> None:
    give_up = time.monotonic() + _GRACE
    for worker in threads:
        if worker is not threading.current_thread():
            worker.join(max(give_up - time.monotonic(), 0))


def stop_stragglers() -> None:
    """A thread that comes out of PyTorch while the interpreter ends would abort the process."""
    for worker in _stragglers:
        if worker.is_alive() and worker.ident is not None:
            ident, error = ctypes.c_ulong(worker.ident), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
    _join(_stragglers)
    _stragglers.clear()


def checked_seconds(name: str, given: Any) -> float:
    try:
        if (seconds := float(given)) >= 0:
            return seconds
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"{name} is {given!r}, but must be a number of seconds, or 0 for none")


def opened(arrival: Any) -> Any:
    """The value in a response or a post. It raises what that stands for."""
    _, _, buffers, references, error, _ = arrival
    if error:
        raise error_for(*error)
    result = unpack(buffers, references)
    if type(result) is Failure:
        raise result.error()
    return result


def name_of(func: Any) -> str:
    try:
        if type(func) is types.BuiltinFunctionType:
            return func.__name__
        return str(func.__qualname__)
    except AttributeError:
        if isinstance(func, functools.partial):
            return name_of(func.func)
        return func if type(func) is str else type(func).__qualname__


def _is_operator(func: Any) -> bool:
    return type(func) is types.BuiltinFunctionType and func.__module__ == "torch"


def _as_future(result: Any) -> Any:
    if not isinstance(result, torch._C.Future):
        raise ArgumentError(
            "Functions decorated with @rpc.async_function must return a torch.futures.Future "
            f"object, but this one returned a {type(result).__qualname__}"
        )
    return result
