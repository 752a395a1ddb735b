"""Imports point one way and form no circle, and what is imported is declared."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from lit_modules import methods

ROOT = Path(__file__).parents[1]
PACKAGES = ["benchmarks", "lit_modules", "datamodules"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imports(path):
    """Gives every module that the file imports, also within functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


GRAPH = {module: set(imports(path)) for module, path in FILES.items()}


def test_there_is_no_import_circle():
    order = list(TopologicalSorter(GRAPH).static_order())
    assert order.index("datamodules.task") < order.index("benchmarks.cli")


def test_imports_point_one_way():
    def level(module):
        return PACKAGES.index(module.partition(".")[0])

    pairs = [(module, imported) for module in GRAPH for imported in GRAPH[module] & FILES.keys()]
    assert [(module, imported) for module, imported in pairs if level(imported) < level(module)] == []


def test_every_imported_package_is_declared():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [name for names in project["optional-dependencies"].values() for name in names]
    declared = set(map(normal, project["dependencies"] + extras))
    imported = {name.partition(".")[0] for names in GRAPH.values() for name in names}
    owners = packages_distributions()
    foreign = imported - {*PACKAGES, *sys.stdlib_module_names}
    assert {name for name in foreign if not declared & set(map(normal, owners.get(name, [name])))} == set()


@pytest.mark.parametrize("module", methods.BUILT_IN)
def test_the_registry_says_what_each_class_declares(module):
    assert methods.BUILT_IN[module] == methods.declared_by(module)


def test_resolving_settings_imports_no_torch():
    code = (
        "import sys; from benchmarks.config import Request, resolve\n"
        "for task in ('esci', 'bundles'):\n"
        "    for method in Request.of().declared('methods'):\n"
        "        resolve(Request.of(task=task, method=method))\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
