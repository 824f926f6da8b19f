"""Random programs that call a module, run once locally and once partitioned.

    python tests/python/module_programs.py FIRST_SEED COUNT

A program is Python text: a module whose forward pass is drawn from `FEATURES`, and then calls with
changes of arguments, state and modes between them. Both runs must report the same.
"""

import contextlib
import contextvars
import os
import random
import re
import sys
import types
import warnings
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import plait.torch

PRELUDE = """
import collections, contextlib, contextvars, dataclasses, functools, itertools, json, math, numbers
import operator, os, random, time, types
from unittest import mock
import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

SCALE, TABLE, COUNT, LOG, HANDLES = 1.5, {"a": [1.0, 2.0]}, 0, [], []
VARIABLE = contextvars.ContextVar("variable", default=1.0)
settings = types.ModuleType("settings")
settings.shift = 0.5

@dataclasses.dataclass
class Options:
    k: int
    rest: tuple = ()

@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0

class Config:
    shared = 2.0
    def __init__(self):
        self.gain, self.inner, self.w_0, self.w_1 = 1.0, Options(2, ([1.0],)), 1.0, 2.0
    @property
    def twice(self):
        return 2 * self.gain

def enclose():
    value, calls = 1.0, 0
    def get():
        return value
    def put(new):
        nonlocal value
        value = new
    def tick():
        nonlocal calls
        calls += 1
        return calls
    return get, put, tick
get, put, tick = enclose()

def helper(y, extra=[1.0]):
    return y * SCALE + extra[0]

def shifted(x, weight, bias):
    return x @ weight + bias

@functools.cache
def ramp(n):
    return torch.arange(n) / 4

class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()
    @staticmethod
    def backward(ctx, g):
        return -SCALE * g

class Model(nn.Module):
    factor = 1.0
    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop = nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout(0.3)
        self.config, self.slotted, self.array = Config(), Slotted(), np.ones(4, "float32")
        self.long, self.flags, self.queue = [1.0] * 100, set(), collections.deque([1.0], 3)
        self.rng, self.own, self.ids = np.random.default_rng(1), random.Random(1), itertools.count()
        self.plain, self.memo, self.act, self.which = torch.ones(4), {}, torch.tanh, "w_0"
        self.total = nn.Buffer(torch.zeros(()))

    def forward(self, x, k, f, b, options, nested):
        global COUNT
        y = self.first(x)
        n = x.shape[0]
"""


def hooks(register, hook):
    return [f"HANDLES.append({register}({hook}))", "HANDLES and HANDLES.pop().remove()"]


