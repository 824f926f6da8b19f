"""The manual's programs run, and it leaves nothing out. `./dev docs` checks its links."""

import inspect
import itertools
import re
import sys

import pytest

import plait.torch
from jobs import PLAIT, ROOT, run
from workers import PACKAGE

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def programs():
    """Each with what it prints, if it is in a guide."""
    for page in PAGES:
        blocks = [*BLOCK.findall(page.read_text()), ("", "")]
        for (language, code), (_, after) in itertools.pairwise(blocks):
            if language == "python" or (language == "cpp" and "main(" in code):
                shown = after if page.parent.name == "guides" else ""
                yield pytest.param(language, code, shown, id=page.name)


def without_particulars(text):
    return re.sub(r"host \S+, pid \d+|issued at \S+:", "...", text)


@pytest.mark.parametrize(("language", "code", "shown"), list(programs()))
def test_a_program_of_the_manual_runs(tmp_path, language, code, shown):
    (source := tmp_path / f"program.{'py' if language == 'python' else 'cc'}").write_text(code)
    command = [sys.executable, source]
    if language == "cpp":
        command = [tmp_path / "app"]
        flags = [f"-I{PACKAGE}/include", f"-L{PACKAGE}/lib", f"-Wl,-rpath,{PACKAGE}/lib"]
        assert run("c++", "-std=c++20", source, *flags, "-lplait_core", "-o", *command).err == ""
    ranks = 1 if "local_cluster" in code and "RANK" not in code else 2
    outcome = run(PLAIT, "run", "-n", ranks, "--", *command, cwd=tmp_path)
    if "This fails." in code:
        assert outcome.code != 0
        assert shown
    else:
        assert (outcome.code, outcome.err) == (0, "")
    for line in without_particulars(shown).splitlines():
        assert line in without_particulars(outcome.out + outcome.err)


def test_the_reference_has_every_public_header():
    headers = {it.name for it in (ROOT / "include/plait").iterdir()} - {"mutex.h"}
    assert (
        set(re.findall(r'include/plait/(\w+\.h)"', (ROOT / "docs/api/cpp.md").read_text()))
        == headers
    )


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


def test_the_manual_lists_every_setting():
    code = "".join(p.read_text() for p in (ROOT / "src").rglob("*.cc"))
    used = set(re.findall(r'"(PLAIT_[A-Z_]+)"', code))
    assert "PLAIT_TOKEN" in used
    assert used <= set(re.findall(r"PLAIT_[A-Z_]+", (ROOT / "docs/settings.md").read_text()))
