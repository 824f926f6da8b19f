"""Random programs of torch.distributed calls, and what each of their steps must give.

Every rank draws the same program, and so knows the others' data. All go through its steps in one
order, so it cannot deadlock. The numbers are small and whole, so any order of adding is exact.
"""

import functools
import math
import random
import time
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from jobs import PATIENCE

LONG, SHORT = timedelta(seconds=PATIENCE), timedelta(seconds=0.1)
REALS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
WHOLES = [torch.int8, torch.uint8, torch.int32, torch.int64]
SHAPES = [(), (1,), (0,), (7,), (3, 0), (4, 5), (2, 3, 4), (9001,), (70, 1001)]
FOLDS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum}
FOLDS |= {"MAX": torch.maximum, "BAND": torch.bitwise_and, "BOR": torch.bitwise_or}
FOLDS |= {"BXOR": torch.bitwise_xor}
MODES = ["blocking", "blocking", "wait", "wait with a timeout", "poll", "future", "callback"]


@dataclass
class Record:
    """What one rank saw of one step."""

    step: str
    error: str | None = None
    right: bool = True
    shown: object = None  # What the call gave besides its tensors.


@dataclass
class Step:
    """One rank's view of a step. A rank is a number in the step's group."""

    seed: int
    group: object
    members: list
    rank: int
    outputs: list = field(default_factory=list)

    def __post_init__(self):
        self.draw = draw = random.Random(self.seed)
        self.size = len(self.members)
        self.root = draw.randrange(self.size)
        self.dtype = draw.choice([*REALS, *WHOLES, torch.bool, torch.complex64])
        self.shape = draw.choice(SHAPES)
        self.layout = draw.choice(["plain", "plain", "offset", "transposed", "strided"])
        self.mode = draw.choice(MODES)
        ops = ["SUM", "PRODUCT", "MIN", "MAX"]
        ops += ["AVG"] if self.dtype in REALS else ["BAND", "BOR", "BXOR"]
        self.op = draw.choice(["SUM", "AVG"] if self.dtype.is_complex else ops)
        self.how = {"group": self.group, "async_op": self.mode != "blocking"}
        self.reducing = {"op": getattr(dist.ReduceOp, self.op), **self.how}
        self.ranks = range(self.size)

    def __str__(self):
        about = self.members, self.dtype, self.shape, self.layout, self.mode, self.op, self.root
        return ", ".join(map(str, about))

    def data(self, rank, part=0, shape=None):
        random = torch.Generator().manual_seed(hash((self.seed, rank, part)) % 2**63)
        numbers = torch.randint(3, self.shape if shape is None else shape, generator=random)
        return (numbers * (self.size if self.op == "AVG" else 1)).to(self.dtype)

    def reduced(self, part=0):
        total = functools.reduce(FOLDS[self.op], [self.data(r, part) for r in self.ranks])
        return total / self.size if self.op == "AVG" else total

    def view(self, memory, shape):
        count = math.prod(shape)
        if self.layout == "transposed":
            return memory[:count].view(shape[::-1]).permute([*range(len(shape))][::-1])
        start, stride = {"plain": (0, 1), "offset": (3, 1), "strided": (1, 2)}[self.layout]
        return memory[start::stride][:count].view(shape)

    def tensor(self, before, after=None):
        """A tensor in the step's layout, which must end as `after` with nothing changed around."""
        memory, expected = torch.ones(2, 2 * before.numel() + 4).to(self.dtype).unbind()
        self.view(expected, before.shape).copy_(before if after is None else after)
        self.outputs.append((memory, expected))
        return self.view(memory, before.shape).copy_(before)

    def own(self, part=0, after=None):
        return self.tensor(self.data(self.rank, part), after)

    def out(self, after):
        return self.tensor(torch.zeros_like(after), after)

    def right(self):
        return all(torch.equal(memory, expected) for memory, expected in self.outputs)


def joined(parts):
    return torch.cat([torch.atleast_1d(part) for part in parts])


