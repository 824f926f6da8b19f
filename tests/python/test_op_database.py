"""A sample of op_database.py."""

import pytest

import plait.torch
from op_database import ENTRIES, REFUSED, name_of, verdict

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def device():
    with plait.local_cluster(worker=1):
        yield plait.torch.device("/job:worker")


def test_every_fifth_entry_agrees(device):
    verdicts = {name_of(it): verdict(it, device, samples=3) for it in ENTRIES[::5]}
    assert len(verdicts) > 100
    assert not {n: v for n, v in verdicts.items() if v[0] != "agrees" and n not in REFUSED}


def test_no_partitioned_module_is_wrong(device):
    verdicts = {name_of(it): verdict(it, device, 1, partitioned=True) for it in ENTRIES[2::12]}
    assert not {name: why for name, (word, why) in verdicts.items() if word == "wrong"}
    assert sum(word == "agrees" for word, _ in verdicts.values()) > 0.8 * len(verdicts)


def test_the_exceptions_are_refused_with_a_reason(device):
    assert len(REFUSED) < 0.05 * len(ENTRIES)
    for entry in (it for it in ENTRIES if name_of(it) in REFUSED):
        word, why = verdict(entry, device)
        assert word == "refused"
        assert "sparse" in why.lower(), name_of(entry)
