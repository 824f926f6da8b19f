"""PLAIT_TRACE, and `plait trace merge`."""

import json
import re
import struct
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PLAIT, die, run, succeed

HEADER, SPAN, CAPACITY = 256, 128, 1 << 17


class Timeline:
    """What a merge gives, checked against the rules of Chrome's format."""

    def __init__(self, folder):
        output = folder / "timeline.json"
        outcome = run(PLAIT, "trace", "merge", *folder.glob("*.trace"), "-o", output)
        assert (outcome.code, outcome.err) == (0, "")
        self.said = outcome.out
        events = json.loads(output.read_text())["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        self.processes = [name.split(" (")[0] for name in names.values()]
        self.slices = [e for e in events if e["ph"] == "X"]
        rows = defaultdict(list)
        for e in self.slices:
            e["who"] = names[e["pid"]].split(" (")[0]
            start, length = (int(e[time] * 1000) for time in ("ts", "dur"))  # As Perfetto does.
            assert (start, length) == (round(e["ts"] * 1000), round(e["dur"] * 1000))
            e["span"] = start, start + length
            rows[e["pid"], e["tid"]].append(e)
        for row in rows.values():
            ends = []
            for start, end in (e["span"] for e in row):
                ends = [it for it in ends if it > start]
                assert start <= end <= min(ends, default=end), "slices must nest"
                ends.append(end)

        def holder(end):
            at = round(end["ts"] * 1000)
            return next(
                e for e in rows[end["pid"], end["tid"]] if e["span"][0] <= at <= e["span"][1]
            )

        starts = {e["id"]: e for e in events if e["ph"] == "s"}
        pairs = [(starts[e["id"]], e) for e in events if e["ph"] == "f"]
        assert all(start["ts"] <= end["ts"] for start, end in pairs)
        self.arrows = [(holder(start), holder(end)) for start, end in pairs]

    def named(self, pattern, who=None):
        return [e for e in self.slices if re.match(pattern, e["name"]) and who in (None, e["who"])]


def calls_with_a_late_rank():
    with plait.init() as world:
        for _ in range(20):
            world.barrier()
        # It is late until it knows that the others are in the call.
        if world.rank == 2:
            for other in (0, 1):
                world.recv(np.zeros(1), source=other)
            time.sleep(0.5)
        done = world.all_reduce(np.zeros(100_000), key="late", wait=False)
        if world.rank < 2:
            world.send(np.zeros(1), to=2)
        done.wait()


def test_a_timeline_shows_waiting_apart_from_moving_and_names_who_was_late(tmp_path):
    succeed(3, calls_with_a_late_rank, env={"PLAIT_TRACE": str(tmp_path / "new")})
    timeline = Timeline(tmp_path / "new")
    assert timeline.processes == ["rank 0", "rank 1", "rank 2"]
    assert len(timeline.named(r"barrier #\d+ on world")) == 3 * 21
    [call] = timeline.named('all_reduce "late"', "rank 0")
    assert call["args"] == {"bytes": 800_000, "outcome": "ok"}
    waiting, moving = (e for e in timeline.named("waiting|moving") if e["tid"] == call["tid"])
    assert waiting["dur"] >= 500_000
    assert (waiting["span"][1], moving["span"][1]) == (moving["span"][0], call["span"][1])
    assert (
        float(re.search(r"rank 2 \(.*\) kept the others waiting for (\S+) s", timeline.said)[1])
        >= 0.5
    )
    assert sorted((a["who"], b["who"], b["name"][:16]) for a, b in timeline.arrows) == [
        ("rank 0", "rank 2", "recv from rank 0"),
        ("rank 1", "rank 2", "recv from rank 1"),
    ]


def test_a_host_whose_clock_is_wrong_is_aligned_by_its_messages(tmp_path):
    succeed(3, calls_with_a_late_rank, env={"PLAIT_TRACE": str(tmp_path)})
    for rank, seconds in ((1, -3600), (2, 7200)):
        [file] = tmp_path.glob(f"rank-{rank}-*.trace")
        data = bytearray(file.read_bytes())
        [lead] = struct.unpack_from("<q", data, 24)
        struct.pack_into("<q96s", data, 24, lead + seconds * 10**9, b"host %d" % rank)
        file.write_bytes(data)
    timeline = Timeline(tmp_path)
    for number in range(21):
        calls = {e["who"]: e["span"] for e in timeline.named(f"barrier #{number} ")}
        for other in ("rank 1", "rank 2"):
            assert max(calls["rank 0"][0], calls[other][0]) <= min(
                calls["rank 0"][1], calls[other][1]
            )


def test_ranks_of_one_host_stay_in_step_if_its_wall_clock_was_set_between_their_starts(tmp_path):
    succeed(3, calls_with_a_late_rank, env={"PLAIT_TRACE": str(tmp_path)})
    before = [e["span"] for e in Timeline(tmp_path).slices]
    [file] = tmp_path.glob("rank-2-*.trace")
    data = bytearray(file.read_bytes())
    struct.pack_into("<q", data, 24, struct.unpack_from("<q", data, 24)[0] - 10**9)
    file.write_bytes(data)
    assert [e["span"] for e in Timeline(tmp_path).slices] == before


def test_a_job_that_fails_leaves_its_trace(tmp_path):
    def body():
        with plait.init() as world:
            if world.rank == 1:
                world.all_reduce(np.zeros(1), key="never joined", wait=False)
                world.barrier()
                die()
            world.barrier()
            with pytest.raises(plait.PeerError):
                world.all_reduce(np.zeros(1))

    succeed(2, body, env={"PLAIT_TRACE": str(tmp_path)}, wait_for=[0])
    timeline = Timeline(tmp_path)
    assert timeline.named("all_reduce", "rank 1")[0]["args"]["outcome"] == "unfinished"
    assert timeline.named("all_reduce|barrier #1", "rank 0")[-1]["args"]["outcome"] != "unfinished"
    assert re.search(r'rank 0 .* never made all_reduce "never joined"', timeline.said)


def test_a_trace_keeps_its_size_and_its_latest_spans(tmp_path):
    def body(calls):
        with plait.init() as world:
            for _ in range(calls):
                world.barrier()

    succeed(1, body, CAPACITY + 9, env={"PLAIT_TRACE": str(tmp_path)})
    [file] = tmp_path.iterdir()
    assert file.stat().st_size == HEADER + CAPACITY * SPAN
    outcome = run(PLAIT, "trace", "merge", tmp_path, "-o", tmp_path / "out.json")
    assert "kept only its latest spans, and lost 10\n" in outcome.out
    text = (tmp_path / "out.json").read_text()
    assert [f"barrier #{n} " in text for n in (9, 10, CAPACITY + 9)] == [False, True, True]


def test_workers_record_ops_calls_nodes_and_transfers(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_TRACE", str(tmp_path))
    first, second = "/job:worker/task:0", "/job:worker/task:1"

    @plait.function
    def step(x):
        with plait.device(second):
            return plait.ops.tanh(x)

    with plait.local_cluster(worker=2), plait.device(first):
        step(plait.tensor([1.0, 2.0]) * 2).to(first).numpy()
    timeline = Timeline(tmp_path)
    assert sorted(timeline.processes) == [first, second, "client"]
    assert {e["who"] for e in timeline.named("multiply")} == {"client", first}
    calls = [e for e in timeline.slices if e["cat"] == "calls"]
    assert {e["who"] for e in calls} == set(timeline.processes)
    [(name, own, parent)] = {(e["name"], e["args"]["step"], e["args"]["parent"]) for e in calls}
    assert (name, parent[:8]) == ('function "step"', "context ")
    [node] = timeline.named(r"tanh#\d+ on CPU:0", second)
    assert node["args"] == {"bytes": 16, "outcome": "ok", "parent": own}
    assert sorted((a["who"], b["who"]) for a, b in timeline.arrows) == [
        (first, second),
        (second, first),
    ]


def test_bad_folders_and_files_are_named(tmp_path, monkeypatch):
    (file := tmp_path / "notes.trace").write_text("no trace" * 100)
    monkeypatch.setenv("PLAIT_TRACE", str(file))
    for start in (plait.init, plait.in_process):
        with pytest.raises(
            plait.Error, match=r"cannot write a trace in .*notes.trace, which PLAIT_TRACE"
        ):
            start()
    monkeypatch.setenv("PLAIT_TRACE", str(tmp_path / "good"))
    plait.init().close()
    [good] = (tmp_path / "good").iterdir()
    Path(cut := tmp_path / "cut").write_bytes(good.read_bytes()[: HEADER + 5])
    (tmp_path / "empty").mkdir()
    for arguments, words in [
        ([file], "notes.trace is not a trace"),
        ([cut], "is cut off"),
        ([tmp_path / "missing"], "No such file"),
        ([tmp_path / "empty"], "there is no file *.trace"),
        ([good, "-o", good], "would overwrite"),
        ([good, "-o", tmp_path / "missing/out.json"], "cannot write"),
    ]:
        outcome = run(PLAIT, "trace", "merge", *arguments)
        assert outcome.code != 0
        assert words in outcome.err
