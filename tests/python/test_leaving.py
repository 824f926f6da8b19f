"""What a rank has sent when it leaves, and closing from several threads."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import launch, succeed, wait_until


@pytest.mark.parametrize("how", ["close", "exit", "raise"])
def test_sends_that_succeeded_arrive_however_long_the_receiver_is_busy(any_link, how):
    def body(how):
        world = plait.init()
        x = np.zeros(65536, "uint8")
        world.all_reduce(np.ones(4_000_000))  # The sockets' buffers grow, as in any job.
        pids = world.all_gather(np.array([os.getpid()]))
        if world.rank == 0:
            wait_until(Path("busy").exists)
            for count in range(200):
                sent = world.send(np.full_like(x, count), 1, wait=False)
                try:
                    sent.wait(0.2)
                except plait.WaitTimeoutError:  # The link is full.
                    break
                Path("count").write_text(str(count + 1))
            if how == "raise":
                raise KeyError("lost")
            return world.close() if how == "close" else None
        Path("busy").touch()
        wait_until(lambda: " Z " in Path(f"/proc/{pids[0]}/stat").read_text())
        time.sleep(1.1 * float(os.environ["PLAIT_PEER_TIMEOUT"]))
        for count in range(int(Path("count").read_text())):
            world.recv(x, 0)
            assert (x == count).all()
        return None

    env = {**any_link, "PLAIT_PEER_TIMEOUT": "3"}
    [receiver] = launch(2, body, how, env=env, wait_for=[1])
    assert receiver.code == 0, receiver.err


def test_a_sender_waits_for_a_receiver_that_is_suspended():
    def body():
        with plait.init() as world:
            world.all_reduce(np.ones(4_000_000))
            pids = world.all_gather(np.array([os.getpid()]))
            x = np.zeros(65536, "uint8")
            if world.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
                for count in range(int(Path("count").read_text())):
                    world.recv(x, 0)
                    assert (x == count).all()
                return
            wait_until(lambda: " T " in Path(f"/proc/{pids[1]}/stat").read_text())
            for count in range(40):
                world.send(np.full_like(x, count), 1)
            Path("count").write_text("40")
            threading.Timer(8, os.kill, (pids[1], signal.SIGCONT)).start()

    succeed(2, body, env={"PLAIT_TRANSPORT": "tcp"})


def test_a_second_close_waits_for_the_first(link):
    def body():
        world = plait.init()
        x = np.ones(4_000_000, "float32")
        if world.rank == 1:
            wait_until(Path("closing twice").exists)
            time.sleep(0.3)
            world.recv(y := np.zeros_like(x), 0)
            assert (y == 1).all()
            return
        sent = world.send(x, 1, wait=False)
        threading.Thread(target=world.close).start()
        time.sleep(0.3)
        Path("closing twice").touch()
        world.close()
        assert sent.done()
        x[:] = 7

    succeed(2, body, env=link)


def test_ctrl_c_in_a_second_close_hurries_the_first():
    def body():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world = plait.init()
        if world.rank == 1:
            wait_until(Path("closed").exists)
            return
        sent = world.send(np.ones(4_000_000), 1, wait=False)
        threading.Thread(target=world.close).start()
        time.sleep(0.3)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            world.close()
        assert sent.done()
        Path("closed").touch()

    succeed(2, body, env={"PLAIT_PEER_TIMEOUT": "1000"})


def test_closing_a_subgroup_does_not_fail_a_call_whose_send_is_yet_to_be_confirmed():
    def body():
        with plait.init() as world:
            for _ in range(300):
                with world.split(world.rank % 2) as half:
                    assert half.all_reduce(np.array(1)) == 2

    succeed(4, body, env={"PLAIT_TRANSPORT": "ucx"})