def all_reduce(s):
    return dist.all_reduce(s.own(after=s.reduced()), **s.reducing)


def all_reduce_coalesced(s):
    tensors = [s.own(part, s.reduced(part)) for part in range(3)]
    return dist.all_reduce_coalesced(tensors, **s.reducing)


def reduce(s):
    x = s.own(after=s.reduced())
    if s.rank != s.root:
        s.outputs.clear()  # Gloo leaves partial results there.
    return dist.reduce(x, s.members[s.root], **s.reducing)


def broadcast(s):
    return dist.broadcast(s.own(after=s.data(s.root)), s.members[s.root], **s.how)


def all_gather(s):
    return dist.all_gather([s.out(s.data(r)) for r in s.ranks], s.own(), **s.how)


def all_gather_into_tensor(s):
    out = s.out(joined(map(s.data, s.ranks)))
    return dist.all_gather_into_tensor(out, s.tensor(joined([s.data(s.rank)])), **s.how)


def gather(s):
    outs = [s.out(s.data(r)) for r in s.ranks] if s.rank == s.root else None
    return dist.gather(s.own(), outs, s.members[s.root], **s.how)


def scatter(s):
    parts = [s.own(r) for r in s.ranks] if s.rank == s.root else None
    return dist.scatter(s.out(s.data(s.root, s.rank)), parts, s.members[s.root], **s.how)


def reduce_scatter(s):
    return dist.reduce_scatter(s.out(s.reduced(s.rank)), [s.own(r) for r in s.ranks], **s.reducing)


def reduce_scatter_tensor(s):
    whole = s.tensor(joined(s.data(s.rank, r) for r in s.ranks))
    return dist.reduce_scatter_tensor(s.out(joined([s.reduced(s.rank)])), whole, **s.reducing)


def all_to_all(s):
    outs = [s.out(s.data(r, s.rank)) for r in s.ranks]
    return dist.all_to_all(outs, [s.own(r) for r in s.ranks], **s.how)


def all_to_all_single(s):
    # With fewer than two rows a tensor is contiguous in any layout. Gloo would refuse the layout on
    # the other ranks alone, and hang.
    rows = [[s.draw.randrange(4) + 2 * (source == to) for to in s.ranks] for source in s.ranks]

    def part(source, to):
        return s.data(source, to, (rows[source][to], *s.shape[1:]))

    out = s.out(torch.cat([part(r, s.rank) for r in s.ranks]))
    whole = s.tensor(torch.cat([part(s.rank, r) for r in s.ranks]))
    return dist.all_to_all_single(out, whole, [row[s.rank] for row in rows], rows[s.rank], **s.how)


def barrier(s):
    return dist.barrier(**s.how)


def objects(s):
    dist.all_gather_object(got := [None] * s.size, {"rank": "x" * s.rank}, s.group)
    dist.broadcast_object_list(more := [s.rank, None], s.members[s.root], s.group)
    dist.monitored_barrier(s.group, LONG)
    return [got, more]


def pair(s):
    """This rank's role in a transfer from the root, and the other rank."""
    s.mode = "wait" if s.mode in ("poll", "future", "callback") else s.mode  # Gloo has none.
    to = (s.root + 1 + s.draw.randrange(s.size - 1)) % s.size
    return {s.root: ("send", s.members[to]), to: ("recv", s.members[s.root])}.get(s.rank, ("", 0))


def transfer(s):
    role, other = pair(s)
    anonymous = s.draw.random() < 0.3 and 0 not in s.shape  # Gloo's sender would hang.
    tag = 2 + s.seed % 2**20 if anonymous else s.draw.randrange(2)
    if role == "send":
        return (dist.send if s.mode == "blocking" else dist.isend)(s.own(), other, s.group, tag)
    if role == "recv":
        receive = dist.recv if s.mode == "blocking" else dist.irecv
        return receive(s.out(s.data(s.root)), None if anonymous else other, s.group, tag)
    return None


