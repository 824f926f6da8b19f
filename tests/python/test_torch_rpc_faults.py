"""Python calls among workers that die, freeze, are interrupted, or must not be let in."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch

import plait
from jobs import die, launch, listening_addresses, succeed, wait_until
from plait.torch import rpc
from plait.torch.rpc import autograd
from rpc_jobs import becomes_empty, join, keep, kept, same, sleep_forever


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(1)  # The signal may stop another thread first.


@pytest.mark.parametrize("fault", ["die", "freeze"])
def test_a_lost_worker_fails_its_calls_and_references_by_name_and_others_go_on(link, fault):
    def body(fault, fate):
        rank = join(rpc_timeout=0)
        if rank == 1:
            theirs = rpc.remote("w0", torch.ones, (3,))
            rpc.rpc_sync("w0", keep, ("held", rpc.RRef("by w0 alone")))
            theirs.to_here()
            waiting = rpc.rpc_async("w0", sleep_forever, (torch.ones(10_000_000),))
            for wait in (
                lambda: rpc.rpc_sync("w0", die if fault == "die" else freeze),
                waiting.wait,
                theirs.to_here,
                lambda: theirs.rpc_sync().sum(),
                lambda: rpc.rpc_sync("w2", rpc.RRef.to_here, (theirs,)),
                lambda: rpc.api._all_gather(1, ["w0", "w1"]),
            ):
                with pytest.raises(
                    plait.PeerError, match=rf'worker "w0" \(rank 0, .*\) {fate}'
                ) as it:
                    wait()
                assert it.value.ranks == [0]
            assert rpc.rpc_sync("w2", same, (5,)) == 5
            wait_until(lambda: rpc._get_debug_info()["num_owner_rrefs"] == "0")
        rpc.shutdown()

    fate = "died" if fault == "die" else "has not answered worker .* for 2 s"
    env = {**link, "PLAIT_PEER_TIMEOUT": "2" if fault == "freeze" else "1000"}
    outcomes = succeed(3, body, fault, fate, env=env, wait_for=[1, 2])
    assert 'shuts down without another: worker "w0"' in outcomes[1].err


def test_a_worker_that_wakes_learns_that_it_was_dropped_and_one_that_raises_says_so():
    def body():
        rank = join(rpc_timeout=0)
        if rank == 0:
            pid = rpc.rpc_sync("w1", os.getpid)
            with pytest.raises(plait.PeerError, match="frozen"):
                rpc.rpc_sync("w1", freeze)
            os.kill(pid, signal.SIGCONT)
            Path("woken").touch()
            with pytest.raises(plait.PeerError, match="left: it raised KeyError: 'oh'"):
                rpc.rpc_sync("w2", stop_main_thread)
        elif rank == 1:
            wait_until(Path("woken").exists)
            with pytest.raises(plait.PeerError, match="has dropped this worker, which has not ans"):
                rpc.rpc_sync("w0", int)
        else:
            wait_until(lambda: kept)
            raise KeyError("oh")
        rpc.shutdown()

    outcomes = launch(3, body, env={"PLAIT_PEER_TIMEOUT": "2"})
    assert [it.code for it in outcomes] == [0, 0, 1], outcomes


def stop_main_thread():
    keep("stop", True)
    sleep_forever()


class Stuck(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    backward = staticmethod(sleep_forever)


def stuck(x):
    return Stuck.apply(x)


def test_ctrl_c_ends_every_wait():
    def body():
        def interrupts(wait):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait()

        if os.environ["RANK"] == "1":
            wait_until(Path("interrupted").exists)
            join()
            return wait_until(Path("done").exists)
        interrupts(join)
        Path("interrupted").touch()
        join(rpc_timeout=0)
        future = rpc.rpc_async("w1", sleep_forever)
        interrupts(lambda: rpc.rpc_sync("w1", sleep_forever))
        interrupts(future.wait)
        interrupts(lambda: torch.futures.wait_all([future]))
        interrupts(future.then(same).wait)
        interrupts(rpc.remote("w1", sleep_forever).to_here)
        interrupts(rpc.remote("w0", sleep_forever).local_value)
        interrupts(rpc.api._barrier)
        with autograd.context() as context:
            loss = rpc.rpc_sync("w1", stuck, (torch.ones(1, requires_grad=True),))
            interrupts(lambda: autograd.backward(context, [loss]))
        assert rpc.rpc_sync("w1", same, (1,)) == 1
        interrupts(rpc.shutdown)
        with pytest.raises(plait.CancelledError, match="shut down"):
            future.wait()
        Path("done").touch()

    succeed(2, body)


def test_start_up_and_shutdown_name_whom_they_wait_for():
    def body():
        rank = int(os.environ["RANK"])
        options = rpc.TensorPipeRpcBackendOptions(init_timeout=3)
        if rank == 0:
            with pytest.raises(plait.DeadlineError, match="rank 1, rank 2 of 3 did not join"):
                rpc.init_rpc("w0", None, 0, 3, options)
            Path("alone").touch()
        wait_until(Path("alone").exists)
        join()
        if rank == 0:
            with pytest.raises(plait.DeadlineError, match=r'in shutdown .* for worker "w1"'):
                rpc.shutdown(timeout=0.2)
            Path("gone").touch()
        else:
            wait_until(Path("gone").exists)
            rpc.shutdown()

    outcomes = succeed(2, body, env={"PLAIT_STALL_WARNING": "1s"})
    assert "init_rpc on rank 0 waits for rank 1, rank 2" in outcomes[0].err


alive = weakref.WeakSet()


class Item:
    def __init__(self, label):
        self.label = label
        alive.add(self)

    def read(self):
        return self.label


held = []  # Pairs of a label and a reference.
wrong = []


def living():
    return len(alive), wrong


def play(seed, hops, *given):
    """Makes, reads, drops and passes references. It may fail only where a worker has died."""
    choice = random.Random(seed)
    held.extend(given)
    for _ in range(4):
        to, roll = choice.randrange(5), choice.random()
        try:
            some = choice.sample(now := held.copy(), min(len(now), 2))
            if roll < 0.2:
                held.append(
                    (roll, rpc.RRef(Item(roll)) if roll < 0.05 else rpc.remote(to, Item, (roll,)))
                )
            elif roll < 0.4:
                assert all(rref.rpc_sync().read() == label for label, rref in some)
            elif roll < 0.7:
                del held[: len(held) // 2]
            elif hops > 0:
                made = choice.choice([rpc.rpc_async, rpc.rpc_sync])(
                    to, play, (roll, hops - 1, *some)
                )
                held.extend(made if isinstance(made, list) else ())
        except plait.PeerError:
            pass
        except Exception as error:
            wrong.append(repr(error))
    return held[-1:]


def drop_all():
    held.clear()


@pytest.mark.parametrize("seed", [1, 2])
def test_drawn_programs_with_deaths_free_every_object_and_none_early(link, seed):
    def body(seed):
        choice = random.Random(seed)
        victims = choice.sample(range(1, 5), 2)
        if join() == 0:
            pids = [rpc.rpc_sync(victim, os.getpid) for victim in victims]
            for turn in range(300):
                playing = [rpc.rpc_async(to, play, (choice.random(), 4)) for to in range(5)]
                if turn % 100 == 50 and pids:
                    time.sleep(choice.random() / 1000)
                    os.kill(pids.pop(), signal.SIGKILL)
                for future in playing:
                    with contextlib.suppress(plait.PeerError):
                        future.wait()
            del playing, future
            survivors = sorted({*range(5)} - {*victims})
            assert sum(rpc.rpc_sync(to, living)[0] for to in survivors) > 0

            def emptied():
                for to in survivors:  # Calls that nobody waits for may still bring some.
                    rpc.rpc_sync(to, drop_all)
                states = [rpc.rpc_sync(to, living) for to in survivors]
                assert not any(mistakes for _, mistakes in states), states
                return not any(count for count, _ in states)

            wait_until(emptied)
            wait_until(lambda: emptied() and not any(rpc.rpc_sync(to, owned) for to in survivors))
        rpc.shutdown()

    succeed(5, body, seed, env=link, wait_for=[0])


def owned():
    return int(rpc._get_debug_info()["num_owner_rrefs"])


def on_two_hosts(hosts, body, *arguments, settings=({}, {}), start=succeed):
    def prefix(rank):
        return [*hosts.enter(rank), "env", *(f"{k}={v}" for k, v in settings[rank].items())]

    return start(2, body, *arguments, env={"MASTER_ADDR": "192.0.2.1"}, prefix=prefix)


def call_the_other(fixed):
    rank = join(fixed)
    wait_until(lambda: len(rpc._get_current_rpc_agent().get_worker_infos()) == 2)
    assert rpc.rpc_sync(1 - rank, torch.sum, (torch.ones(5_000_000),)) == 5_000_000
    rpc.api._barrier()
    rpc.shutdown()


@pytest.mark.parametrize("trust", ["token", "tls", "insecure"])
def test_two_hosts_with_a_reason_to_trust_each_other(hosts, authority, trust):
    settings = {
        "token": {"PLAIT_TOKEN": "secret"},
        "tls": authority("ca").settings("own"),
        "insecure": {"PLAIT_RPC_INSECURE": "1"},
    }[trust]
    on_two_hosts(hosts, call_the_other, trust != "token", settings=(settings, settings))


def test_two_hosts_without_one_are_refused(hosts):
    def body():
        with pytest.raises(
            plait.Error, match=r"neither PLAIT_TOKEN nor TLS.* PLAIT_RPC_INSECURE=1"
        ):
            join()

    on_two_hosts(hosts, body, settings=({"PLAIT_TOKEN": "secret"}, {}))


def test_a_fixed_group_with_two_tokens_fails_on_both_sides(hosts):
    def body():
        with pytest.raises(plait.Error, match="PLAIT_TOKEN differs"):
            join()

    on_two_hosts(hosts, body, settings=({"PLAIT_TOKEN": "one"}, {"PLAIT_TOKEN": "other"}))


def test_a_worker_with_another_token_runs_nothing(hosts):
    def body():
        if os.environ["RANK"] == "1":
            wait_until(Path("up").exists)
            with pytest.raises(plait.MismatchError, match=r'"w0" .* PLAIT_TOKEN differs'):
                join(fixed=False)
            return Path("refused").touch()
        join(fixed=False)
        Path("up").touch()
        wait_until(Path("refused").exists)
        assert len(rpc._get_current_rpc_agent().get_worker_infos()) == 1
        rpc.shutdown()

    on_two_hosts(hosts, body, settings=({"PLAIT_TOKEN": "one"}, {"PLAIT_TOKEN": "other"}))


def test_a_cut_network_names_the_worker_behind_it(hosts):
    def body():
        if join(rpc_timeout=0) == 0:
            rpc.rpc_sync("w1", int)
            subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
            with pytest.raises(plait.PeerError, match=r'worker "w1" \(rank 1, host host1'):
                rpc.rpc_sync("w1", same, (torch.ones(5_000_000),))
            becomes_empty("w0")
        rpc.shutdown()

    settings = {"PLAIT_TOKEN": "secret", "PLAIT_PEER_TIMEOUT": "2"}
    on_two_hosts(hosts, body, settings=(settings, settings))


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_one_host_opens_no_port_and_a_strangers_pickle_is_never_read(link):
    def body(tcp):
        import pickle

        rank = join(init_method=f"file://{Path('store').absolute()}")
        assert rpc.rpc_sync(1 - rank, same, (1,)) == 1
        ports = [int(it.split(":")[1], 16) for it in listening_addresses()]
        assert all(it.startswith("0100007F:") for it in listening_addresses())
        assert len(ports) == (tcp and rank == 0)
        addresses = [(socket.AF_INET, ("127.0.0.1", port)) for port in ports]
        addresses.append((socket.AF_UNIX, "\0" + rpc._get_current_rpc_agent().native.address[5:]))
        for family, address in addresses:
            with socket.socket(family) as stranger, contextlib.suppress(ConnectionError):
                stranger.connect(address)
                stranger.sendall(pickle.dumps(Trap()) * 10)
                assert stranger.recv(100) == b""
        rpc.shutdown()
        assert not Path("unpickled").exists()

    succeed(2, body, link["PLAIT_TRANSPORT"] == "tcp", env=link)
