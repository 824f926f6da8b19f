"""PyTorch's operator database on float32, remote against local. `./dev test ops` runs all of it.

An entry agrees if every sample gives the same results, leaves its inputs the same, and has the same
gradients. Each sample is tried on remote tensors, and the first of each entry in a partitioned
module too.
"""

import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import plait
import plait.torch
from plait.torch._tracing import is_for_symbols

ENTRIES = [
    op for op in op_db if torch.float32 in op.dtypes and not op.name.startswith("jiterator")
]  # Those need a GPU.
UNINITIALISED = ("empty", "new_empty", "resize_")
# They raise an error that says why. docs/models.md lists them too.
REFUSED = {"sparse.mm.reduce", "sparse.sampled_addmm", "to_sparse"}


def name_of(entry):
    return f"{entry.name}.{entry.variant_test_name}".rstrip(".")


def moved(x, device):
    """With all of its storage, which some entries look at."""
    if x.layout != torch.strided:
        return x.to(device)
    whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(device, copy=True)
    view = torch.empty(0, dtype=x.dtype, device=device)
    view.set_(whole.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return (view.conj() if x.is_conj() else view).requires_grad_(x.requires_grad)


class Applied(torch.nn.Module):
    def __init__(self, entry):
        super().__init__()
        self.entry = entry

    def forward(self, *args, **kwargs):
        return self.entry(*args, **kwargs)


def outcome(call, sample, device):
    """The results, the inputs afterwards, and their gradients."""
    given = ((sample.input, *sample.args), dict(sample.kwargs))
    # Such a tensor holds indices or lengths, which PyTorch wants in this process.
    stays = sample.args[0] if getattr(call, "name", "") == "tensor_split" else None
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x if x is stays else moved(x, device), given
    )
    if "device" in kwargs:
        kwargs["device"] = device
    torch.manual_seed(0)
    result = call(*args, **kwargs)
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    ends = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.grad_fn]
    starts = [x for x in inputs if x.requires_grad]
    found = []
    if ends and starts:
        weights = [torch.linspace(1, 2, x.numel()).reshape(x.shape).to(x) for x in ends]
        found = torch.autograd.grad(ends, starts, weights, materialize_grads=True)
    return tree_map(
        lambda x: x.detach().cpu() if isinstance(x, torch.Tensor) else x,
        (tree_leaves(result), inputs, list(found)),
    )


def is_refusal(error):
    """Plait's own words, and not a failure somewhere in PyTorch that Plait has let happen."""
    if isinstance(error, plait.TraceError):
        return error.__cause__ is None or not is_for_symbols(error)
    return "remote tensor" in str(error)


def verdict(entry, device, samples=None, partitioned=False):
    """ "agrees", "refused" or "wrong", and the reason."""
    torch.manual_seed(0)
    differentiable = entry.supports_autograd and torch.float32 in entry.backward_dtypes
    # The gradient of a complex eigenvector is defined only for a loss that ignores its phase.
    differentiable &= entry.name != "linalg.eig"
    given = list(entry.sample_inputs("cpu", torch.float32, requires_grad=differentiable))
    for sample in given[:: max(1, len(given) // (samples or len(given) or 1))][:samples]:
        expected = outcome(entry, sample, "cpu")
        try:
            call = plait.torch.function(Applied(entry), device) if partitioned else entry
            actual = outcome(call, sample, device)
        except (RuntimeError, TypeError) as error:
            return "refused" if is_refusal(error) else "wrong", f"{type(error).__name__}: {error}"
        if entry.name.startswith(UNINITIALISED):
            actual, expected = tree_map_only(torch.Tensor, torch.zeros_like, (actual, expected))
        try:
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return "wrong", str(error)
    return "agrees", ""


def main(names):
    warnings.simplefilter("ignore")
    counts = {False: Counter(), True: Counter()}
    refused = set()
    with plait.local_cluster(worker=1):
        device = plait.torch.device("/job:worker")
        for entry in (it for it in ENTRIES if not names or name_of(it) in names):
            for partitioned, count in counts.items():
                word, why = verdict(entry, device, 1 if partitioned else None, partitioned)
                count[word] += 1
                if word == "refused" and not partitioned:
                    refused.add(name_of(entry))
                if word != "agrees":
                    how = "partitioned" if partitioned else "remote"
                    print(
                        f"{name_of(entry)}, {how}: {word}: {' '.join(why.split())[:300]}",
                        flush=True,
                    )
    print("remote tensors:", dict(counts[False]), "\npartitioned modules:", dict(counts[True]))
    return any(count["wrong"] for count in counts.values()) or not refused <= REFUSED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
