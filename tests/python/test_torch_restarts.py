"""Joining again, through a store that earlier groups have used."""

import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import plait
from jobs import succeed, wait_until


def add_up():
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == dist.get_world_size()


def test_lives_with_other_members_counts_and_ends_share_a_store():
    def body():
        own, store = int(os.environ["RANK"]), dist.FileStore("store", 99)
        if own < 2:  # Each leaves a start-up that has failed.
            wait_until(lambda: own == 0 or os.path.exists("0"))
            with pytest.raises(plait.DeadlineError, match="did not join"):
                dist.init_process_group("plait", None, timedelta(seconds=0.1), 3, own, store)
            os.mkdir(str(own))
        wait_until(lambda: os.path.exists("1"))
        for life, members in enumerate([[0, 1, 2], [2, 0], [1, 2, 0], [1, 0], [0, 2, 1]]):
            os.environ["TORCHELASTIC_RESTART_COUNT"] = str(own * life)
            if own not in members:
                wait_until(lambda life=life: os.path.exists(f"life{life}"))
                continue
            size, rank = len(members), members.index(own)
            dist.init_process_group("plait", store=store, world_size=size, rank=rank)
            add_up()
            os.makedirs(f"life{life}", exist_ok=True)
            dist.destroy_process_group()

    succeed(3, body)


def test_a_rank_may_come_back_before_rank_0_has_closed_its_store():
    def body():
        for _ in range(5):
            dist.init_process_group("plait")
            add_up()
            time.sleep(0.2 * (dist.get_rank() == 0))
            dist.destroy_process_group()

    succeed(3, body)


def test_a_rank_that_waits_with_an_earlier_rank_0_is_told():
    def body():
        store, rank = dist.FileStore("store", 99), int(os.environ["RANK"])
        if rank == 1:
            with pytest.raises(plait.PeerError, match="rank 0 has begun another start-up"):
                dist.init_process_group("plait", store=store, world_size=3, rank=1)
        elif rank == 2:  # The first life of rank 0, which ends once rank 1 is with it.

            def leave():
                wait_until(lambda: b"plait/card/1" in Path("store").read_bytes())
                os.execvp("mkdir", ["mkdir", "gone"])

            threading.Thread(target=leave).start()
            dist.init_process_group("plait", store=store, world_size=3, rank=0)
        wait_until(lambda: os.path.exists("gone"))
        dist.init_process_group("plait", store=store, world_size=2, rank=rank)
        add_up()

    succeed(3, body)
