"""The case of compare.py that has Python calls. calls_work.py says what is measured."""

import sys

import peers
from calls_work import NAMES
from launches import HERE, PLAIT, Command, by_turns, print_times
from remote import WITHOUT_NETWORK


def through_rpc(settings: list[str], *arguments: str) -> Command:
    common = ["env", "OMP_NUM_THREADS=1", "TP_SOCKET_IFNAME=lo", "GLOO_SOCKET_IFNAME=lo"]
    script = [sys.executable, str(HERE / "calls_torch.py"), *arguments]
    return [*common, *settings, PLAIT, "run", "-n", "2", "--", *script]


def ray(*arguments: str) -> Command:
    return [*WITHOUT_NETWORK, peers.python_with("ray"), str(HERE / "calls_ray.py"), *arguments]


def calls(launches: int) -> None:
    one_host = {
        "Plait": through_rpc(["PLAIT_AS_RPC=1"], "16"),
        "torch RPC": through_rpc([], "16"),
        "torch RPC, 2 threads": through_rpc([], "2"),
        "Ray": ray(),
    }
    over_tcp = {
        "Plait": through_rpc(["PLAIT_AS_RPC=1", "PLAIT_TRANSPORT=tcp"], "16"),
        "torch RPC, multiplexed": through_rpc([], "16", "uv", "mpt_uv"),
        "torch RPC, 2 threads, one socket": through_rpc([], "2", "uv", "basic"),
        "Ray, two nodes": ray("far"),
    }
    for title, contenders in (("Python calls", one_host), ("the same over TCP", over_tcp)):
        print_times(f"{title} (µs)", [*NAMES], by_turns(title, contenders, launches))
