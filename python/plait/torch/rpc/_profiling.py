"""PyTorch's legacy profiler across calls: it shows each call, and the ops that it ran elsewhere.

A call that is made under it runs under another, whose events wait there until the first one ends.
"""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import torch

from plait._errors import Error
from plait.torch.rpc._agent import OWN
from plait.torch.rpc._state import current_agent, thread

_OPTIONS = ("record_shapes", "with_flops", "profile_memory", "with_stack", "with_modules")
_numbers = itertools.count()
_finished: dict[tuple[int, int], Any] = {}  # By the caller, and its number for the call.


class _Order(NamedTuple):
    """It travels with the call."""

    key: tuple[int, int]
    options: dict[str, bool]

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        profile: Any = torch.autograd.profiler_legacy.profile(**self.options)
        profile.keeps_calls = True  # Its own calls may outlast it.
        try:
            with profile:
                return func(*args, **kwargs or {})
        finally:
            _finished[self.key] = profile


def _note_call(profile: Any, agent: Any, peer: int, mode: str, name: str) -> _Order:
    title = f"rpc_{mode}#{name}({agent.info.name} -> {agent.workers[peer].info.name})"
    with torch.autograd.profiler.record_function(title):
        key = (agent.peer, next(_numbers))
    profile.calls.append((title, peer, key))
    return _Order(key, {option: getattr(profile, option) for option in _OPTIONS})


def _merge(profile: Any) -> Any:
    agent, events = current_agent(), profile.function_events
    marks: dict[str, list[Any]] = {}
    for event in reversed(events):
        event.node_id = agent.info.id
        marks.setdefault(event.name, []).append(event)
    for title, peer, key in profile.calls:
        remote = []
        with contextlib.suppress(Error):  # The program hears of that from its call.
            remote = agent.result_of(agent.start(peer, _events_of, (key,), None, -1, OWN))
        whole = marks[title].pop().time_range
        for event in remote:
            event.name = event.trace_name = f"{title}#remote_op: {event.name}"
            event.is_remote = True
            event.time_range.start += whole.start
            event.time_range.end += whole.start
            whole.end = max(whole.end, event.time_range.end)
        events.extend(remote)
    return events


def _events_of(key: tuple[int, int]) -> list[Any]:
    return [*_merge(profile)] if (profile := _finished.pop(key, None)) else []


def forget(caller: int) -> None:
    for key in [key for key in [*_finished] if key[0] == caller]:
        _finished.pop(key, None)


@functools.cache
def extend_legacy_profiler() -> None:
    kind: Any = getattr(getattr(torch.autograd, "profiler_legacy", None), "profile", None)
    if kind is None:  # It is deprecated too.
        return
    enter, leave = kind.__enter__, kind.__exit__

    def __enter__(self: Any) -> Any:
        entered = enter(self)
        if self.enabled:
            self.calls = []
            thread.note_call = functools.partial(_note_call, self)
        return entered

    def __exit__(self: Any, *exception: Any) -> Any:
        result = leave(self, *exception)
        if self.enabled and thread.note_call:
            thread.note_call = None
            if self.calls and not hasattr(self, "keeps_calls"):
                with contextlib.suppress(Error):  # It has been shut down meanwhile.
                    _merge(self)
        return result

    kind.__enter__, kind.__exit__ = __enter__, __exit__
