"""The examples, run as their own first lines say."""

import re
import runpy
import sys

from jobs import PLAIT, ROOT, run, succeed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def example(name, *arguments, flags=(), ranks=2):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return run(PLAIT, "run", "-n", ranks, *flags, "--", *command, env=LOOPBACK)


def figures(outcome):
    assert outcome.code == 0, outcome.err
    return [float(x) for x in re.findall(r"(?:loss|accuracy) ([\d.]+)", outcome.out)]


def test_the_demo_learns_as_with_gloo_under_either_launcher():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1", ROOT / "examples/train_digits.py"]
    own = figures(run(*torchrun, "plait", "--epochs", 4))
    assert own == figures(example("train_digits.py", "gloo", "--epochs", 4))
    assert own[-1] > 90


def test_the_demo_trains_with_its_buckets_in_mapped_memory():
    def body():
        from torch.nn import parallel

        from test_torch_buckets import watching

        class Watched(parallel.DistributedDataParallel):
            def __init__(self, network):
                super().__init__(network)
                self.register_comm_hook(None, watching(mapped))

        mapped, parallel.DistributedDataParallel = [], Watched
        runpy.run_path(str(ROOT / "examples/train_digits.py"))["train"]("plait", 1)
        assert len(mapped) > 20
        assert all(mapped)

    succeed(2, body)


def test_an_accelerate_script_gets_plait_unchanged():
    replaced = example("accelerate_digits.py", flags=["--as-gloo"])
    assert replaced.err.count('the backend "gloo" is Plait') == 1
    # Gloo's threads abort if they drop a tensor as Python shuts down, so the control skips that.
    abrupt = "import os, runpy, sys; runpy.run_path(sys.argv[1])['main'](); os._exit(0)"
    on_gloo = [sys.executable, "-u", "-c", abrupt, ROOT / "examples/accelerate_digits.py"]
    assert figures(replaced) == figures(run(PLAIT, "run", "-n", 2, "--", *on_gloo, env=LOOPBACK))
    assert figures(replaced)[-1] > 90


def test_a_split_language_model_writes_what_one_process_does():
    outcome = example("generate_text.py", "plait", "--tokens", 10)
    assert outcome.code == 0, outcome.err
    assert "the same text as one process" in outcome.out


def test_training_loses_a_rank_and_gets_it_back():
    outcome = example("survive_a_loss.py", flags=["--respawn"], ranks=3)
    assert re.search(r"going on with 2 of 3 ranks, after: .*rank 0 \(host", outcome.err), (
        outcome.err
    )
    assert re.search(r"plait run: rank 0 .* signal 9 \(Killed\); starting it again", outcome.err)
    accuracy = re.search(r"finished on 3 ranks, with test accuracy ([\d.]+)", outcome.out)
    assert (outcome.code, float(accuracy[1]) > 90) == (0, True)


def test_the_recommender_loses_a_server_and_learns_as_in_one_process():
    outcome = run(sys.executable, ROOT / "examples/recommender.py", 120)
    aucs = [float(auc) for auc in re.findall(r"AUC ([\d.]+)", outcome.out)]
    assert (outcome.code, len(aucs)) == (0, 2), outcome.out + outcome.err
    assert aucs[0] > 0.75
    assert abs(aucs[0] - aucs[1]) < 0.001
    assert re.search(r"/job:ps/task:1.*restored step \d+0", outcome.out, re.DOTALL)
