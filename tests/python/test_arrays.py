"""Types, layouts and bad arguments, among the devices of this process."""

import array
import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import plait

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
ORACLES = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


@pytest.fixture(scope="module")
def groups():
    members = plait.init_devices(3)
    yield members
    for member in members:
        member.close()


def everywhere(groups, name, arrays, *arguments, **options):
    futures = [
        getattr(group, name)(x, *arguments, wait=False, **options)
        for group, x in zip(groups, arrays, strict=True)
    ]
    return [future.wait() for future in futures]


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"])
@pytest.mark.parametrize("op", [*ORACLES, "mean"])
def test_every_type_and_operator_is_right_or_refused_by_name(groups, dtype, op):
    dtype = np.dtype(dtype)
    values = np.random.default_rng(0).integers(-5, 6, (2, 3, 1001))
    inputs = (values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)
    lacks = {"b": ["mean"], "i": [], "u": [], "c": ["min", "max", "band", "bor", "bxor"]}
    if op in lacks.get(dtype.kind, ["band", "bor", "bxor"]):
        for group in groups:
            with pytest.raises(plait.ArgumentError, match=f"{dtype} has no operator {op}"):
                group.all_reduce(inputs[0], op)
        return
    if op != "mean":
        expected = ORACLES[op].reduce(inputs, dtype=dtype)
    elif dtype.kind == "c":
        expected = (inputs.sum(axis=0).view(inputs.real.dtype) / 3).view(dtype)
    elif dtype.kind == "u":
        expected = (inputs.astype("uint64").sum(axis=0) // 3).astype(dtype)
    else:
        expected = (inputs.astype("float64").sum(axis=0) / 3).astype(dtype)
    for result in everywhere(groups, "all_reduce", list(inputs), op):
        assert np.array_equal(result, expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_from_any_rank_survives(groups, dtype, op):
    inputs = np.where(np.eye(3, 4), np.nan, 1).astype(dtype)
    for result in everywhere(groups, "all_reduce", list(inputs), op):
        assert np.isnan(result).tolist() == [True, True, True, False]


@given(data=st.data())
def test_any_view_gets_the_sum_and_nothing_around_it_changes(groups, data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, max_side=6))
    bases = [np.arange(np.prod(shape), dtype="int32").reshape(shape) * (r + 1) for r in range(3)]
    bases = [np.array(base) for base in bases]
    index = (*(data.draw(st.slices(size)) for size in shape), ...)
    axes = data.draw(st.permutations(range(len(shape))))
    expected = [base.copy() for base in bases]
    for result in expected:
        result[index] = sum(base[index] for base in bases)
    views = [base[index].transpose(axes) for base in bases]
    gathered = np.concatenate([np.atleast_1d(view) for view in views])
    for result in everywhere(groups, "all_gather", views):
        np.testing.assert_array_equal(result, gathered, strict=True)
    everywhere(groups, "all_reduce", views)
    np.testing.assert_array_equal(bases, expected)


def test_ranks_may_differ_in_layout_alignment_and_kind_of_array(groups):
    values = np.arange(6.0).reshape(2, 3)
    misaligned = np.frombuffer(bytearray(49), offset=1).reshape(2, 3)
    misaligned[...] = values
    arrays = [np.asfortranarray(values), misaligned, array.array("d", values.flat)]
    for result in everywhere(groups, "all_reduce", arrays):
        assert np.reshape(result, (2, 3)).tolist() == (3 * values).tolist()


class OnlyDlpack:
    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __dlpack__(self, **options):
        return self.wrapped.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.wrapped.__dlpack_device__()


def test_dlpack_is_used_in_place(groups):
    arrays = [np.full((4, 3), rank + 1, "float32") for rank in range(3)]
    views = [OnlyDlpack(x.T[1:]) for x in arrays]
    everywhere(groups, "all_reduce", views)
    assert arrays[1].tolist() == [[2, 6, 6]] * 4
    assert everywhere(groups, "all_gather", views)[0].shape == (6, 4)


class ExportsACopy(OnlyDlpack):
    def __dlpack__(self, **options):
        return self.wrapped.copy().__dlpack__(**options)


def test_a_dlpack_copy_is_read_but_refused_as_an_output(groups):
    copies = [ExportsACopy(np.full(3, rank + 1.0)) for rank in range(3)]
    assert everywhere(groups, "all_gather", copies)[0].tolist() == [1] * 3 + [2] * 3 + [3] * 3
    assert everywhere(groups, "broadcast", [copies[0], np.zeros(3), np.zeros(3)])[2][0] == 1
    for call in (
        lambda g: g.all_reduce(copies[0]),
        lambda g: g.all_gather(np.ones(1), out=copies[0]),
        lambda g: g.all_gather(np.ones(3), out=copies, wait=False),
        lambda g: g.reduce_scatter(np.ones(9), out=copies[0]),
        lambda g: g.recv(copies[0]),
    ):
        for group in groups:
            with pytest.raises(plait.ArgumentError, match="ExportsACopy exports a copy"):
                call(group)


@pytest.mark.parametrize("key", [None, "key"])
@pytest.mark.parametrize("width", [0, 2])
@pytest.mark.parametrize("kind", [list, np.array, lambda rows: np.array(rows, "uint8")])
def test_splits_may_be_an_array_and_rows_may_be_empty(groups, key, width, kind):
    rows = [200, 0, 100]
    how = {"splits": kind(rows), "key": key}
    parts = [np.full((n, width), rank) for rank, n in enumerate(rows)]
    joined = everywhere(groups, "all_gather", parts, **how)
    np.testing.assert_array_equal(joined[1], np.concatenate(parts), strict=True)
    for part, got in zip(parts, everywhere(groups, "reduce_scatter", joined, **how), strict=True):
        np.testing.assert_array_equal(got, 3 * part, strict=True)
    swaps = [
        group.all_to_all(x, out_splits=kind([rows[group.rank]] * 3), wait=False, **how)
        for group, x in zip(groups, joined, strict=True)
    ]
    for part, swap in zip(parts, swaps, strict=True):
        np.testing.assert_array_equal(swap.wait(), np.concatenate([part] * 3), strict=True)


LONG_RECORD = [(f"field {number}", "u1") for number in range(200)]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ("M8[s]", "M8[ms]"),
        ("U2", "S8"),
        (">f4", ">i4"),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
        ([*LONG_RECORD, ("last", "u1")], [*LONG_RECORD, ("last", "i1")]),
    ],
)
@pytest.mark.parametrize("count", [3, 100_000])
def test_a_receive_checks_a_type_that_is_moved_as_bytes(stack, sent, expected, count):
    sender, receiver = map(stack.enter_context, plait.init_devices(2))
    x = np.ones(count, sent)
    sender.send(x, 1, wait=False)
    receiver.recv(y := np.zeros_like(x), 0)
    assert y.tobytes() == x.tobytes()
    sender.send(x, 1, wait=False)
    with pytest.raises(plait.MismatchError) as caught:
        receiver.recv(np.zeros(count, expected), 0)
    for dtype in (sent, expected):
        assert f"bytes of {str(np.dtype(dtype))[:100]}" in str(caught.value)


