"""Starting, joining and closing clusters of workers."""

import atexit
import collections
import difflib
import json
import numbers
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any

from plait import _core
from plait._conda import own_cxx_library
from plait._errors import ArgumentError, Error, WaitTimeoutError
from plait._progress import Progress, reporter
from plait._time import Time, describe

_Path = str | os.PathLike[str]
_Size = int | float | str

_open: list["Cluster"] = []
_lock = threading.Lock()  # Held while the implicit cluster is made.


def encoded(name: object) -> bytes:
    """The name of shared state or of a checkpoint. The library says what else is wrong with it."""
    if not isinstance(name, str):
        raise ArgumentError(f"a name must be a str, not {name!r}")
    return name.encode(errors="surrogatepass")


class Cluster:
    """Workers that this program drives. Ops go to the one that was opened last."""

    __module__ = "plait"

    def __init__(
        self,
        native: _core.Cluster,
        implicit: bool = False,
        in_process: bool = False,
        local: bool = False,
    ) -> None:
        self._native = native
        self._in_process = implicit or in_process
        self._on_this_host = local
        self._variables: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # Updates by backward passes that nobody has looked at. A later forward pass does.
        self._unchecked: collections.deque[_core.Handle] = collections.deque()
        _open.insert(0 if implicit else len(_open), self)

    @property
    def devices(self) -> list[str]:
        """The full names of all its devices."""
        return self._native.devices()

    def stats(self) -> dict[str, dict[str, Any]]:
        """By task: address, host, pid, and counts over all of that worker's clients.

        They are live_tensors, live_bytes, live_steps, live_functions, queue_depth, contexts,
        messages_sent and memory_limit. A worker that is lost has `error` instead.
        """
        return {
            task: {key: value for key, value in row.items() if key != "shared"}
            for task, row in self._native.stats().items()
        }

    def shared(self) -> dict[str, dict[str, Any]]:
        """By name, each table and named variable: its kind, devices, rows and bytes."""
        found: dict[str, dict[str, Any]] = {}
        for row in self._native.stats().values():
            for name, kind, device, rows, size in row.get("shared", ()):
                entry = found.setdefault(name, {"kind": kind, "devices": [], "rows": 0, "bytes": 0})
                entry["devices"].append(device)
                entry["rows"] += rows
                entry["bytes"] += size
        return found

    def save(
        self, name: str, *, incremental: bool = False, progress: bool | Progress = True
    ) -> None:
        """Has the workers write all tables and named variables into their data folders.

        Training may go on meanwhile. `incremental` writes only the rows that have changed since the
        last save or restore. `progress` may be a function of the bytes that are done and of all.
        """
        self._native.save(encoded(name), bool(incremental), reporter(progress, f'saving "{name}"'))

    def restore(self, name: str, *, progress: bool | Progress = True) -> None:
        """Replaces or makes the tables and variables of that checkpoint, or changes nothing."""
        self._native.restore(encoded(name), False, reporter(progress, f'restoring "{name}"'))
        self._unchecked.clear()

    def drop(self, name: str) -> None:
        """Frees a table or a named variable, for all clients."""
        self._native.drop(encoded(name))

    def wait_for_workers(self, timeout: Time = 1800) -> None:
        """Waits until every worker that was lost answers again, or else raises why one is lost."""
        self._native.await_workers(timeout)

    def sync(self, timeout: Time | None = None) -> None:
        """Waits for all ops so far, and raises the first failure of one with effects, if any."""
        if not self._native.sync(timeout):
            raise WaitTimeoutError(f"ops are still running after {describe(timeout)}")

    def seed(self, seed: int) -> None:
        """Makes the random ops that follow repeatable."""
        self._native.seed(seed % 2**64)

    def add_worker(self, job: str, task: int, address: str = "") -> None:
        """Joins a running worker. Without an address, a local cluster starts one."""
        self._native.add_worker(job, task, address)

    def close(self) -> None:
        """Fails what is outstanding, frees all on the workers, and ends those that it started.

        A client that has opened a table or a named variable first waits for its ops.
        """
        _open[:] = [cluster for cluster in _open if cluster is not self]
        self._native.close()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self not in _open

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"of {len(self.devices)} devices"
        return f"<plait.Cluster {state}>"

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def _refuse_beside_tensorflow() -> None:
    if "tensorflow" in sys.modules:
        raise Error(
            "TensorFlow is loaded, and its protobuf would crash beside the one that Plait "
            "needs for workers. Use them in separate processes, or use plait.in_process()"
        )


def _options(
    op_timeout: Time | None,
    timeout: Time | None = None,
    lease: Time | None = None,
    token: str | None = None,
) -> dict[str, object]:
    return {"op_timeout": op_timeout, "timeout": timeout, "lease": lease, "token": token}


