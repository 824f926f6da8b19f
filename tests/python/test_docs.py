"""The manual's programs run."""

import re
import sys

import pytest

from jobs import PLAIT, ROOT, run

PROGRAMS = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for code in re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_of_the_manual_runs(code):
    outcome = run(PLAIT, "run", "-n", 2, "--", sys.executable, "-c", code)
    assert (outcome.code, outcome.err) == (0, "")
