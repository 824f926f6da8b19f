"""What calls_torch.py and calls_ray.py measure, between two processes.

- A call adds two numbers. The asynchronous ones are made in bursts, and then all awaited.
- The large call sends 64 MiB, and gets its last element back.
- The pass has a Linear(WIDTH, WIDTH) on each side, BATCH rows, and the loss on the caller.
"""

BURST = 1000
WIDTH = 16
BATCH = 8
NAMES = ("a call", "one of many", "64 MiB", "forward and backward")
# The sum of the first layer's gradient, if all weights and inputs are 1.
GRADIENT = BATCH * WIDTH**3
