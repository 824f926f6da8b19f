"""Branches and loops that run on the workers, with no round trip to the client."""

from collections.abc import Callable, Sequence
from typing import Any

from plait import _core, _scope
from plait._errors import TraceError
from plait._function import Function
from plait._operand import Assignable
from plait._trace import LoopValueOfVariable, Symbol, current_trace
from plait._tree import Layout, align, flatten, rebuild, sketch


def _as_function(name: str, body: Callable[[], Any]) -> Any:
    body.__name__ = name
    return Function(body)()


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The results of one branch, chosen by a bool. Both are traced, and must agree in type."""
    trace = current_trace()
    if trace is None:
        return _as_function("cond", lambda: cond(predicate, if_true, if_false))
    layout: Layout = None

    def first() -> list[object]:
        nonlocal layout
        leaves: list[Any] = []
        layout = flatten(if_true(), leaves)
        return trace.lower_all(leaves)

    def second() -> list[object]:
        leaves: list[Any] = []
        if not align(results := if_false(), layout, leaves):
            raise TraceError(
                f'function "{trace.name}": the true branch of a cond gives {sketch(layout)}, '
                f"but the false one {sketch(flatten(results, []))}"
            )
        return trace.lower_all(leaves)

    made = trace.builder.cond(trace.lower(predicate), first, second)
    return rebuild(layout, iter(trace.wrap(made)))


def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    *,
    parallel_iterations: int = 10,
    varying_shapes: bool = False,
) -> Any:
    """Does `loop_vars = body(*loop_vars)` for as long as `cond(*loop_vars)`, and gives them.

    They must keep their types, and their shapes too unless `varying_shapes`. Up to
    `parallel_iterations` overlap, as far as their values and variables allow.
    """
    device, trace = _scope.current.get().device, current_trace()
    if trace is None:
        return _as_function(
            "while_loop",
            lambda: while_loop(
                cond,
                body,
                loop_vars,
                parallel_iterations=parallel_iterations,
                varying_shapes=varying_shapes,
            ),
        )
    initial: list[Any] = []
    layout = flatten(loop_vars, initial)
    several = isinstance(loop_vars, list | tuple)

    def run(given: Callable[..., Any], natives: Sequence[_core.Symbol]) -> Any:
        symbols = (
            (LoopValueOfVariable if isinstance(first, Assignable) else Symbol)(trace, native)
            for first, native in zip(initial, natives, strict=True)
        )
        values = rebuild(layout, symbols)
        return given(*values) if several else given(values)

    def step(natives: Sequence[_core.Symbol]) -> list[object]:
        results = run(body, natives)
        # The parentheses around one value, or none, may be left out.
        bare = () if results is None else (results,)
        for candidate in (results, bare) if several else (results,):
            leaves: list[Any] = []
            if align(candidate, layout, leaves):
                return trace.lower_all(leaves)
        raise TraceError(
            f'function "{trace.name}": a while_loop has the values {sketch(layout)}, '
            f"but its body gives {sketch(flatten(results, []))}"
        )

    made = trace.builder.loop(
        lambda natives: trace.lower(run(cond, natives)),
        step,
        trace.lower_all(initial),
        device,
        parallel_iterations,
        varying_shapes,
    )
    return rebuild(layout, iter(trace.wrap(made)))
