"""A wheel with prebuilt parts, in an image that cannot compile. `./dev wheel` runs these."""

import sys

import pytest
import torch
import torch.distributed as dist

import plait.torch
from jobs import PLAIT, run, succeed


@pytest.fixture
def bare(tmp_path):
    """There is no compiler and no home. Nothing may be left in the temporary folder."""
    yield {
        "PATH": str(tmp_path),
        "CXX": "",
        "HOME": "/dev/null",
        "XDG_CACHE_HOME": "",
        "PLAIT_CACHE": "",
        "TMPDIR": str(tmp_path),
    }
    assert not list(tmp_path.glob("plait*"))


def test_the_backend_works_at_once(bare):
    def body():
        dist.init_process_group("plait")
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == 2

    assert [outcome.err for outcome in succeed(2, body, env=bare)] == ["", ""]


def test_remote_tensors_work_at_once_or_name_the_release_that_they_need(bare):
    def body():
        with plait.local_cluster(worker=1):
            if torch.__version__ < "2.13":
                with pytest.raises(plait.Error, match=r"PyTorch 2\.13 or later for remote tensors"):
                    plait.torch.device("/task:0")
            else:
                assert torch.ones(3, device=plait.torch.device("/task:0")).sum().item() == 3

    assert succeed(1, body, env=bare)[0].err == ""


def test_the_doctor_is_content(bare):
    outcome = run(PLAIT, "doctor", "--build", env=bare)
    assert outcome.code == 0, outcome.out
    assert "it came with the wheel" in outcome.out


def test_an_unknown_release_is_told_the_known_ones(tmp_path):
    code = "import torch, plait.torch; torch.__version__ = '2.99.0'; plait.torch.build_adapter()"
    outcome = run(sys.executable, "-I", "-c", code, env={"PATH": "", "PLAIT_CACHE": str(tmp_path)})
    known = outcome.err.partition("It needs none for PyTorch's own builds of")[2]
    assert torch.__version__.partition("+")[0] in known
