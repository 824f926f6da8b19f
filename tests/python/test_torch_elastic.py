"""PyTorch jobs whose ranks die and return."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import plait.torch
from jobs import PLAIT, die, launch, run, script_for, succeed, wait_until


def respawning(tmp_path, ranks, body, *flags):
    (script := tmp_path / "rank.py").write_text(script_for(body))
    outcome = run(
        PLAIT, "run", "-n", ranks, "--respawn", *flags, "--", sys.executable, script, cwd=tmp_path
    )
    assert outcome.code == 0, outcome.out + outcome.err
    return outcome


def once(name):
    """In the whole job."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def trainee(seed=0):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    return network, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def loss_at(model, step, rank=0, size=1):
    x = torch.randn(12, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return (model(x.chunk(size)[rank]) - 1).square().mean()


def test_a_job_with_deaths_at_every_point_of_a_step_trains_as_one_process(tmp_path):
    def body():
        # Only rank 0 of the founders has the right weights.
        network, optimizer, scheduler = trainee(
            int(os.environ["RANK"]) + 9 * int(os.environ["PLAIT_RESPAWNED"])
        )
        dist.init_process_group("gloo")
        model = plait.torch.Elastic(network, find_unused_parameters=True)
        points, steps = ["forward", "between", "own call", "end"], 400

        def reach(point):
            due = step >= 100 * points.index(point) and dist.get_world_size() == 3
            if due and dist.get_rank() == 0 and once(point):
                die()

        for step in model.steps(steps, optimizer, scheduler):
            place = dist.get_rank(), dist.get_world_size()
            if step % 2 == 0:  # Gradients add up over two steps.
                optimizer.zero_grad()
                with model.no_sync():
                    loss_at(model, step, *place).backward()
                reach("between") if step else None
                continue
            reach("forward") if step > 1 else None
            (loss := loss_at(model, step, *place)).backward()
            optimizer.step()
            reach("own call")
            with model.attempt():
                dist.all_reduce(loss.detach())
            scheduler.step()
            reach("end")
            if place[1] < 3:
                time.sleep(0.5)

        assert all(Path(point).exists() for point in points)
        alone, optimizer, scheduler = trainee()
        for step in range(0, steps, 2):
            optimizer.zero_grad()
            (loss_at(alone, step) + loss_at(alone, step + 1)).backward()
            optimizer.step()
            scheduler.step()
        torch.testing.assert_close(network.state_dict(), alone.state_dict(), rtol=0, atol=1e-9)
        dist.barrier(dist.new_group([0, 1, 2]))
        dist.distributed_c10d._get_default_store().set("it", "works")

    assert respawning(tmp_path, 3, body, "--as-gloo").err.count("going on with 2 of 3 ranks") == 4


def test_each_sample_counts_once_in_each_epoch_while_ranks_come_and_go(tmp_path):
    def body():
        seen = nn.Embedding(180, 1, _weight=torch.zeros(180, 1))
        optimizer = torch.optim.SGD(seen.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 4)
        dist.init_process_group("plait")
        model = plait.torch.Elastic(seen)
        loader = DataLoader(range(180), 2, sampler=DistributedSampler(range(180), drop_last=True))
        for epoch in model.epochs(4, optimizer, scheduler):
            loader.sampler.set_epoch(epoch)
            plain, whole = list(loader), not plait.torch.newcomers() and epoch == 0
            for batch in model.batches(loader):
                with model.attempt():
                    dist.all_gather_object(numbers := [0] * dist.get_world_size(), model.batch)
                    assert set(numbers) == {model.batch}
                number = model.batch
                assert not whole or batch.equal(plain[number])
                if epoch == 1 and number == 5 and dist.get_rank() == 1 and once("death"):
                    die()
                optimizer.zero_grad()
                (-dist.get_world_size() * model(batch).sum()).backward()
                optimizer.step()
                if dist.get_world_size() < 3:
                    time.sleep(0.3)
            scheduler.step()
        assert dist.get_world_size() == 3
        for epoch in range(4):
            counts = seen.weight.round().long() // 4**epoch % 4
            assert (counts.max(), counts.sum() >= 178) == (1, True)  # drop_last may leave two.

    respawning(tmp_path, 3, body)


def test_the_digits_end_alike_on_all_ranks_after_drawn_kills():
    import elastic  # The ranks of the other tests lack that folder.

    record = elastic.train("plait", 4, fewest=3)
    assert len(record.kills) == 4
    assert [end["accuracy"] > 90 for end in record.ends] == [True] * 4
    assert len({end["state"] for end in record.ends}) == 1


def test_a_process_group_grows_by_hand():
    def body():
        if os.environ["RANK"] == "2":
            wait_until(Path("address").exists)
            assert plait.torch.join(Path("address").read_text()) is dist.group.WORLD
        else:
            dist.init_process_group(
                "plait", f"file://{Path.cwd()}/store", rank=int(os.environ["RANK"]), world_size=2
            )
            assert plait.torch.grow() is dist.group.WORLD
            if dist.get_rank() == 1:
                Path("draft").write_text(plait.torch.address())
                Path("draft").rename("address")
            while plait.torch.grow().size() < 3:
                time.sleep(0.01)
        assert (plait.torch.newcomers(), dist.get_rank()) == ([2], int(os.environ["RANK"]))
        dist.barrier(dist.new_group(backend="gloo"))  # It needs a store that all share.
        if dist.get_rank() == 0:
            die()
        assert plait.torch.shrink().size() == 2
        dist.barrier(dist.new_group(backend="gloo"))

    succeed(3, body, env={"GLOO_SOCKET_IFNAME": "lo"}, wait_for=[1, 2])


def test_what_would_train_apart_or_for_ever_is_refused():
    def body():
        dist.init_process_group("plait")
        network, optimizer, _ = trainee()
        model, plain = plait.torch.Elastic(network), torch.autograd.backward
        with pytest.raises(plait.ArgumentError, match="trains only inside"):
            loss_at(model, 0)
        with torch.no_grad():
            loss_at(model, 0)
        with pytest.raises(plait.ArgumentError, match="pass the optimizer"):
            next(model.steps(1))
        for _ in model.epochs(1, optimizer):
            with pytest.raises(plait.ArgumentError, match="DistributedSampler"):
                next(model.batches(DataLoader(range(4))))
        for _ in model.steps(1, optimizer):
            with pytest.raises(plait.ArgumentError, match="closure"):
                optimizer.step(lambda: 0)
            with pytest.raises(RuntimeError, match="does not require grad"):
                torch.ones(()).backward()
        assert torch.autograd.backward is plain

        def disagree():
            for _ in model.epochs(2, optimizer):
                for step in model.steps(5):
                    loss_at(model, step).backward()
                    optimizer.step()
                    if step == dist.get_rank():
                        break

        with pytest.raises(plait.MismatchError, match=r"(?s)disagree.*`batch` or `updates`"):
            disagree()

    succeed(2, body)


def test_a_step_that_only_some_ranks_have_applied_is_applied_on_all():
    def body():
        network, optimizer, scheduler = trainee()
        dist.init_process_group("plait")
        model, steps = plait.torch.Elastic(network), []

        def average(_, bucket):
            dist.all_reduce(gradients := bucket.buffer().div_(2))
            if steps[-1] == 3 and dist.get_rank() == 0 and once("failure"):
                wait_until(Path("applied").exists)
                dist.group.WORLD.abort()
                dist.barrier()
            (future := torch.futures.Future()).set_result(gradients)
            return future

        model.register_comm_hook(None, average)
        for step in model.steps(6, optimizer, scheduler):
            steps.append(step)
            optimizer.zero_grad()
            loss_at(model, step, dist.get_rank(), 2).backward()
            optimizer.step()
            scheduler.step()
            if step == 3 and dist.get_rank() == 1:
                Path("applied").touch()
        assert (steps, Path("failure").exists()) == (list(range(6)), True)
        alone, optimizer, scheduler = trainee()
        for step in steps:
            optimizer.zero_grad()
            loss_at(alone, step).backward()
            optimizer.step()
            scheduler.step()
        torch.testing.assert_close(network.state_dict(), alone.state_dict(), rtol=0, atol=1e-9)

    succeed(2, body)


def test_an_evaluation_that_loses_a_rank_comes_again():
    def body():
        network, optimizer, _ = trainee()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        dist.init_process_group("plait")
        model, saved = plait.torch.Elastic(network), []
        for epoch in model.epochs(3, optimizer, plateau):
            for step in model.steps(5):
                optimizer.zero_grad()
                loss_at(model, step).backward()
                optimizer.step()
                if model.batch == 2:
                    break
            if epoch == 1 and os.environ["RANK"] == "0":
                die()
            error = torch.tensor(9.0 - epoch if dist.get_rank() == 0 else 99.0)
            with model.attempt():
                dist.broadcast(error, 0)
            plateau.step(error)
            saved += [epoch] * (dist.get_rank() == 0)
        assert (model.updates, optimizer.param_groups[0]["lr"], plateau.best) == (9, 0.01, 7)
        assert saved == ([1, 2] if os.environ["RANK"] == "1" else [])

    succeed(3, body, wait_for=[1, 2])


@pytest.mark.parametrize("all_break", [True, False])
def test_a_break_in_a_step_that_fails_leaves_a_whole_group_or_an_error(all_break):
    def body(all_break):
        network, optimizer, _ = trainee()
        dist.init_process_group("plait")
        model, rank = plait.torch.Elastic(network), dist.get_rank()
        for step in model.steps(9, optimizer):
            if step == 2 and rank == 0:
                die()
            loss_at(model, step).backward()
            optimizer.step()
            if step == 2 and (all_break or rank == 1):
                break
        print(dist.get_rank(), dist.get_world_size())

    first, second = launch(3, body, all_break, wait_for=[1, 2])
    assert (first.out, second.out) == ("0 2\n", "1 2\n" * all_break), first.err + second.err
    assert all_break or "MismatchError: rank 0 has broken out of the loop" in second.err


def test_after_an_epoch_all_ranks_have_the_buffers_of_rank_0():
    def body():
        network = nn.BatchNorm1d(1, momentum=1)
        dist.init_process_group("plait")
        model = plait.torch.Elastic(network)
        for _ in model.epochs(1, optimizer := torch.optim.SGD(network.parameters())):
            for _ in model.steps(1):
                model(torch.full((2, 1), 5.0 + dist.get_rank())).sum().backward()
                optimizer.step()
            assert network.running_mean == 5

    succeed(2, body)
