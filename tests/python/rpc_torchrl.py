"""TorchRL's RPC collector, unchanged, on PyTorch's RPC and on Plait. `./dev test rpc` runs it."""

import socket
import sys

import pytest

from jobs import run

PROGRAM = """
import sys
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors.distributed import RPCCollector
from torchrl.envs import PendulumEnv

def make_env():
    return PendulumEnv(seed=0)

class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor([0.25]))

    def forward(self, angle):
        return 0 * angle.unsqueeze(-1) + self.bias

if __name__ == "__main__":
    policy = TensorDictModule(layer := Constant(), ["th"], ["action"])
    collector = RPCCollector(
        [make_env] * 2, policy, frames_per_batch=40, total_frames=200, launcher="mp",
        sync=sys.argv[1] == "sync", tcp_port=sys.argv[2],
    )
    frames, actions = 0, set()
    for batch in collector:
        frames += batch.numel()
        actions |= set(batch["action"].flatten().tolist())
        with torch.no_grad():
            layer.bias.fill_(0.5)
        collector.update_policy_weights_()
    collector.shutdown()
    print("result", torch.distributed.rpc.__name__, frames, sorted(actions))
"""


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(("setting", "module"), [("0", "torch.distributed"), ("1", "plait.torch")])
def test_the_collector_collects_and_updates_its_policy(tmp_path, mode, setting, module):
    (script := tmp_path / "collect.py").write_text(PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
    outcome = run(sys.executable, script, mode, port, env={"PLAIT_AS_RPC": setting, **loopback})
    assert f"result {module}.rpc 200 [0.25, 0.5]" in outcome.out, outcome
    assert outcome.code == 0
