"""References to values that one worker keeps."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch

from plait import _core
from plait._errors import ArgumentError, DeadlineError, Error
from plait.torch.rpc import _state, autograd
from plait.torch.rpc._agent import ANNOUNCED, CREATES, OWN, Agent
from plait.torch.rpc._failures import Failure
from plait.torch.rpc._futures import Future
from plait.torch.rpc._pickling import Packer, Travelling, attached_reference, local_copy
from plait.torch.rpc._workers import WorkerInfo
from plait.torch.rpc.constants import UNSET_RPC_TIMEOUT

T = TypeVar("T")
_UNKNOWN: Any = object()


class RRef(Travelling, Generic[T]):
    """A reference to a value on its owner, which keeps it until no worker that lives has one.

    `RRef(value)` makes this worker the owner, and `remote` another. It can be sent in any call.
    """

    __module__ = "plait.torch.rpc"
    _reference: _core.Reference | None = None  # One of this worker's own has none until it is sent.
    _value: Any = _UNKNOWN
    _creation: Future | None = None
    _fork: int | None = None
    _methods: frozenset[str] = frozenset()  # That it is known to have.

    def __init__(self, value: T, type_hint: object = None) -> None:
        if _state.agent is None:
            raise Error(
                "Current RPC agent is not set! Did you initialize the RPC framework with init_rpc?"
            )
        agent = self._agent = _state.agent
        self._owner: int = agent.peer
        self._key = (agent.peer, next(agent.reference_numbers))
        self._value = value

    @classmethod
    def _around(cls, agent: Agent, reference: _core.Reference) -> "RRef[Any]":
        made: RRef[Any] = cls.__new__(cls)
        made._agent, made._reference = agent, reference
        made._owner, made._key = reference.owner, reference.key
        return made

    def _shared(self) -> _core.Reference:
        agent = self._agent
        if agent.closed:
            raise Error("RPC has been shut down. Cannot call fork an UserRRef after deletion.")
        if self._reference is None:
            with agent.lock:
                if self._reference is None:
                    agent.values[self._key] = self._value
                    self._reference = agent.native.create_reference(agent.peer, *self._key, True)
        return self._reference

    def _reduce_for(self, packer: Packer) -> tuple[Any, ...]:
        return _arrived, (packer.attach(self._shared()),)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "Can not pickle rref in python pickler: it can only be sent to a worker in a call"
        )

    def _start(self, func: Any, args: Any, kwargs: Any, timeout: float, how: int, name: str) -> Any:
        """A call on the owner, which runs once the value exists."""
        self._check_usable(name)
        subject = self._shared()
        return self._agent.start(self._owner, func, args, kwargs, timeout, how, subject, "", name)

    def _ask(self, func: Callable[..., Any], args: Any, timeout: float, name: str) -> Any:
        return self._agent.result_of(self._start(func, args, None, timeout, OWN, name))

    def _check_usable(self, name: str) -> None:
        if self._agent.closed:
            raise Error(
                f"RPC has been shut down, and {self} with it. "
                f"Cannot call {name}() on it after deletion."
            )
        if self._creation is not None and self._creation.done():
            try:
                self._creation.value()
            except DeadlineError as error:
                text = f"RRef creation via rpc.remote() timed out: {error}"
                raise DeadlineError(text, error.ranks) from None
            except Error:
                pass  # The call fails for the same cause.

    def is_owner(self) -> bool:
        return bool(self._owner == self._agent.peer)

    def owner(self) -> WorkerInfo:
        info: WorkerInfo = self._agent.workers[self._owner].info
        return info

    def owner_name(self) -> str:
        return self.owner().name

    def confirmed_by_owner(self) -> bool:
        """False on the worker that has called `remote`, until that call has ended well."""
        creation = self._creation
        return creation is None or self.is_owner() or (creation.done() and not creation._error)

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """Waits for the value. Gives a copy, which on the owner has the very same tensors."""
        value: T = (
            local_copy(self._local(timeout, "to_here"))
            if self._owner == self._agent.peer
            else self._ask(_itself, (), timeout, "to_here")
        )
        return value

    def local_value(self) -> T:
        """The value itself, on its owner."""
        if self._owner != self._agent.peer:
            raise ArgumentError(
                f"For UserRRef(rref_id={self._id()}, fork_id={self._id(self._fork)}), can't call "
                f"localValue() on user {self._agent.info}. Call it on owner {self.owner()}"
            )
        value: T = self._local(0, "local_value")
        return value

    def _local(self, timeout: float, name: str) -> Any:
        if self._value is _UNKNOWN:
            if self._key not in self._agent.values:
                self._ask(_nothing, (), timeout, name)
            self._value = self._agent.values[self._key]
        if type(self._value) is Failure:
            raise self._value.error()
        return self._value

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy: `rref.rpc_sync().f(x)` calls that method of the value on its owner."""
        return _Proxy(self._call_sync, timeout)

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """The same, and the method gives a future."""
        return _Proxy(self._call_async, timeout)

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """The same, and the method gives an RRef. Its first use waits for this value to exist."""
        return _Proxy(self._call_remote, timeout)

    def _call_sync(self, name: str, args: Any, kwargs: Any, timeout: float) -> Any:
        return self._agent.result_of(self._start(name, args, kwargs, timeout, 0, name))

    def _call_async(self, name: str, args: Any, kwargs: Any, timeout: float) -> Any:
        return collected(self._start(name, args, kwargs, timeout, ANNOUNCED, name))

    def _call_remote(self, name: str, args: Any, kwargs: Any, timeout: float) -> Any:
        if name not in self._methods:
            self._ask(_check_method, (name,), timeout, name)
            self._methods |= {name}
        self._check_usable(name)
        return create(self._agent, self._owner, _Method(self, name), args, kwargs, timeout, name)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value, on its owner: a local one, without a context."""
        args = (dist_autograd_ctx_id, retain_graph)
        if self.is_owner():
            return _backward_from(self.local_value(), *args)
        if dist_autograd_ctx_id == -1:
            raise ArgumentError("User RRefs require 'dist_autograd_ctx_id' to be specified")
        self._agent.result_of(self._start(_backward_from, args, None, -1.0, 0, "backward"))

    def _get_type(self, timeout: float = UNSET_RPC_TIMEOUT, blocking: bool = True) -> Any:
        future = self._start(type, (), None, timeout, OWN | ANNOUNCED, "_get_type")
        return future.wait() if blocking else future

    def _get_future(self) -> Future:
        """The future of the `remote` that made it here."""
        if self._creation is None:
            raise ArgumentError(f"{self} was not made by `remote` on this worker")
        return self._creation

    def _id(self, number: int | None = None) -> str:
        creator = self._agent.workers[self._key[0]].info.id
        local = self._key[1] if number is None else number
        return f"GloballyUniqueId(created_on={creator}, local_id={local})"

    def __repr__(self) -> str:
        if self.is_owner():
            return f"OwnerRRef({self._id()})"
        return f"UserRRef(RRefId = {self._id()}, ForkId = {self._id(self._fork)})"


def create(
    agent: Agent, owner: int, func: Any, args: Any, kwargs: Any, timeout: float, name: str = ""
) -> RRef[Any]:
    number, fork = next(agent.reference_numbers), next(agent.reference_numbers)
    reference = agent.native.create_reference(owner, agent.peer, number, False)
    made = RRef._around(agent, reference)
    made._fork = fork
    how = CREATES | ANNOUNCED
    try:
        made._creation = agent.start(owner, func, args, kwargs, timeout, how, reference, "", name)
    except Exception:
        # Its release will reach the owner, which must have heard of it to let it go.
        if not agent.closed:
            agent.start(owner, _nothing, (None,), None, 0, how | OWN, reference)
        raise
    return made


def collected(future: Future) -> Future:
    if _state.thread.futures is not None:
        _state.thread.futures.append(future)
    return future


class _Proxy:
    __slots__ = ("__call", "__timeout")

    def __init__(self, call: Callable[[str, Any, Any, float], Any], timeout: float) -> None:
        self.__call = call
        self.__timeout = timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        call, timeout = self.__call, self.__timeout
        return lambda *args, **kwargs: call(name, args, kwargs or None, timeout)


class _Method:
    """It arrives on the owner as the bound method."""

    def __init__(self, rref: RRef[Any], name: str) -> None:
        self._arguments = (rref, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _bound, self._arguments


def _bound(rref: RRef[Any], name: str) -> Any:
    return getattr(rref.local_value(), name)


def _arrived(index: int) -> RRef[Any]:
    return RRef._around(_state.current_agent(), attached_reference(index))


def _itself(value: T) -> T:
    return value


def _nothing(value: object) -> None:
    pass


def _check_method(value: object, name: str) -> None:
    getattr(value, name)


def _backward_from(value: object, context_id: int, retain_graph: bool) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError("RRef should contain a tensor for .backward()")
    if context_id == -1:
        value.backward(retain_graph=retain_graph)
    else:
        autograd.backward(context_id, [value], retain_graph)
