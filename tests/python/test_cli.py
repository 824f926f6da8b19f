import json
import os
import select
import signal
import subprocess
import sys

import pytest

from jobs import PATIENCE, PLAIT, ROOT, run


def run_ranks(count, code, *flags):
    return run(PLAIT, "run", "-n", count, *flags, "--", sys.executable, "-c", code)


def ends(pidfd):
    try:
        return bool(select.select([pidfd], [], [], PATIENCE)[0])
    finally:
        os.close(pidfd)


def test_ranks_get_torchruns_variables_and_their_arguments_untouched():
    script = 'echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR ${#PLAIT_TOKEN} "$@"; printf end >&2'
    outcome = run(PLAIT, "run", "-n", 2, "--", "sh", "-c", script, "sh", "-n", "[a,b]", "--", "-h")
    assert outcome.code == 0
    assert sorted(outcome.out.splitlines()) == [
        f"[rank {rank}] {rank} {rank} 2 127.0.0.1 64 -n [a,b] -- -h" for rank in range(2)
    ]
    assert sorted(outcome.err.splitlines()) == ["[rank 0] end", "[rank 1] end"]


def test_long_lines_of_different_ranks_never_mix():
    outcome = run_ranks(3, "import os\nfor _ in range(50): print(os.environ['RANK'] * 100_000)")
    assert sorted(outcome.out.splitlines()) == [
        f"[rank {rank}] " + str(rank) * 100_000 for rank in range(3) for _ in range(50)
    ]


def test_the_first_failure_is_reported_last_and_the_rest_are_stopped():
    outcome = run_ranks(
        3, "import os, signal\nos.environ['RANK'] == '1' and exit(7)\nsignal.pause()"
    )
    assert outcome.code == 7
    assert outcome.err.splitlines()[-1].startswith("plait run: rank 1 (pid")


def test_the_culprit_is_first_even_if_its_victim_exits_sooner():
    code = """
import os, select, numpy, plait
world = plait.init()
victim = os.pidfd_open(int(world.all_gather(numpy.array(os.getpid()))[0]))
if world.rank == 0:
    world.barrier()
world.close()
select.select([victim], [], [])
exit(9)"""
    outcome = run_ranks(2, code)
    assert (outcome.code, "plait.PeerError" in outcome.err) == (9, True)


def test_a_signal_becomes_the_exit_code():
    outcome = run_ranks(1, "import os; os.kill(os.getpid(), 9)", "--keep-going")
    assert (outcome.code, "signal 9" in outcome.err) == (137, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals_reach_the_ranks_and_nothing_outlives_the_launcher(number):
    script = (
        "trap 'echo caught; exit 3' INT TERM; (trap '' INT TERM; exec sleep 999) & echo $$ $!; wait"
    )
    command = [PLAIT, "run", "-n", "2", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        pids = [int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()[2:]]
        watched = [os.pidfd_open(pid) for pid in pids]
        launcher.send_signal(number)
        rest = launcher.communicate(timeout=PATIENCE)[0]
    assert [ends(pidfd) for pidfd in watched] == [True] * 4
    if number != signal.SIGKILL:
        assert (launcher.returncode, rest.count("caught")) == (3, 2)


def test_a_daemon_of_a_rank_ends_with_the_job():
    code = (
        "import subprocess; print(subprocess.Popen(['sleep', '999'], start_new_session=True).pid)"
    )
    assert not os.path.exists(f"/proc/{int(run_ranks(1, code).out.split()[-1])}")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("run -n 2 -- no-such-program", 127, "no-such-program"),
        ("run -n 0 -- true", 2, '"0" is not a whole number from 1 to 4096'),
        ("run -n 2", 2, "command"),
        ("run -n 2 --bogus -- true", 2, "--bogus"),
        ("bench all_reduce --sizes 8,4X", 2, '"4X"'),
        ("bench gossip", 2, "all_reduce"),
        ("bench broadcast --algorithm ring", 1, "direct, tree"),
    ],
)
def test_mistakes_are_named(arguments, code, words):
    outcome = run(PLAIT, *arguments.split())
    assert (outcome.code, words in outcome.err) == (code, True)


@pytest.mark.parametrize(
    "collective",
    [
        "all_reduce",
        "broadcast",
        "all_gather",
        "reduce",
        "reduce_scatter",
        "gather",
        "scatter",
        "all_to_all",
    ],
)
def test_bench_prints_an_object_a_line(collective):
    options = ["--sizes", "8,4K,1M", "--mapped", "--rewrite", "--seconds", "0.01", "--json"]
    outcome = run(PLAIT, "bench", collective, "-n", 3, *options)
    rows = [json.loads(line) for line in outcome.out.splitlines()]
    assert [(row["collective"], row["bytes"], row["ranks"]) for row in rows] == [
        (collective, size, 3) for size in (8, 4096, 1 << 20)
    ]
    assert all(0 < row["median_us"] <= row["p99_us"] for row in rows)


def test_the_benchmark_starts_without_any_python_package():
    outcome = run(sys.executable, "-E", "-S", ROOT / "bench" / "compare.py", "--help")
    assert (outcome.code, outcome.err) == (0, "")
    assert "--pack" in outcome.out
