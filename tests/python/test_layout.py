"""The shape of the source tree."""

import ast
import graphlib
import re

from jobs import ROOT

LAYERS = ["base", "tensor", "cuda", "transport", "node", "bootstrap", "collective"]
LAYERS += ["rendezvous", "kernels", "graph", "dataflow"]
LAYERS += [f"remote/{part}" for part in ("protocol", "client", "worker", "in_process", "grpc")]
SOURCES = [path for path in (ROOT / "src").rglob("*") if path.is_file()]


def includes(path):
    return re.findall(r'^#include ([<"])(.*)[>"]', path.read_text(), re.MULTILINE)


def test_a_folder_includes_only_those_before_it():
    assert {str(path.parent.relative_to(ROOT / "src")) for path in SOURCES} == set(LAYERS)
    for depth, layer in enumerate(LAYERS):
        for path in (ROOT / "src" / layer).iterdir():
            folders = {name.rpartition("/")[0] for quote, name in includes(path) if quote == '"'}
            assert folders <= {"plait", *LAYERS[: depth + 1]}, path


def test_public_headers_need_only_the_standard_library():
    for path in (ROOT / "include/plait").iterdir():
        for _, name in includes(path):
            assert re.fullmatch(r"plait/\w+\.h|\w+", name), path


def test_only_the_grpc_folder_sees_grpc_and_protobuf():
    for path in [*SOURCES, *(ROOT / "cli").iterdir()]:
        wire = [name for _, name in includes(path) if re.search(r"grpc|protobuf|\.pb\.h", name)]
        assert path.parent.name == "grpc" or not wire, path


def test_no_python_module_imports_itself_by_way_of_others():
    folder = ROOT / "python"
    paths = {
        ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): path
        for path in folder.glob("plait/**/*.py")
    }
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                named = [f"{node.module}.{alias.name}" for alias in node.names]
                wanted = [it if it in paths or it == "plait._core" else node.module for it in named]
                imports[name] |= paths.keys() & wanted
    assert "plait._scope" in imports["plait._handle"]
    graphlib.TopologicalSorter(imports).prepare()
