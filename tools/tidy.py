"""Runs clang-tidy on the given sources, with the flags of a CMake build.

    python tools/tidy.py BUILD FLAGS SOURCE...

FLAGS are for the sources that the build does not compile.

Most of its time goes into parsing the standard headers, so the files of a folder are checked joined
into one. Where that fails, for a finding or because two files use one name, the halves are checked,
and in the end single files. Only what a single file gives is reported.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
# It restarts the check for repeated includes.
SEAM = "#undef PLAIT_SEAM\n"

Flags = tuple[str, ...]


def flags_by_file(build: Path) -> dict[Path, Flags]:
    found = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        file = Path(entry["file"])
        joined = re.findall(r'#include "(.*)"', file.read_text()) if "Unity" in file.parts else []
        for source in joined or [file]:
            found[Path(source).resolve()] = tuple(words[1 : words.index("-o")])
    return found


def unit_of(file: Path) -> Path:
    """Its folder or, where the build joins subfolders, the one above. Some cannot be joined."""
    if re.search(r"HWY_TARGET_INCLUDE|int main\(|int LLVMFuzzerTestOneInput", file.read_text()):
        return file
    above = file.parent.parent
    return above if above.name in ("collective", "transport") else file.parent


def findings(files: list[Path], flags: Flags) -> str:
    with tempfile.TemporaryDirectory() as folder:
        source = files[0]
        if len(files) > 1:
            source = Path(folder, "joined.cc")
            source.write_text(SEAM.join(file.read_text() for file in files))
        command = [*TIDY, str(source), "--", *flags, f"-iquote{files[0].parent}"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return ""
    if len(files) == 1:
        return f"{result.stdout}{result.stderr}{files[0]} has findings\n"
    half = len(files) // 2
    return findings(files[:half], flags) + findings(files[half:], flags)


def main() -> None:
    known = flags_by_file(Path(sys.argv[1]))
    groups: dict[tuple[Path, Flags], list[Path]] = defaultdict(list)
    for file in (Path(name).resolve() for name in sys.argv[3:]):
        groups[unit_of(file), known.get(file, tuple(sys.argv[2].split()))].append(file)
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        report = "".join(pool.map(lambda group: findings(group[1], group[0][1]), largest_first))
    sys.exit(report or None)


if __name__ == "__main__":
    main()
