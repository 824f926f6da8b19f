"""What the manual promises of `plait run`, beyond test_cli.py and test_grow.py."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hurried_clock import Clock
from jobs import PATIENCE, PLAIT, run, wait_until
from test_stalls import stopped
from workers import PACKAGE

NATIVE = PACKAGE / "bin/plait"
# It notes each signal in a file, and fails when it is told to.
RANK = """
import os, signal
from pathlib import Path
rank, life = os.environ["RANK"], os.environ.get("PLAIT_RESPAWNED", "0")
signals = {getattr(signal, f"SIG{name}") for name in "HUP INT QUIT TERM USR1 USR2 ALRM".split()}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
Path(f"{rank}.{life}.pid").write_text(str(os.getpid()))
while (number := signal.sigwait(signals)) != signal.SIGALRM:
    Path(f"{rank}.{number.name}").touch()
os._exit(7)
"""


class Launcher:
    def __init__(self, folder, stack, *arguments):
        self.folder, self.clock = folder, Clock(folder)
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen(
                ["env", "--default-signal", NATIVE, "run", "-n", "2", *arguments],
                cwd=folder,
                stderr=log,
                env=os.environ | self.clock.env,
            )
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)

    def pid(self, rank, life=0):
        file = self.folder / f"{rank}.{life}.pid"
        return int(wait_until(lambda: file.exists() and file.read_text()))

    def got(self, number, ranks=(0, 1)):
        return all((self.folder / f"{rank}.{number.name}").exists() for rank in ranks)

    def pass_on(self, number, ranks=(0, 1)):
        self.process.send_signal(number)
        wait_until(lambda: self.got(number, ranks))

    def ended(self):
        return self.process.poll() is not None

    def said(self, pattern):
        return re.findall(pattern, (self.folder / "log").read_text())


@pytest.fixture
def start(tmp_path, stack):
    def start(*flags):
        launcher = Launcher(tmp_path, stack, *flags, "--", sys.executable, "-S", "-c", RANK)
        launcher.pid(0), launcher.pid(1)
        return launcher

    return start


def test_after_a_failure_the_others_get_5_s_then_sigterm_and_5_s_later_sigkill(start):
    launcher = start()
    began = launcher.clock.now()
    os.kill(launcher.pid(1), signal.SIGALRM)
    wait_until(lambda: not Path(f"/proc/{launcher.pid(1)}").exists())
    launcher.pass_on(signal.SIGUSR1, [0])  # So the launcher has seen the failure.
    launcher.clock.expect(lambda: launcher.got(signal.SIGTERM, [0]), 5, began)
    launcher.clock.expect(launcher.ended, 10, began)
    assert launcher.process.returncode == 7


def test_keep_going_leaves_the_others_running_and_keeps_the_exit_code(start):
    launcher = start("--keep-going")
    os.kill(launcher.pid(1), signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{launcher.pid(1)}").exists())
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        launcher.pass_on(number, [0])
        launcher.clock.skip(3600)
    os.kill(launcher.pid(0), signal.SIGALRM)
    assert launcher.process.wait(PATIENCE) == 128 + signal.SIGKILL
    assert not launcher.got(signal.SIGTERM, [0])


def test_ranks_that_outlast_a_signal_are_killed_after_30_s(start):
    launcher = start()
    began = launcher.clock.now()
    launcher.pass_on(signal.SIGHUP)
    launcher.clock.expect(launcher.ended, 30, began)
    assert launcher.process.returncode == 128 + signal.SIGKILL


def test_ctrl_z_is_passed_on_and_a_second_signal_kills(start):
    launcher = start()
    pids = [launcher.process.pid, launcher.pid(0), launcher.pid(1)]
    launcher.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(map(stopped, pids)))
    launcher.process.send_signal(signal.SIGCONT)
    launcher.pass_on(signal.SIGQUIT)
    launcher.clock.skip(-3600)  # So the 30 s never pass.
    launcher.process.send_signal(signal.SIGTERM)
    assert launcher.process.wait(PATIENCE) == 128 + signal.SIGKILL
    assert not launcher.got(signal.SIGTERM, [0])


def respawning(tmp_path, stack, later_lives):
    """The first lives make a job, and then behave as RANK."""
    (tmp_path / "rank.py").write_text(f"import plait\nworld = plait.init()\n{RANK}")
    script = f'[ $PLAIT_RESPAWNED = 0 ] || {later_lives}; exec "$0" rank.py'
    return Launcher(tmp_path, stack, "--respawn", "--", "sh", "-c", script, sys.executable)


def test_the_wait_before_a_respawn_doubles_from_100_ms_and_the_tenth_is_the_last(tmp_path, stack):
    launcher = respawning(tmp_path, stack, "exit 9")
    os.kill(launcher.pid(1), signal.SIGKILL)
    launcher.clock.expect(lambda: launcher.said("--max-respawns 10"), 102, 0, overshoot=True)
    assert launcher.said(r"again in (\S+) s") == [f"{0.1 * 2**n:g}" for n in range(9)] + ["30"]


def test_a_member_that_has_run_for_a_minute_ends_the_row(tmp_path, stack):
    (tmp_path / "rank.py").write_text("""
import os, plait, signal, time
from pathlib import Path
world = plait.init()
Path(f"{os.environ['RANK']}.{os.environ['PLAIT_RESPAWNED']}.pid").write_text(str(os.getpid()))
while time.sleep(0.005) or True:
    try:
        world = world.grow()
    except plait.PeerError:
        world = world.shrink()
""")
    command = ["env", "-u", "LD_PRELOAD", sys.executable, "rank.py"]
    launcher = Launcher(tmp_path, stack, "--respawn", "--", *command)
    for life, lasts in enumerate([0, 0, 60]):
        pid = launcher.pid(1, life)
        launcher.clock.skip(lasts)
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(launcher.said("again in")) == 3)
    assert launcher.said(r"again in (\S+) s") == ["0.1", "0.2", "0.1"]


def test_what_the_ranks_find_in_their_environment_and_on_standard_input():
    def seen(*settings, ranks=2, flags=()):
        names = "LOCAL_WORLD_SIZE OMP_NUM_THREADS PYTHONUNBUFFERED PLAIT_TOKEN PLAIT_JOIN"
        unset = [f"-u{name}" for name in names.split()]
        script = "echo " + ",".join(f"${name}" for name in names.split()) + ",$(cat)"
        command = [NATIVE, "run", "-n", ranks, *flags, "--", "sh", "-c", script]
        lines = run("env", *unset, *settings, *command, input="typed").out.splitlines()
        return [line.split("] ")[1].split(",") for line in sorted(lines)]

    (first, second), [alone] = seen(), seen(ranks=1)
    assert (first[:3], first[-1], second[-1]) == (["2", "1", "1"], "typed", "")
    assert alone[:3] == ["1", "", "1"]
    assert first[3] == second[3] != alone[3]
    own = ["OMP_NUM_THREADS=3", "PYTHONUNBUFFERED=x", "PLAIT_TOKEN=own", "PLAIT_JOIN=unix:own"]
    assert seen(*own)[0][1:5] == ["3", "x", "own", "unix:own"]
    assert "unix:own" not in seen(*own, flags=["--respawn"])[0]


def test_python_means_the_virtual_environment_that_has_plait():
    outcome = run(PLAIT, "run", "-n", 1, "--", "printenv", "PATH", env={"PATH": "/usr/bin:/bin"})
    first = f"{Path(sys.executable).parent}:" * (sys.prefix != sys.base_prefix)
    assert outcome.out == f"[rank 0] {first}/usr/bin:/bin\n"
