"""import-linter holds the layers. This holds what it cannot say: private names stay at home."""

import ast
from collections import Counter
from importlib.util import resolve_name

import pytest

from support import ROOT

PACKAGES = ["gccs_plugin", "adapters/gccs_adapters", "benchmarks/gccs_bench", "benchmarks/studies"]


def private_imports(source, package):
    """Underscored names that come from outside the importer's own package and its parents."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        module = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
        for alias in node.names:
            full = f"{resolve_name(module, package)}.{alias.name}" if module else alias.name
            owner, private, _ = full.partition("._")
            if owner == "torch.utils":  # torch documents TorchDispatchMode under such a name.
                continue
            if full.startswith("gccs_plugin._support."):  # The other packages build on it.
                continue
            if private and not full.endswith("__") and not f"{package}.".startswith(f"{owner}."):
                yield full


def test_the_check_can_fail():
    source = "from ..data._npz import a\nfrom ._b import c\nimport gccs_plugin._loss"
    found = list(private_imports(source, "gccs_bench.running"))
    assert found == ["gccs_bench.data._npz.a", "gccs_plugin._loss"]


@pytest.mark.parametrize("folder", PACKAGES)
def test_no_import_reaches_into_another_packages_private_modules(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        package = ".".join(file.parent.relative_to((ROOT / folder).parent).parts)
        assert not list(private_imports(file.read_text(), package)), file


def test_a_public_class_name_has_one_meaning():
    files = (file for folder in PACKAGES[:3] for file in (ROOT / folder).rglob("*.py"))
    nodes = (node for file in files for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1 and name[0] != "_"]
