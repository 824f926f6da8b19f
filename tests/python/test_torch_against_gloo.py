"""Drawn programs, run on Gloo and on Plait. DRAWN_PROGRAMS=500 makes it a long search."""

import os
import warnings

import pytest
import torch.distributed as dist

from drawn_programs import LONG, run_program
from jobs import succeed

PROGRAMS = int(os.environ.get("DRAWN_PROGRAMS", "4"))
AT_A_TIME = 25


def records_on(backend, seed):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, f"file://{os.getcwd()}/{backend}{seed}", LONG, size, rank)
    records = run_program(seed, 60)
    dist.destroy_process_group()
    return records


def difference(gloo, own):
    """Plait may refuse only what Gloo does not get right, and must never be wrong."""
    gloo_is_right = gloo.error is None and gloo.right and gloo.shown is not False
    if own.error is not None:
        return f"it refuses: {own.error}" if gloo_is_right else None
    if not own.right or own.shown is False:
        return "its result is wrong"
    if gloo_is_right and own.shown != gloo.shown:
        return f"it gives {own.shown}, and Gloo {gloo.shown}"
    return None


@pytest.mark.parametrize("first", range(0, PROGRAMS, AT_A_TIME))
def test_plait_is_right_wherever_gloo_is(link, first):
    def body(seeds):
        warnings.simplefilter("ignore", FutureWarning)
        faults, compared = [], 0
        for seed in seeds:
            for gloo, own in zip(records_on("gloo", seed), records_on("plait", seed), strict=True):
                compared += gloo.error is None and gloo.right
                if fault := difference(gloo, own):
                    faults.append(f"{own.step}: {fault}")
        assert not faults, "\n".join(faults)
        assert compared > 15 * len(seeds)

    over_tcp = link["PLAIT_TRANSPORT"] == "tcp"
    seeds = [2 * number + over_tcp for number in range(first, min(first + AT_A_TIME, PROGRAMS))]
    succeed(3, body, seeds, env={**link, "GLOO_SOCKET_IFNAME": "lo"})