@pytest.mark.parametrize("dtype", ["M8[s]", "U3", "S5", ">f4", "longdouble", "i2,f8"])
def test_other_types_are_moved_as_bytes(groups, dtype):
    arrays = [(np.arange(6) + 10 * rank).astype(dtype)[::2] for rank in range(3)]
    expected = np.concatenate(arrays, dtype=dtype)
    np.testing.assert_array_equal(
        everywhere(groups, "all_gather", arrays)[2], expected, strict=True
    )
    assert np.array_equal(everywhere(groups, "broadcast", arrays, 1)[0], expected[3:6])
    for group in groups:
        with pytest.raises(plait.ArgumentError, match="moved, but not reduced"):
            group.all_reduce(arrays[0])


def read_only():
    return np.frombuffer(b"12345678")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g: g.all_reduce(read_only()), "read-only"),
        (lambda g: g.all_reduce(OnlyDlpack(read_only()), wait=False), "read-only"),
        (lambda g: g.all_reduce([1.0]), "got list"),
        (lambda g: g.all_gather(None), "got NoneType"),
        (lambda g: g.broadcast(np.array([object()])), "Python objects"),
        (lambda g: g.all_reduce(np.ones(2), "avg"), '"avg", but must be one of: sum, mean'),
        (lambda g: g.all_reduce(np.ones(2), None), "operator is None"),
        (lambda g: g.all_reduce(np.ones(2), algorithm="fast"), '"fast".*ring'),
        (lambda g: g.all_reduce(np.ones(2), subdivisions=0), "subdivisions is 0"),
        (lambda g: g.all_reduce(np.ones(2), subdivisions=-2), "subdivisions is -2"),
        (lambda g: g.broadcast(np.ones(2), root=3), "root 3 is out of range"),
        (lambda g: g.broadcast(np.ones(2), root=2**70), "root is 1180"),
        (lambda g: g.broadcast(np.ones(2), root=0.5), "root is 0.5"),
        (lambda g: g.all_gather(np.ones(2), out=np.ones(6, "f")), "float64.*float32"),
        (lambda g: g.all_gather(np.ones(2), out=[np.ones(2)] * 3), "parts 0 and 1 .* overlap"),
        (lambda g: g.all_gather(np.ones(2), splits=[2.0] * 3), r"splits is \[2.0, 2.0, 2.0\]"),
        (lambda g: g.reduce_scatter(np.ones(3), splits={4: 0}), "splits is {4: 0}"),
        (lambda g: g.barrier(timeout=np.timedelta64(1, "ns")), "timeout is .*timedelta64"),
        (lambda g: g.barrier(timeout="1\0 h"), "timeout is '1"),
        (lambda g: g.barrier(timeout=0), "above zero, not 0 s"),
        (lambda g: g.barrier(key=7), "key is 7"),
        (lambda g: g.barrier(timeout=float("nan")), "timeout is nan"),
    ],
)
def test_a_bad_argument_is_named_and_the_group_lives(groups, call, words):
    for group in groups:
        with pytest.raises(plait.ArgumentError, match=words):
            call(group)
    assert everywhere(groups, "all_reduce", [np.ones(1) for _ in groups])[0] == 3


