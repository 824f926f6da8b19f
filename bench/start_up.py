"""One rank of the measurement of start-up. Rank 0 prints the figure."""

import json
import sys
import time

import torch
import torch.distributed as dist


def main() -> None:
    began = time.perf_counter()
    dist.init_process_group(sys.argv[1])
    dist.all_reduce(x := torch.ones(1))
    if x.item() != dist.get_world_size():
        raise SystemExit("a wrong sum")
    dist.all_reduce(seconds := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MIN)
    if dist.get_rank() == 0:
        print(json.dumps({"figures": [1e3 * seconds.item()]}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