# What is put for N: each is a whole number that varies.
NUMBERS = ["k", "options.k", 'nested["a"][1]', "n", "(k + n)"]
# A statement of the forward pass, and changes that bear on it. V is put for by a new float.
FEATURES = {
    "isinstance": ("y = y + (N if isinstance(N, int) else -9)", []),
    "isinstance and more": ("y = y * (2 if isinstance(N, int) and N > 4 else 1)", []),
    "type": ("y = y + (N if type(N) is int else -9)", []),
    "types": ("y = y + len(type(N / 2).__name__) + (N.__class__ is int)", []),
    "abstract": ("y = y + isinstance(N, numbers.Integral) + np.isscalar(N)", []),
    "match": ("match N:\n    case 3: y = y * 2\n    case int(): y = y + 1", []),
    "comparison": ("y = y + ((N > 3) is True) + isinstance(N == 2, bool)", []),
    "text": ("y = y + len(str(N * 3)) + int(f'{N:03d}') + int(repr(N)[-1])", []),
    "shape as text": ("y = y + sum(map(ord, f'{x.shape}')) % 7", []),
    "key": ("y = y + {2: 1.0, 3: 5.0}.get(N, 0.5) + (N in {4, 5})", []),
    "key or else": ("with contextlib.suppress(Exception):\n    y = y + {2: 1, 3: 5}[N]", []),
    "key given": ("nested['c'] = {N: 1}", []),
    "json": ("y = y + len(json.dumps([N * 3]))", []),
    "methods": ("y = y + N.bit_length() + N.real + hasattr(N, 'bit_count')", []),
    "arithmetic": ("y = y + N // 2 + N % 3 - N // -2 + N % -3 + abs(N) / 3 + round(N / 2)", []),
    "powers": ("y = y * (N * N + 1) ** -0.5 + (-1) ** N + (N << 1) + (N & 5) + ~N", []),
    "math": ("y = y + math.sqrt(abs(N)) + math.ceil(N / 3) + max(N, 3) + int(N / 2)", []),
    "rounding": ("y = y + int(N / 2) + math.trunc(-N / 3) + N // 1.5 + divmod(N, -4)[1]", []),
    "numpy of it": (
        "y = y + float(np.sqrt(np.array([N * N]))[0]) + (np.array(N).dtype.kind == 'i')",
        [],
    ),
    "slice": ("y = y + y[slice(-N, None) if isinstance(N, int) else N].sum(0) / 4", []),
    "loop": ("for _ in range(N % 3):\n    y = y.sin()", []),
    "tensor of it": ("y = y + torch.tensor(N) + torch.full((4,), N) + torch.tensor([N, 1])[0]", []),
    "argument changed": ("options.k += 1\nnested['b'] = [N, str(type(N))]", []),
    "strides": ("y = y + x.is_contiguous() + x.stride(0) * (n > 1)", ["COLUMNS = not COLUMNS"]),
    "gradient": ("y = y + (self.first.bias.grad is None)", ["model.first.bias.sum().backward()"]),
    "float": ("y = y * f + math.copysign(1, f) + isinstance(f, float)", []),
    "bool": ("y = y + (b is True) + 2 * (type(b) is int)", []),
    "keys": ("y = y + sum(len(repr(key)) for key in nested)", []),
    "config": (
        "y = y * self.config.twice",
        [
            "model.config.gain = V",
            "model.config = Config()",
            "model.config.__dict__ = vars(Config())",
        ],
    ),
    "deep": ("y = y * self.config.inner.rest[0][0]", ["model.config.inner.rest[0][0] = V"]),
    "absent": (
        "y = y + getattr(self.config, 'late', 0)",
        ["model.config.late = V", "vars(model.config).pop('late', None)"],
    ),
    "computed name": ("y = y * getattr(self.config, f'w_{1}')", ["model.config.w_1 = V"]),
    "kept name": (
        "y = y * operator.attrgetter(self.which)(self.config)",
        ["model.config.w_0 = V", "model.which = 'gain'"],
    ),
    "all names": (
        "y = y + sum(v for v in vars(self.config).values() if type(v) is float)",
        ["model.config.other = V"],
    ),
    "fields": ("y = y + dataclasses.astuple(self.config.inner)[0]", ["model.config.inner.k += 1"]),
    "slots": ("y = y * self.slotted.gain", ["model.slotted.gain = V"]),
    "class": (
        "y = y * self.factor + self.config.shared",
        ["Model.factor = V", "Config.shared = V", "model.factor = V", "model.config.shared = V"],
    ),
    "method": ("y = self.second(y)", ["model.second.forward = lambda y: y * V"]),
    "patched": (
        "",
        [
            "PATCH.enter_context(mock.patch.object(nn.functional, 'linear', shifted))",
            "PATCH.close()",
        ],
    ),
    "array": ("y = y * torch.tensor(self.array) + float(self.array[1])", ["model.array[1] = V"]),
    "shared array": ("y = y * torch.from_numpy(self.array)", ["model.array *= V"]),
    "array written": ("torch.from_numpy(self.array).add_(0.5)", []),
    "array counted": ("self.array[0] += 1", []),
    "long list": ("y = y * self.long[70]", ["model.long[70] = V"]),
    "set": ("y = y + ('a' in self.flags)", ["model.flags ^= {'a'}"]),
    "deque": ("y = y + sum(self.queue)", ["model.queue.append(V)"]),
    "tensor": (
        "y = y * self.plain",
        ["model.plain.mul_(V)", "model.plain = torch.full((4,), V)", "model.plain.data = T([V])"],
    ),
    "tensor read": ("y = y * self.plain.tolist()[0]", ["model.plain.mul_(V)"]),
    "function": ("y = self.act(y)", ["model.act = torch.sin", "model.act = lambda y: y * V"]),
    "global": (
        "y = helper(y)",
        ["SCALE = V", "helper.__defaults__[0][0] = V", "helper.__defaults__ = ([V],)"],
    ),
    "global table": ("y = y + sum(TABLE['a'])", ["TABLE['a'].append(V)", "TABLE = {'a': [V]}"]),
    "other module": ("y = y + settings.shift", ["settings.shift = V"]),
    "closure": ("y = y * get()", ["put(V)"]),
    "context": ("y = y * VARIABLE.get()", ["VARIABLE.set(V)"]),
    "environment": ("y = y * float(os.getenv('GAIN', 1))", ["os.environ['GAIN'] = 'V'"]),
    "weights": (
        "y = self.second(y)",
        [
            "model.second.weight = model.first.weight",
            "model.second.bias = None",
            "model.second.requires_grad_(False)",
            "model.second.weight.data.mul_(V)",
        ],
    ),
    "buffer": ("y = y + self.total.add_(1).clone()", ["model.total.fill_(V)"]),
    "cached": ("y = y + ramp(4)", []),
    "memo": ("y = y + self.memo.setdefault('a', SCALE)", ["model.memo.clear()", "SCALE = V"]),
    "global counter": ("COUNT += 1\ny = y + COUNT", []),
    "closed counter": ("y = y + tick()", []),
    "iterator": ("y = y + next(self.ids)", []),
    "log": ("LOG.append((n, k))", ["LOG.clear()"]),
    "log sometimes": ("if b:\n    LOG.append('b')", []),
    "python random": ("y = y + random.random() + self.own.gauss(0, 1)", ["random.seed(V)"]),
    "numpy random": ("y = y + np.random.rand()", ["np.random.seed(3)", "np.random.rand()"]),
    "numpy generator": ("y = y + float(self.rng.normal())", []),
    "random in training": ("y = y + (np.random.rand() if self.training else 0)", []),
    "dropout": (
        "y = self.drop(y) + torch.rand(4)",
        ["model.drop.p = min(V, 1)", "STATE = torch.get_rng_state()", "torch.set_rng_state(STATE)"],
    ),
    "forked": ("with torch.random.fork_rng([]):\n    y = self.drop(y)", ["torch.manual_seed(2)"]),
    "checkpoint": (
        "part = lambda y: self.drop(self.second(y)) + torch.rand(4)\n"
        "y = checkpoint(part, y, use_reentrant=False)",
        [],
    ),
    "own backward": ("y = Reverse.apply(y)", ["SCALE = V"]),
    "tensor hook": ("y.requires_grad and y.register_hook(lambda g: LOG.append(g.sum()))", []),
    "modes": ("y = y + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled()", []),
    "default type": ("LAST = torch.ones(1).dtype\ny = y + torch.finfo(LAST).bits", []),
    "full precision": (
        "with torch.autocast(y.device.type, enabled=False):\n    y = self.second(y.float())",
        [],
    ),
    "caught": ("try:\n    y = y + (y.sum().item() > 1e9)\nexcept Exception:\n    y = -y", []),
    "hook": ("", hooks("model.first.register_forward_hook", "lambda m, i, o: LOG.append(o)")),
    "pure hook": ("", hooks("model.first.register_forward_hook", "lambda m, i, o: o * SCALE")),
    "reading hook": (
        "",
        hooks(
            "model.first.register_forward_hook", "lambda m, i, o: LOG.append((o > 9).sum().item())"
        ),
    ),
    "mock hook": ("", ["model.first.register_forward_pre_hook(SPY)"]),
    "pre hook": ("", hooks("model.first.register_forward_pre_hook", "lambda m, i: LOG.append(1)")),
    "own hook": ("", hooks("model.register_forward_hook", "lambda m, i, o: LOG.append(o[0])")),
    "backward hook": (
        "",
        hooks("model.first.register_full_backward_hook", "lambda m, i, o: LOG.append(o[0])"),
    ),
    "global hook": (
        "",
        hooks("nn.modules.module.register_module_forward_hook", "lambda *_: LOG.append(2)"),
    ),
    "weight hook": ("", hooks("model.first.weight.register_hook", "lambda g: LOG.append(g + 0)")),
}
GENERAL = ["model.train()", "model.eval()"]
MODES = ["contextlib.nullcontext()"] * 4
MODES += ["torch.no_grad()", "torch.inference_mode()", "torch.autocast('cpu')", "doubles()"]

