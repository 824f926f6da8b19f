"""The shape of the source tree."""

import ast
import graphlib
import re
from pathlib import Path

import plait
from jobs import ROOT, run

LAYERS = ["base", "tensor", "cuda", "transport", "node", "membership", "bootstrap", "collective"]
LAYERS += ["calls", "rendezvous", "table", "kernels", "graph", "dataflow"]
LAYERS += [f"remote/{part}" for part in ("protocol", "client", "worker", "in_process", "grpc")]
SOURCES = [path for path in (ROOT / "src").rglob("*") if path.is_file()]


def includes(path):
    return re.findall(r'^#include ([<"])(.*)[>"]', path.read_text(), re.MULTILINE)


def test_a_folder_includes_only_those_before_it():
    def layer_of(name):
        return re.match(r"(remote/)?\w+", str(name))[0]

    layers = {path: layer_of(path.relative_to(ROOT / "src")) for path in SOURCES}
    assert set(layers.values()) == set(LAYERS)
    for path, layer in layers.items():
        used = {layer_of(name) for quote, name in includes(path) if quote == '"'}
        assert used <= {"plait", *LAYERS[: LAYERS.index(layer) + 1]}, path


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


def symbols(library, *flags):
    """The names in the namespace plait, from their mangled form: each part follows its length."""
    names = set()
    for rest in re.findall(r"\b_Z(?:T.)?NK?5plait(\w+)", run("nm", "-D", *flags, library).out):
        parts = []
        while length := re.match(r"\d+", rest):
            end = length.end() + int(length[0])
            parts.append(rest[length.end() : end])
            rest = rest[end:]
        special = {"C": parts[-1], "D": "~" + parts[-1]}.get(rest[0])
        names.add("::".join([*parts, special] if special else parts))
    return names


def test_the_libraries_export_what_is_public_and_what_plaits_own_parts_need():
    package = Path(plait._core.__file__).parent
    headers = "".join(path.read_text() for path in (ROOT / "include/plait").iterdir())
    classes = re.findall(r"^(?:class|struct) (?:\[\[\w+\]\] )?(\w+) [:{]", headers, re.MULTILINE)
    declared = set(re.findall(r"^\w.* (\w+)\(.*[;,]$", headers, re.MULTILINE))
    public = {*classes, *declared, "internal"}
    core, rpc = (package / f"lib/libplait_{name}.so.3" for name in ("core", "rpc"))
    parts = [rpc, package / "bin/plait", plait._core.__file__]
    needed = {name.split("::")[0] for part in parts for name in symbols(part, "-u")}
    # Without nvcc, the part that needs these is not built.
    needed |= {"CheckBatch", "ReleaseCachedGpuMemory", "fork_depth"}
    exported = symbols(core, "--defined-only") | symbols(rpc, "--defined-only")
    assert {name for name in exported if name.split("::")[0] not in public | needed} == set()

    # What a public header declares and a source file defines.
    texts = [path.read_text() for path in SOURCES if path.suffix == ".cc"]
    # The rendezvous has a Table of its own.
    defined = "".join(text for text in texts if "namespace plait::rendezvous {" not in text)
    members = set(re.findall(r"^(?:\S.* )?((\w+)::~?\w+)\(", defined, re.MULTILINE))
    functions = set(re.findall(r"^\S.* (\w+)\(", defined, re.MULTILINE)) & declared
    wanted = {name for name, owner in members if owner in public} | functions
    wanted.remove("Cluster::Own")  # A private template.
    assert len(wanted) > 100
    assert wanted - {name.removeprefix("internal::") for name in exported} == set()
    assert "[libplait_core.so.3]" in run("readelf", "-d", core).out
