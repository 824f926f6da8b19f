"""One launch of all-reduce among workers' devices, timed by their client: WORKERS SIZE..."""

import sys

import numpy as np

import plait
from remote_work import measure


def main() -> None:
    workers, *sizes = map(int, sys.argv[1:])
    with plait.local_cluster(worker=workers) as cluster:
        for size in sizes:
            ones = plait.tensor(np.ones(size // 4, "float32"))
            members = [ones.to(device) for device in cluster.devices]

            def all_reduce(members: list[plait.Handle] = members) -> plait.Handle:
                results = plait.ops.all_reduce(members)
                for result in results:
                    result.wait()
                return results[-1][-1]  # type: ignore[no-any-return]

            measure("all_reduce", all_reduce, workers, 1)


if __name__ == "__main__":
    main()