def test_a_dropped_array_lives_until_its_call_ends_and_no_longer(groups):
    x = np.ones(100_000)
    watched = weakref.ref(x)
    groups[0].all_reduce(x, wait=False)
    del x
    gc.collect()
    assert watched() is not None
    assert everywhere(groups[1:], "all_reduce", [np.ones(100_000) for _ in range(2)])[0][-1] == 3
    for future in [group.barrier(wait=False) for group in groups]:
        future.wait()
    assert watched() is None


def test_a_wait_that_times_out_leaves_the_call_running(groups):
    future = groups[0].barrier(wait=False)
    with pytest.raises(plait.WaitTimeoutError, match="goes on"):
        future.wait(timeout=0.01)
    others = [group.barrier(wait=False) for group in groups[1:]]
    while not future.done():
        pass
    assert [each.wait() for each in (future, *others)] == [None] * 3


def test_empty_makes_an_ordinary_array():
    x = plait.empty((2, 3), "int16")
    assert (type(x), x.shape, x.dtype, x.flags.writeable) == (np.ndarray, (2, 3), "int16", True)
    assert [plait.empty(shape, "f").shape for shape in (0, (), np.int8(4))] == [(0,), (), (4,)]
    for shape, dtype in [(-1, "f"), ("ab", "f"), (2, object), (2, "nope"), ((2**40, 2**40), "f")]:
        with pytest.raises(plait.ArgumentError):
            plait.empty(shape, dtype)
    with pytest.raises(plait.OpError, match="cannot allocate"):
        plait.empty(2**45, "u1")


def test_a_process_alone_is_a_group_of_one():
    with plait.init() as world:
        assert (world.rank, world.size) == (0, 1)
        assert world.all_gather(world.all_reduce(np.arange(3), "mean")).tolist() == [0, 1, 2]
    with pytest.raises(plait.Error, match="closed"):
        world.barrier()


def test_a_bad_setting_lists_the_good_ones(monkeypatch):
    monkeypatch.setenv("PLAIT_TRANSPORT", "pigeon")
    with pytest.raises(plait.ArgumentError, match=r"PLAIT_TRANSPORT.*pigeon.*auto, shm, tcp"):
        plait.init()


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(plait.PeerError("gone", [2])))
    assert (type(error), str(error), error.ranks) == (plait.PeerError, "gone", [2])
    assert isinstance(error, RuntimeError)
