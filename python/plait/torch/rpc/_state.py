"""What this process, and each of its threads, is part of."""

import os
import threading
from typing import Any

from plait._errors import Error

agent: Any = None


class _ThisThread(threading.local):
    context: Any = None  # Of distributed autograd.
    backward: Any = None  # The pass that it is running.
    attachments: Any = None  # The tensors and references of what it is unpickling.
    note_call: Any = None  # While it is being profiled.
    futures: Any = None  # Those that `_wait_all` collects.


thread = _ThisThread()


def current_agent() -> Any:
    if agent is None:
        raise Error(
            "RPC has not been initialized, or has been shut down. Call init_rpc first, in this "
            "very process: a forked child is no part of its parent's group"
        )
    return agent


def _forget() -> None:
    global agent
    if agent is not None:
        agent.closed = True
    agent = thread.context = None


os.register_at_fork(after_in_child=_forget)
