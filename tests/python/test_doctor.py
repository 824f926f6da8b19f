"""`plait doctor`."""

import re

import torch

import plait
from jobs import PLAIT, run


def examine(*settings, flags=()):
    outcome = run("env", *settings, PLAIT, "doctor", *flags)
    rows = re.findall(r"^(\S.{11}) (\w+) +(.*(?:\n {21}.*)*)", outcome.out, re.MULTILINE)
    return outcome.code, {topic.strip(): (verdict, text) for topic, verdict, text in rows}


def test_a_sound_host_passes():
    code, found = examine(flags=["--build"])
    assert code == 0, found
    assert found["version"] == ("ok", plait.__version__)
    assert found["PyTorch"][1].startswith(torch.__version__)
    for topic in ("SIMD", "cores", "shm link", "tcp link", "adapter", "remote", "kernels"):
        assert found[topic][0] == "ok"
    assert "1048576 bytes in" in found["tcp link"][1]
    assert found["CUDA"][0] == "absent"
    assert "UCX" in found


def test_what_is_wrong_comes_with_its_remedy(tmp_path):
    code, found = examine("PLAIT_TRANSPORT=udp", f"PLAIT_CACHE={tmp_path}", "CXX=no-such-compiler")
    assert code == 1
    assert found["settings"][0] == found["adapter"][0] == "FAILED"
    assert "auto, shm, tcp, ucx" in found["settings"][1]
    assert "apt-get install g++" in found["adapter"][1]


def test_a_self_test_that_fails_says_so(tmp_path):
    code, found = examine("PLAIT_PORTS=50999", f"PLAIT_CACHE={tmp_path}")
    assert code == 1
    assert (found["shm link"][0], found["tcp link"][0]) == ("ok", "FAILED")
    assert "no port of PLAIT_PORTS" in found["tcp link"][1]
    assert "plait doctor --build" in found["adapter"][1]
