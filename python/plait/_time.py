"""Times as users give them."""

from datetime import timedelta

from plait import _core

Time = float | str | timedelta
"""Seconds, a text like "30s", "500ms" or "2min", or a timedelta."""


def describe(time: Time | None) -> str:
    return f"{_core.seconds('the timeout', time):g} s"
