"""A tiny job on each training framework, selected as the manual says, with Gloo as the control.

`./dev test frameworks` runs these in an environment that has the frameworks. Each job runs in a
network namespace, since some of them look for a network by themselves.
"""

import copy
import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from jobs import ROOT, succeed


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))


def samples():
    return torch.randn(32, 4, generator=torch.Generator().manual_seed(1))


def own_batches(rank):
    return samples().chunk(2)[rank].split(4)


def loss_of(model, x):
    return (model(x) - x).square().mean()


def result(tensors, group=None):
    backend = (group or dist.group.WORLD)._get_backend(torch.device("cpu")).name()
    return {"backend": backend, "weights": torch.cat([x.flatten() for x in tensors]).tolist()}


def report(found):
    print("result", json.dumps(found), flush=True)


def trainer(backend):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x):
            return {"loss": loss_of(self.network, x)}

    arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", learning_rate=0.05)
    Trainer(model := Model(), arguments, train_dataset=[{"x": x} for x in samples()]).train()
    report(result(model.parameters()))


def accelerate(backend):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    loader = torch.utils.data.DataLoader(samples(), batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x in loader:
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, x))
        optimizer.step()
    report(result(model.parameters()))


def lightning(backend):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, x):
            self.log("loss", loss := loss_of(self.network, x), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    strategy = DDPStrategy(process_group_backend=backend)
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, logger=False)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(samples(), batch_size=4))
    report(result(model.parameters()))


def deepspeed(backend):
    import deepspeed

    deepspeed.init_distributed(dist_backend=backend)
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.05)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for x in own_batches(dist.get_rank()):
        engine.backward(loss_of(engine, x))
        engine.step()
    report(result(model.parameters()))


def ray_train(backend):
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer, prepare_model

    file = os.path.abspath("result")

    def train():
        model = prepare_model(network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in own_batches(dist.get_rank()):
            optimizer.zero_grad()
            loss_of(model, x).backward()
            optimizer.step()
        if dist.get_rank() == 0:
            torch.save(result(model.parameters()), file)

    os.environ["PYTHONPATH"] = str(ROOT / "tests/python")  # Its workers import this module.
    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="192.0.2.1")
    TorchTrainer(
        train,
        torch_config=TorchConfig(backend=backend),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=os.getcwd()),
    ).fit()
    report(torch.load(file))


def torchft_as_gloo(backend):
    torchft(backend, by_setting=True)


def torchft(backend, by_setting=False):
    import torchft
    from torchft.coordination import LighthouseServer

    replica = int(os.environ["RANK"])
    if replica == 0:
        lighthouse = LighthouseServer(bind="[::]:29510", min_replicas=2)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    model, group = network(), torchft.ProcessGroupGloo()
    if backend == "plait" and not by_setting:
        from plait.torch.torchft import ProcessGroupPlait

        group = ProcessGroupPlait()
    manager = torchft.Manager(
        group,
        model.load_state_dict,
        lambda: copy.deepcopy(model.state_dict()),
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr="http://127.0.0.1:29510",
        replica_id=f"replica{replica}",
    )
    wrapped = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), 0.1))
    for x in own_batches(replica):
        optimizer.zero_grad()
        loss_of(wrapped, x).backward()
        optimizer.step()
    assert manager.current_step() == 4
    report(result(model.parameters(), group.parent))
    group.parent.barrier().wait()
    manager.shutdown(wait=False)
    if replica == 0:
        lighthouse.shutdown()


def torchrec(backend):
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
    from torchrec.distributed.planner.types import ParameterConstraints

    dist.init_process_group(backend)
    torch.manual_seed(rank := dist.get_rank())
    names = ["users", "films"]
    tables = [torchrec.EmbeddingBagConfig(50, 8, name, feature_names=[name]) for name in names]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": 0.1})
    whole_tables = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in names}
    planner = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=whole_tables)
    plan = planner.collective_plan(bags, pg=dist.group.WORLD)
    model = DistributedModelParallel(bags, plan=plan)
    for _ in range(4):
        ids = torchrec.KeyedJaggedTensor(
            names, torch.randint(50, (16,)), lengths=torch.full((8,), 2)
        )
        model(ids).values().square().sum().backward()
    gathered = [torch.zeros(50, 8) for _ in names]
    for table, whole in zip(model.state_dict().values(), gathered, strict=True):
        table.gather(0, whole if rank == 0 else None)
    report(result(gathered))


SAYS_ONLY_GLOO = [trainer, accelerate, torchft_as_gloo]


@pytest.mark.parametrize(
    "job", [*SAYS_ONLY_GLOO, lightning, deepspeed, ray_train, torchft, torchrec]
)
def test_it_trains_as_on_gloo(job, hosts):
    def prefix(rank):
        own = [f"LOCAL_RANK={rank}", "LOCAL_WORLD_SIZE=2", "TORCHELASTIC_RUN_ID=job"]
        return [*hosts.enter(0, table="192.0.2.1 host0"), "env", *own]

    def run_on(backend):
        as_gloo = backend == "plait" and job in SAYS_ONLY_GLOO
        env = {"PLAIT_AS_GLOO": str(int(as_gloo)), "RAY_AUTH_TOKEN": "secret"}
        first = succeed(1 if job is ray_train else 2, job, backend, env=env, prefix=prefix)[0]
        found = json.loads(first.out.rpartition("result ")[2].splitlines()[0])
        assert found["backend"] == backend
        return torch.tensor(found["weights"])

    control = run_on("gloo")
    assert control.tolist() != torch.cat([x.flatten() for x in network().parameters()]).tolist()
    torch.testing.assert_close(run_on("plait"), control)
