"""The built-in ops against NumPy."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import plait
from plait import ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Casting complex")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["bool", *INTEGERS, "float16", "float32", "float64"]
TYPES = [*REALS, "complex64", "complex128"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -7.25, 1e-40, 100.0, -100.0, 800.0, np.inf, -np.inf, np.nan]


@pytest.fixture(autouse=True, scope="module")
def _worker():
    with plait.in_process():
        yield


def sample(dtype, shape, seed=0):
    random = np.random.default_rng(seed)
    values = random.integers(1, 100, shape) * random.choice([-1, 1], shape)
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(values > 0)
    return np.asarray(values if kind in "iu" else values / (7 + 2j if kind == "c" else 7)).astype(
        dtype
    )


def same(handle, expected, exact=False):
    expected = np.asarray(expected)
    assert handle.dtype == expected.dtype
    got = handle.numpy()
    assert (got.dtype, got.shape, handle.shape) == (expected.dtype, expected.shape, expected.shape)
    if exact or expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, expected)
    else:
        limits = np.finfo(expected.dtype)
        np.testing.assert_allclose(
            got, expected, rtol=8 * limits.eps, atol=4 * limits.smallest_subnormal
        )


BINARY = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "equal",
    "not_equal",
    "logical_and",
    "logical_or",
]
ORDERED = ["floor_divide", "remainder", "power", "maximum", "minimum"]
ORDERED += ["less", "less_equal", "greater", "greater_equal"]


@pytest.mark.parametrize("op", BINARY + ORDERED)
def test_every_pair_of_types_gives_what_numpy_does(op):
    for left, right in itertools.product(TYPES if op in BINARY else REALS, repeat=2):
        a, b = sample(left, (3, 1, 5)), sample(right, (4, 1), seed=1)
        if op in ("divide", "floor_divide", "remainder") and right == "bool":
            b = np.ones_like(b)
        if op == "power":
            b = (np.abs(b.astype("int8")) % 5).astype(right)
        if (op, left, right) == ("subtract", "bool", "bool"):
            with pytest.raises(plait.OpError, match="not defined for bool"):
                ops.subtract(a, b).wait()
        else:
            same(getattr(ops, op)(a, b), getattr(np, op)(a, b))


@pytest.mark.parametrize("op", BINARY + ORDERED)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_infinities_and_nan(op, dtype):
    values = np.array(SPECIAL, dtype)
    same(getattr(ops, op)(values[:, None], values), getattr(np, op)(values[:, None], values))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_at_their_ends(dtype):
    limits = np.iinfo(dtype)
    ends = np.array([limits.min, limits.max, 1, 3, -1]).astype(dtype)
    ends[:2] = limits.min, limits.max
    for op in ("add", "subtract", "multiply", "floor_divide", "remainder"):
        same(getattr(ops, op)(ends[:, None], ends[1:]), getattr(np, op)(ends[:, None], ends[1:]))
    same(abs(plait.tensor(ends)), np.abs(ends))
    same(-plait.tensor(ends), -ends)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("number", [True, 3, 2.5, 1j, np.float64(2.5), np.int16(3)])
def test_a_python_number_takes_the_type_of_the_tensor(dtype, number):
    x = sample(dtype, (4,))
    same(plait.tensor(x) * number, x * number)
    same(number + plait.tensor(x), number + x)


@pytest.mark.parametrize("signed", ["int64", "int8"])
@pytest.mark.parametrize(
    "op", ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
)
def test_signed_and_unsigned_ids_compare_exactly(op, signed):
    a = np.array([-1, 0, 127, 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1]).astype(signed)[:, None]
    b = np.array([0, 127, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1], "uint64")
    for x, y in ((a, b), (b, a), (a, 2**63), (b, 2**64 - 2), (b, -1), (a[-1, 0], b)):
        exact = getattr(np, op)(np.array(x, object), np.array(y, object)).astype(bool)
        same(getattr(ops, op)(plait.tensor(x), y), exact)


def test_a_tensor_has_at_most_64_axes():
    most = ops.ones((1,) * 64)
    assert most.numpy().shape == (1,) * 64
    for make in (lambda: ops.ones((1,) * 65), lambda: most[None], lambda: ops.stack([most])):
        with pytest.raises(plait.Error, match="more than 64 axes"):
            make().numpy()


def test_a_number_need_not_fit_where_the_result_has_another_type():
    x = sample("uint8", (5,))
    same(plait.tensor(x) / 256, x / 256)
    same(plait.tensor(x) > -1, x > -1)


def test_operators():
    a, b = sample("float32", (3, 3)), np.abs(sample("float32", (3, 3), seed=1))
    for text in [
        "b+a",
        "a-b",
        "b*a",
        "a/b",
        "a//b",
        "a%b",
        "b**a",
        "a@b",
        "a<b",
        "a<=b",
        "a>b",
        "a>=b",
        "a==b",
        "a!=b",
        "(a<0)&(b>5)",
        "~(a<0)|(b>5)",
    ]:
        for x, y in ((plait.tensor(a), b), (a, plait.tensor(b))):
            np.testing.assert_allclose(
                eval(text, {"a": x, "b": y}), eval(text, {"a": a, "b": b}), 1e-5
            )
    with pytest.raises(plait.ArgumentError, match="no bitwise ops"):
        plait.tensor(6) & 3


@given(hnp.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_dims=5))
def test_broadcasting(shapes):
    a, b, c = (sample("int32", shape, seed) for seed, shape in enumerate(shapes.input_shapes))
    same(ops.subtract(a, b), a - b)
    same(ops.where(a > 0, b, c * 0.5), np.where(a > 0, b, c * 0.5))
    same(ops.fill(shapes.result_shape, a), np.broadcast_to(a, shapes.result_shape))


UNARY = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": np.vectorize(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
}


@pytest.mark.parametrize("op", UNARY)
@pytest.mark.parametrize("dtype", REALS)
def test_functions_of_reals(op, dtype):
    x = sample(dtype, (67,))
    real = np.exp(x).dtype
    for values in (x, np.array(SPECIAL, dtype)) if dtype.startswith("float") else (x,):
        got = getattr(ops, op)(values).numpy()
        limits = np.finfo(real)
        assert got.dtype == real
        # The tails of these two magnify the rounding of their arguments.
        slack = limits.eps * 1e-3 if op in ("gelu", "sigmoid") else limits.smallest_subnormal
        expected = UNARY[op](values.astype("float64")).astype(real)
        np.testing.assert_allclose(got, expected, rtol=16 * limits.eps, atol=slack)


@pytest.mark.parametrize("dtype", REALS)
def test_relu_abs_not_and_softmax(dtype):
    x = sample(dtype, (3, 4, 5))
    same(ops.relu(x), np.maximum(x, x.dtype.type(0)))
    same(ops.abs(x), np.abs(x))
    same(ops.logical_not(x), np.logical_not(x))
    for axis in (0, 1, -1) if dtype.startswith("float") else ():
        powers = np.exp(x.astype("float64"))
        expected = powers / powers.sum(axis, keepdims=True)
        eps = np.finfo(dtype).eps
        np.testing.assert_allclose(ops.softmax(x, axis), expected, rtol=32 * eps, atol=eps)


@pytest.mark.parametrize("source", [*TYPES, "bfloat16"])
def test_casts(source):
    x = np.abs(sample("float64", (2100,))).astype(source)
    for target in [*TYPES, "bfloat16"]:
        same(ops.cast(x, target), x.astype(target), exact=True)


def test_a_cast_rounds_once_and_saturates():
    just_above_a_tie = np.array([1 + 2.0**-11 + 2.0**-40])
    same(ops.cast(just_above_a_tie, "float16"), just_above_a_tie.astype("float16"), exact=True)
    same(ops.cast([1e30, -1e30, np.nan, -2.9], "int8"), np.array([127, -128, 0, -2], "int8"))
    halves = sample("float32", (9,)).astype(ml_dtypes.bfloat16)
    same(plait.tensor(halves) * 2 + halves, halves * halves.dtype.type(2) + halves, exact=True)


@given(
    hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4),
    st.sampled_from(TYPES),
)
def test_matmul(shapes, dtype):
    a, b = (sample("int8", s, seed) // 32 for seed, s in enumerate(shapes.input_shapes))
    same(ops.matmul(a.astype(dtype), b.astype(dtype)), a.astype(dtype) @ b.astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_matmul_of_stacks_keeps_an_infinity_to_its_own_row(dtype):
    a, b = (sample("int8", s).astype(dtype) for s in [(2, 1, 9, 300), (3, 300, 21)])
    a[1, 0, 8, 299] = np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ops.matmul(a, b), a @ b)


def test_ops_too_large_for_the_scheduling_thread():
    a = sample("float64", (300, 300))
    np.testing.assert_allclose(
        ops.tanh(ops.matmul(a, a) / 1e3).T.sum(0), np.tanh(a @ a / 1e3).sum(1)
    )
    assert float(ops.fill(20_000_000, np.float32(0.1)).sum()) == pytest.approx(2e6, rel=1e-5)


@given(
    st.data(),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
    st.sampled_from(REALS),
    st.booleans(),
)
def test_reductions(data, shape, dtype, keepdims):
    x = (sample("int8", shape) % 3).astype(dtype)
    axes = data.draw(st.none() | hnp.valid_tuple_axes(len(shape)))
    for op in ("sum", "mean", "prod", "max", "min", "argmax", "argmin"):
        axis = (axes[0] if axes else None) if op.startswith("arg") else axes
        got = getattr(ops, op)(x, axis, keepdims)
        try:
            expected = getattr(np, op)(x, axis, keepdims=keepdims)
        except ValueError:
            with pytest.raises(plait.OpError, match="no elements"):
                got.wait()
        else:
            same(got, expected)


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "max", "min", "argmax", "argmin"])
def test_numpys_reductions_leave_a_handle_on_its_worker(op):
    x = sample("float64", (3, 4))
    same(getattr(plait.tensor(x), op)(), getattr(x, op)())
    same(getattr(np, op)(plait.tensor(x), 1, keepdims=True), getattr(x, op)(1, keepdims=True))
    with pytest.raises(plait.ArgumentError, match="no dtype or out"):
        getattr(plait.tensor(x), op)(out=x)


@pytest.mark.parametrize("axis", range(-3, 3))
def test_stack(axis):
    a, b = sample("int32", (3, 4)), sample("int32", (3, 4), 1)
    same(ops.stack([plait.tensor(a), b], axis), np.stack([a, b], axis))


def test_a_handle_reads_like_an_array():
    x = plait.tensor([[1.0, 2.0, 4.0]])
    assert (x.size, x.tolist(), f"{x.mean():.2f}") == (3, [[1, 2, 4]], "2.33")
    assert (f"{x}", "abc"[np.argmax(x)]) == (repr(x), "c")
    with pytest.raises(plait.ArgumentError, match="assign or scatter_add"):
        x[0] = 1


def test_reductions_keep_nan():
    x = np.array([1, np.nan, 3], "float32")
    for op in ("max", "min", "argmax", "argmin", "sum"):
        same(getattr(ops, op)(x), getattr(np, op)(x))


@given(st.data(), hnp.array_shapes(min_dims=0, min_side=0, max_dims=4))
def test_indexing_transposing_and_reshaping(data, shape):
    x = sample("int16", shape)
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    same(plait.tensor(x)[index], x[index])
    axes = data.draw(st.permutations(range(len(shape))))
    same(ops.transpose(x, axes), x.transpose(axes))
    same(ops.reshape(x, shape[::-1]).T.reshape(-1), x.reshape(shape[::-1]).T.reshape(-1))


@given(
    st.data(), hnp.array_shapes(max_dims=3), hnp.array_shapes(min_dims=0, min_side=0, max_dims=2)
)
def test_gather_concat_and_scatter(data, shape, picked):
    x = sample("float32", shape)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    indices = sample("int64", picked) % (2 * shape[axis]) - shape[axis]
    same(ops.gather(x, indices, axis), np.take(x, indices, axis))
    same(
        ops.concat([x, x > 0, x * np.float64(2)], axis),
        np.concatenate([x, x > 0, x * np.float64(2)], axis),
    )
    for dtype in ("float16", "int32", "float64"):
        expected = x.astype("int8").astype(dtype)
        variable = plait.Variable(expected)
        rows = indices % shape[0]
        updates = sample("int8", picked + shape[1:]) // 16
        variable.scatter_add(rows, updates)
        variable.assign_add(1)
        np.add.at(expected, rows, updates)
        same(variable, expected + 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_random_numbers_have_their_distribution(dtype):
    uniform = ops.random_uniform(100_000, dtype, seed=1).numpy().astype("float64")
    assert 0 <= uniform.min() < 0.01
    assert 0.99 < uniform.max() < 1
    assert (uniform.mean(), uniform.var()) == pytest.approx((0.5, 1 / 12), abs=0.005)
    normal = ops.random_normal(100_000, dtype, seed=1).numpy().astype("float64")
    moments = normal.mean(), normal.var(), (normal**4).mean() / 3, (normal[1:] * normal[:-1]).mean()
    assert moments == pytest.approx((0, 1, 1, 0), abs=0.04)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ops.add(np.ones(2), np.ones(3)), r"shapes \(2,\) and \(3,\) do not broadcast"),
        (lambda: ops.matmul(np.ones((2, 3)), np.ones((2, 3))), r"\(2, 3\) and \(2, 3\) cannot be"),
        (lambda: ops.gather(np.ones(3), [1, 3]), "index 3 is out of range for an axis of size 3"),
        (lambda: ops.gather(np.ones(3), np.uint64(2**64 - 1)), "out of range"),
        (lambda: ops.gather(np.ones(3), [1.0]), "indices must be integers"),
        (lambda: plait.tensor([1, 2])[2], "index 2 is out of range"),
        (lambda: plait.tensor([1, 2])[0, 0], "too many indices"),
        (lambda: plait.tensor([1, 2])[::0], "cannot be zero"),
        (lambda: plait.tensor([1, 2]) // [1, 0], "integer division by zero"),
        (lambda: plait.tensor([1, 2]) % 0, "integer division by zero"),
        (lambda: plait.tensor([1, 2]) / 0, "integer division by zero"),
        (lambda: plait.tensor([1, 2]) ** -1, "negative power"),
        (lambda: plait.tensor([1], "uint8") + 256, "256 does not fit in uint8"),
        (lambda: ops.reshape(np.ones(6), (4, -1)), r"\(6,\) cannot become \(4, -1\)"),
        (lambda: ops.transpose(np.ones((2, 2)), (0, 0)), "each axis"),
        (lambda: ops.sum(np.ones(2), 1), "no axis 1"),
        (lambda: ops.concat([np.ones((1, 2)), np.ones((1, 3))]), "cannot be joined"),
        (lambda: ops.fill((2**40, 2**40), 0), "above the limit"),
        (lambda: ops.fill(2**42, 0), "memory limit"),
        (lambda: ops.fill(-1, 0), "negative size"),
        (lambda: ops.less(1j, 2j), "not defined for complex128"),
        (lambda: ops.run("matmull", 1, 2), 'no op "matmull"; did you mean "matmul"'),
        (lambda: ops.run("add", 1), "takes 2 inputs, not 1"),
        (lambda: ops.run("sum", 1, axes=0), 'no attribute "axes", only: axis, keepdims'),
        (lambda: ops.run("cast", 1, dtype=3), "must be a type"),
        (lambda: ops.run("assign", 1, 2), "must be a variable"),
        (lambda: plait.Variable([1, 2]).assign(0.5), "cannot take float64"),
        (lambda: plait.Variable([1, 2]).assign_add([[1], [2]]), "does not fit"),
    ],
)
def test_a_mistake_fails_its_op_and_nothing_else(make, words):
    failed = make()
    with pytest.raises(plait.OpError, match=words):
        failed.numpy()
    assert int(ops.add(1, 2)) == 3


def test_what_is_not_a_tensor_is_refused_at_once():
    for wrong in ("text", None, [[1], [2, 3]], {1: 2}, 2**70):
        with pytest.raises(plait.ArgumentError, match="tensor"):
            ops.add(wrong, 1)
    with pytest.raises(plait.OpError, match='did you mean "matmul"'):
        ops.matmull(1, 2)
    assert not hasattr(ops, "matmull")