def ring_of_transfers(s):
    before, after = (s.rank - 1) % s.size, (s.rank + 1) % s.size
    batch = [dist.P2POp(dist.isend, s.own(), s.members[after], s.group)]
    batch += [dist.P2POp(dist.irecv, s.out(s.data(before)), s.members[before], s.group)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def transfer_that_outlasts_the_timeout(s):
    role, other = pair(s)
    early = s.draw.choice(["send", "recv"])
    s.group.set_timeout(SHORT)
    try:
        time.sleep(0 if role == early else 3 * SHORT.total_seconds())
        if role == "send":
            dist.isend(s.own(), other, s.group).wait(LONG)
        if role == "recv":
            dist.irecv(s.out(s.data(s.root)), other, s.group).wait(LONG)
    finally:
        s.group.set_timeout(LONG)


def barrier_that_the_root_misses(s):
    # Older releases name such a group by how many each rank is in, and then hang with any backend.
    group = dist.new_group(s.members, LONG, use_local_synchronization=torch.__version__ >= "2.14")
    dist.barrier(s.group)
    group.set_timeout(SHORT)
    try:
        if s.rank != s.root:
            dist.barrier(group)
    except RuntimeError:
        return "it timed out"
    finally:
        dist.barrier(s.group)
        dist.destroy_process_group(group)
    return "it passed"


COLLECTIVES = [all_reduce, all_reduce, all_reduce_coalesced, reduce, broadcast, all_gather]
COLLECTIVES += [all_gather_into_tensor, gather, scatter, reduce_scatter, reduce_scatter_tensor]
COLLECTIVES += [all_to_all, all_to_all_single, barrier, objects]
TRANSFERS = [transfer] * 4 + [ring_of_transfers]
LATE = [transfer_that_outlasts_the_timeout, barrier_that_the_root_misses]


def finish(step, record, result):
    """Gives what ends the step, which for a call that is in flight may come much later."""
    if isinstance(result, dist.Work) and step.mode in ("future", "callback"):
        result = result.get_future()
    if isinstance(result, torch.Future) and step.mode == "callback":
        result = result.then(lambda done: (done.wait(), step.right())[1])

    def end():
        if isinstance(result, torch.Future):
            value = result.wait()
            record.shown = value if step.mode == "callback" else sum(map(torch.numel, value or []))
        elif isinstance(result, dist.Work):
            # Some of Gloo's calls never complete without a wait.
            polls = range(1000 if step.mode == "poll" else 0)
            record.right = not any(result.is_completed() for _ in polls) or step.right()
            record.shown = result.wait(*[LONG] * (step.mode == "wait with a timeout"))
        else:
            record.shown = result
        record.right &= step.right()

    return end


def attempt(record, action):
    try:
        return action()
    except (RuntimeError, ValueError, TypeError) as error:
        record.error = f"{type(error).__name__}: {error}"
        return None


def run_program(seed, steps):
    """Needs the default group. Gives this rank's records."""
    draw, size, me = random.Random(seed), dist.get_world_size(), dist.get_rank()
    groups = [(dist.group.WORLD, list(range(size)))]
    for _ in range(2):
        members = sorted(draw.sample(range(size), draw.randint(1, size)))
        groups.append((dist.new_group(members, LONG), members))
    records, in_flight = [], []
    for number in range(steps):
        group, members = draw.choice(groups)
        late = draw.random() < 0.02
        call = draw.choice(COLLECTIVES if len(members) == 1 else COLLECTIVES + TRANSFERS)
        if late:
            (group, members), call = groups[0], draw.choice(LATE)
        if late or draw.random() < 0.3:
            random.Random(number).shuffle(in_flight)
            while in_flight:
                attempt(*in_flight.pop())
        own_seed = draw.getrandbits(48)
        if me not in members:
            continue
        step = Step(own_seed, group, members, members.index(me))
        records.append(record := Record(f"step {number} of seed {seed}, {call.__name__}: {step}"))
        if end := attempt(record, lambda: finish(step, record, call(step))):  # noqa: B023
            in_flight.append((record, end))
    for pending in in_flight:
        attempt(*pending)
    dist.barrier()
    return records