def _workers(
    devices: int = 1,
    gpus: int | None = None,
    memory_limit: _Size | None = None,
    plugins: Sequence[_Path] = (),
    data_dir: _Path | None = None,
) -> dict[str, object]:
    listed = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    paths = [os.path.abspath(plugin) for plugin in listed]
    limit = 0 if memory_limit is None else _bytes(memory_limit)
    return {
        "devices": devices,
        "gpus": gpus,
        "memory_limit": limit,
        "plugins": paths,
        "data_dir": b"" if data_dir is None else os.fsencode(os.path.abspath(data_dir)),
    }


def _bytes(size: _Size) -> int:
    text = str(size).encode(errors="replace").decode()
    count = _core.parse_bytes(text) if isinstance(size, str | numbers.Real) else None
    if not count:
        raise ArgumentError(
            f'memory_limit must be a number of bytes or a size like "1.5G", not {size!r}'
        )
    return count


def _jobs(jobs: dict[str, int], default: str) -> dict[str, int]:
    """Refuses a keyword that was more likely meant as an option than as the name of a job."""
    options = ("devices", "gpus", "memory_limit", "plugins", "data_dir", "op_timeout", "timeout")
    for job, count in jobs.items():
        if job.lower() in ("lease", "token"):
            raise ArgumentError(f"{job}={count!r} is an option of connect(), and cannot name a job")
        if meant := difflib.get_close_matches(job.lower(), options, 1, 0.9):
            raise ArgumentError(f"{job}={count!r} cannot name a job: did you mean {meant[0]}=?")
    return jobs or {default: 1}


def connect(
    cluster: _Path | Mapping[str, Any] | None = None,
    *,
    op_timeout: Time | None = None,
    timeout: Time | None = None,
    lease: Time | None = None,
    token: str | None = None,
) -> Cluster:
    """Joins running workers, which a JSON file, a mapping or by default TF_CONFIG lists.

    `op_timeout` is each op's deadline, by default 1800 s. `timeout` is how long to wait for workers
    that do not listen yet. A worker frees what it holds for this program after `lease` seconds
    without a word from it, or never if that is 0. Those two default to PLAIT_PEER_TIMEOUT.
    """
    _refuse_beside_tensorflow()
    if cluster is None and not (cluster := os.environ.get("TF_CONFIG")):
        raise ArgumentError("connect() needs a cluster file, a mapping, or TF_CONFIG")
    try:
        text = json.dumps(dict(cluster)) if isinstance(cluster, Mapping) else os.fspath(cluster)
    except TypeError as error:
        raise ArgumentError(f"the cluster must be a path or a mapping of jobs: {error}") from None
    is_path = not text.lstrip("\ufeff \t\r\n").startswith("{")
    options = _options(op_timeout, timeout, lease, token)
    return Cluster(_core.connect(os.fsencode(text), is_path, options))


def local_cluster(
    *,
    devices: int = 1,
    gpus: int | None = None,
    memory_limit: _Size | None = None,
    plugins: Sequence[_Path] = (),
    data_dir: _Path | None = None,
    op_timeout: Time | None = None,
    timeout: Time | None = None,
    **jobs: int,
) -> Cluster:
    """Starts so many worker processes for each job, as in `local_cluster(worker=2, ps=1)`.

    They listen on loopback, have a token, and never outlive this process. Each has so many CPU
    `devices`, the first `gpus` GPUs (by default all), and a `memory_limit` on the host, in bytes
    or like "4G". They keep checkpoints in `data_dir`. The timeouts are those of `connect`.
    """
    _refuse_beside_tensorflow()
    workers = _workers(devices, gpus, memory_limit, plugins, data_dir)
    with own_cxx_library():
        return Cluster(
            _core.start(_jobs(jobs, "worker"), False, workers, _options(op_timeout, timeout)),
            local=True,
        )


def in_process(
    *,
    devices: int = 1,
    gpus: int | None = None,
    memory_limit: _Size | None = None,
    plugins: Sequence[_Path] = (),
    data_dir: _Path | None = None,
    op_timeout: Time | None = None,
    timeout: Time | None = None,
    **jobs: int,
) -> Cluster:
    """Like `local_cluster`, but the workers are threads of this process."""
    workers = _workers(devices, gpus, memory_limit, plugins, data_dir)
    native = _core.start(_jobs(jobs, "localhost"), True, workers, _options(op_timeout, timeout))
    return Cluster(native, in_process=True)


def current_cluster() -> Cluster:
    """Where none is open, this makes one in this process."""
    if not _open:
        with _lock:
            if not _open:
                native = _core.start({"localhost": 1}, True, _workers(), _options(None))
                return Cluster(native, implicit=True)
    return _open[-1]


@atexit.register
def _close_all() -> None:
    for cluster in _open[::-1]:
        cluster.close()


_core.set_python(os.fsencode(sys.executable or "python3"))
os.register_at_fork(after_in_child=_open.clear)
