"""The shape of the source: what may import what, and where PyTorch's private API is used."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each part may import only those before it.
ORDER = [
    "errors", "resources", "machine", "private_torch", "threads", "metrics", "recording", "data",
    "settings", "measure", "diagnose", "charts", "engine", "isolation", "capture", "probe",
    "revival", "tasks", "store", "report", "run", "terminal", "watching", "inspection", "fixes",
    "studies", "guide", "jobs", "launch", "cli",
]  # fmt: skip
BY_NAME = {"import_module", "__import__", "resolve_name"}


def name_of(path, root):
    return ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {
    name_of(path, root): path.read_text("utf-8")
    for root in (ROOT / "core", ROOT / "dashboard")
    for path in root.rglob("*.py")
}


def imports(source, modules):
    """At the top or in a function, for type checking or by a string: all count."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            full = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in full)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if "." in node.value and (name := node.value.partition(":")[0]) in modules:
                yield name
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in BY_NAME:
            assert not isinstance(node.args[0], ast.JoinedStr | ast.BinOp), "write the name whole"


def graph(sources):
    return {name: set(imports(text, sources)) - {name} for name, text in sources.items()}


GRAPH = graph(SOURCES)


def test_no_module_imports_itself_by_any_route():
    assert set(TopologicalSorter(GRAPH).static_order()) >= SOURCES.keys()


@pytest.mark.parametrize(
    "back",
    [
        "import p.a",
        "def f():\n    from p import a",
        "if TYPE_CHECKING:\n    from p.a import A",
        "HOMES = {'A': 'p.a'}",
        "resolve_name('p.a:f')",
    ],
)
def test_a_hidden_circle_is_caught(back):
    with pytest.raises(CycleError):
        TopologicalSorter(graph({"p.a": "from p.b import B", "p.b": back})).prepare()


def test_imports_run_one_way_and_never_reach_the_dashboard():
    wrong = []
    for module, imported in GRAPH.items():
        if module.startswith("actlab."):
            later = ORDER[ORDER.index(module.split(".")[1]) + 1 :]
            barred = (*(f"actlab.{part}." for part in later), "streamlit.", "ui.")
            wrong += [(module, n) for n in imported if f"{n}.".startswith(barred) or n == "actlab"]
    assert wrong == []


def test_capture_knows_no_optimizer():
    capture = [text for name, text in SOURCES.items() if name.startswith("actlab.capture")]
    assert capture and not any(re.search(r"torch\.optim|param_groups", text) for text in capture)


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def test_one_module_uses_the_private_names_of_torch():
    """No other reads a private attribute of anything but its own classes, or imports one."""
    found = set()
    for module, source in SOURCES.items():
        nodes = list(ast.walk(ast.parse(source)))
        own = set(re.findall(r"(?:self\.|def |^    )(_\w+)", source, re.M)) | {"_replace", "_exit"}
        names = [n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr not in own]
        for node in (n for n in nodes if isinstance(n, ast.ImportFrom)):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        found |= {module for name in names if is_private(name)}
    assert {module.split(".")[1] for module in found} == {"private_torch"}


def test_every_class_says_what_it_is():
    classes = [n for text in SOURCES.values() for n in ast.walk(ast.parse(text))]
    bare = [n.name for n in classes if isinstance(n, ast.ClassDef) and not ast.get_docstring(n)]
    assert bare == []


def test_no_class_name_is_used_twice():
    nodes = [node for text in SOURCES.values() for node in ast.walk(ast.parse(text))]
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_pages_do_not_import_torch():
    pages = [name for name in GRAPH if name.startswith(("app", "ui."))]
    needed = sorted({name for page in pages for name in GRAPH[page] if name.startswith("actlab.")})
    code = f"import sys, {', '.join(needed)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
