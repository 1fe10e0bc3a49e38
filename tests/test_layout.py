import ast
from pathlib import Path

import actlab

PACKAGE = Path(actlab.__file__).parent
# Each part may import only those before it.
ORDER = [
    "errors", "resources", "formula", "activations", "initialisers", "recording", "data",
    "experiment", "scenarios", "measure", "diagnose", "charts", "engine", "runs", "watching",
    "studies", "guide", "live", "terminal", "cli", "__init__",
]  # fmt: skip


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way_and_never_reach_streamlit():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        later = (*(f"actlab.{name}." for name in ORDER[ORDER.index(part) + 1 :]), "streamlit.")
        wrong += [(path.name, name) for name in imports(path) if f"{name}.".startswith(later)]
    assert wrong == []