CALLS = """
        return y, N

@contextlib.contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)

def call(mode, rows, k, f, b, inner, key, between=lambda: None):
    x = torch.arange(rows * 4.0).view(rows, 4).sin()
    x = (x.t().contiguous().t() if COLUMNS else x).requires_grad_()
    options, nested = Options(inner), {"a": (0, inner - k), key: None}
    with mode:
        y, number = fast(x, k, f, b, options, nested=nested)
    between()
    if y.requires_grad:
        y.float().square().mean().backward()
    gradients = [x.grad, *(weight.grad for weight in model.parameters())]
    report(y, number, type(number), gradients, options.k, nested, LOG, COUNT, model.array.tolist())
    report(SPY.call_count)
    model.zero_grad()

T, COLUMNS, STATE = torch.tensor, False, torch.get_rng_state()
SPY = mock.Mock(return_value=None)
model = Model()
fast = partition(model)
"""


def program(seed, names, calls):
    draw = random.Random(seed)
    names = names or draw.sample(sorted(FEATURES), draw.randint(1, 3))

    def filled(text):
        number, value = draw.choice(NUMBERS), str(draw.choice([0.25, 0.5, 0.75, 1.25]))
        return re.sub(r"\bV\b", value, re.sub(r"\bN\b", number, text))

    body = [" " * 8 + line for name in names for line in filled(FEATURES[name][0]).splitlines()]
    changes = [change for name in names for change in FEATURES[name][1]]
    # Most calls differ from the one before in little, so that captures are used again.
    choices = [
        MODES,
        [0, 1, 2, 2, 3, 3, 5, 5, 12, 12],
        [-5, -3, -2, 0, 1, 2, 3, 4, 7, 40],
        ["0.0", "-0.0", "0.5", "2"],
    ]
    choices += [[True, False, 1], [2, 3, 6], [1, True, 1.0]]
    given, steps = [draw.choice(it) for it in choices], []
    for _ in range(calls or draw.randint(12, 20)):
        for _ in range(draw.choice([0, 0, 0, 1, 2])):
            steps.append(filled(draw.choice(changes * 4 + GENERAL)))
        for n, chance in enumerate([0.08, 0.3, 0.5, 0.04, 0.04, 0.3, 0.02]):
            given[n] = draw.choice(choices[n]) if draw.random() < chance else given[n]
        late = ["lambda: globals().update(SCALE=0.125)"] * (draw.random() < 0.1)
        steps.append(f"call({', '.join(map(str, given + late))})")
    return PRELUDE + "\n".join(body) + filled(CALLS) + "\n".join(steps)


