"""The manual's programs run, its links hold, and it leaves nothing out."""

import inspect
import re
import sys

import pytest

import plait.torch
from jobs import PLAIT, ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_of_the_manual_runs(code):
    outcome = run(PLAIT, "run", "-n", 2, "--", sys.executable, "-c", code)
    assert (outcome.code, outcome.err) == (0, "")


def public_names():
    for module in (plait, plait.ops, plait.torch):
        for name in set(module.__all__) - {"__version__"}:
            thing = getattr(module, name)
            yield f"{module.__name__}.{name}", thing
            for owner in thing.__mro__ if inspect.isclass(thing) else ():
                for member, value in vars(owner).items():
                    own = owner.__module__.startswith("plait") and not member.startswith("_")
                    if own and (inspect.isfunction(value) or isinstance(value, property)):
                        yield f"{name}.{member}", value


def test_every_public_name_has_a_docstring():
    names = dict(public_names())
    assert {"plait.ops.relu", "Variable.assign", "Handle.shape", "plait.torch.to"} <= set(names)
    assert [name for name, thing in names.items() if not thing.__doc__] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_manual_lists_every_setting():
    code = "".join(p.read_text() for p in (ROOT / "src").rglob("*.cc"))
    used = set(re.findall(r'"(PLAIT_[A-Z_]+)"', code))
    assert "PLAIT_TOKEN" in used
    assert used <= set(re.findall(r"PLAIT_[A-Z_]+", (ROOT / "docs/settings.md").read_text()))
