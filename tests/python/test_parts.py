"""The calls with a part for each rank, transfers and splitting, from Python."""

import numpy as np
import pytest

import plait
from jobs import succeed


def test_even_and_uneven_parts(link):
    def body():
        with plait.init() as world:
            rank, rows = world.rank, [2, 0, 4]
            whole = np.arange(12).reshape(6, 2)
            for splits in (None, rows):
                own = np.split(whole, np.cumsum(splits)[:-1] if splits else 3)[rank]
                assert np.array_equal(world.reduce_scatter(whole, splits=splits), 3 * own)
                assert np.array_equal(world.scatter(whole * rank, 1, splits=splits), own)
                assert np.array_equal(world.all_gather(own, splits=splits), whole)
                gathered = world.gather(own, 2, splits=splits, wait=False).wait()
                assert np.array_equal(gathered, whole) if rank == 2 else gathered is None
                swapped = world.all_to_all(
                    whole + rank, splits=splits, out_splits=splits and [len(own)] * 3
                )
                assert np.array_equal(swapped, np.concatenate([own, own + 1, own + 2]))
            parts = [np.empty(count, "M8[s]") for count in rows]
            world.all_gather(np.full(rows[rank], rank, "M8[s]"), out=parts)
            assert [part.astype(int).tolist() for part in parts] == [[0, 0], [], [2] * 4]
            assert world.reduce(np.array(rank + 1), 1, "prod") == (6 if rank == 1 else rank + 1)
            for splits in ([1, 1, 1], [7, -1, 0], [6], "abc", [2.0, 2, 2]):
                with pytest.raises(plait.ArgumentError, match=r"splits|negative"):
                    world.reduce_scatter(whole, splits=splits)
            with pytest.raises(plait.ArgumentError, match="4 rows do not make 3 equal parts"):
                world.all_to_all(np.ones((4, 3)))
            world.barrier()

    succeed(3, body, env=link)


def test_transfers_inside_split_groups():
    def body():
        with plait.init() as world, world.split(color=world.rank % 2) as column:
            assert (column.rank, column.size) == (world.rank // 2, 2)
            assert (world.split(0 if world.rank == 3 else None) is None) == (world.rank != 3)
            x = np.empty(100_000, int)
            receive = column.recv(x, tag=4, wait=False)
            column.send(np.full(100_000, world.rank), to=1 - column.rank, tag=4)
            assert receive.wait() == 1 - column.rank
            assert (x == (world.rank + 2) % 4).all()

    succeed(4, body)