def run(text, partition):
    """Gives what the program reports."""
    reports = []

    def report(*values):
        reports.append(tree_map_only(torch.Tensor, lambda x: x.detach().cpu().clone(), values))

    world, patches = types.ModuleType("world"), contextlib.ExitStack()
    vars(world).update(partition=partition, report=report, HANDLES=[], PATCH=patches)
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    sys.modules["world"] = world  # Dataclasses look there.
    try:
        with patches, mock.patch.dict(os.environ), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*runs op by op")
            contextvars.copy_context().run(exec, compile(text, "program", "exec"), vars(world))
    finally:
        del sys.modules["world"]
        for handle in world.HANDLES:
            handle.remove()
        vars(world).clear()  # Autograd's graphs hide cycles from the collector.
    report(random.random(), np.random.rand(), torch.get_rng_state())
    return reports


def agree(actual, expected, tolerance):
    if isinstance(expected, torch.Tensor):
        scale = float(expected.abs().max()) if expected.numel() else 0
        atol = tolerance * max(scale, 1) * expected.is_floating_point()
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            agree(*pair, tolerance)
    else:
        assert repr(actual) == repr(expected)


def check(seed, names=None, calls=None):
    text = program(seed, names, calls)
    expected = run(text, lambda model: model)
    devices = {"first": "/job:worker/task:0", "second": "/job:worker/task:1"}
    agreed = 0
    try:
        actual = run(text, lambda model: plait.torch.function(model, devices))
        for pair in zip(actual, expected, strict=True):
            agree(*pair, 0.03 if "call(torch.autocast" in text else 1e-4)
            agreed += 1
    except Exception as error:
        drawn = text.removeprefix(PRELUDE)
        raise AssertionError(f"seed {seed}, after {agreed} reports: {error}\n{drawn}") from error


def main(first, count):
    failures = 0
    with plait.local_cluster(worker=2):
        for seed in range(first, first + count):
            try:
                check(seed)
            except AssertionError as error:
                failures += 1
                print(error, flush=True)
    print(f"{count - failures} of {count} programs agree")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
