"""Lists, tuples and dicts of values, taken apart and put together again."""

from collections.abc import Hashable, Iterator
from typing import Any

# None is a leaf. Otherwise it is a type, a dict's keys, and the parts.
Layout = tuple[type, tuple[Hashable, ...], tuple["Layout", ...]] | None

_NOTHING = type(None)


def flatten(tree: Any, leaves: list[Any]) -> Layout:
    """Appends the leaves. `None` has none."""
    if tree is None:
        return _NOTHING, (), ()
    if isinstance(tree, list | tuple):
        return type(tree), (), tuple([flatten(part, leaves) for part in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(part, leaves) for part in tree.values()])
    leaves.append(tree)
    return None


def rebuild(layout: Layout, leaves: Iterator[Any]) -> Any:
    if layout is None:
        return next(leaves)
    kind, keys, layouts = layout
    parts = [rebuild(part, leaves) for part in layouts]
    if kind is dict:
        return dict(zip(keys, parts, strict=True))
    if kind is _NOTHING:
        return None
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)


def align(tree: Any, layout: Layout, leaves: list[Any]) -> bool:
    """Flattens `tree` in the order of `layout`, if it fits. A list fits a tuple."""
    if layout is None:
        return flatten(tree, leaves) is None
    kind, keys, layouts = layout
    if kind is _NOTHING:
        return tree is None
    if kind is dict:
        if not isinstance(tree, dict) or set(tree) != set(keys):
            return False
        tree = [tree[key] for key in keys]
    if not isinstance(tree, list | tuple) or len(tree) != len(layouts):
        return False
    return all(align(part, inner, leaves) for part, inner in zip(tree, layouts, strict=True))


def sketch(layout: Layout) -> str:
    """Like "('_', ['_', '_'])", for messages."""
    return repr(rebuild(layout, iter(lambda: "_", None))).replace("'_'", "_")
