"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re

from tests.helpers import ROOT

LAYERS = ("cache", "checkpoints", "cli", "datasets", "integrations", "interop", "server")
OS_SPECIFIC = re.compile(
    r"import (fcntl|mmap|resource|platform|_signal)\b|/proc/|/sys/|sys\.platform|libc\b"
    r"|os\.(O_DIRECT|RWF_|posix_fadvise|preadv|memfd_create|sched_|fsync)"
)


def nodes_in(paths):
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def nodes_in_layers():
    return nodes_in(path for layer in LAYERS for path in (ROOT / "casstore" / layer).rglob("*.py"))


def test_the_core_exports_just_what_the_layers_use():
    def imported(nodes, wanted):
        imports = [node for _, node in nodes if isinstance(node, ast.ImportFrom)]
        return {alias.name for node in imports if wanted(node.module) for alias in node.names}

    exported = imported(nodes_in([ROOT / "casstore/_core.py"]), bool)
    assert exported == imported(nodes_in_layers(), "casstore._core".__eq__)


def test_no_layer_reaches_through_a_part_of_the_repository():
    chain = re.compile(r"(repository|Repository\.of\(\w+\))\.\w+\.\w+$")
    attributes = [each for each in nodes_in_layers() if isinstance(each[1], ast.Attribute)]
    assert [
        (path.name, at.lineno) for path, at in attributes if chain.search(ast.unparse(at))
    ] == []


def test_calls_that_only_some_systems_have_lie_in_one_package():
    found = {
        str(path.relative_to(ROOT).parent)
        for path in (ROOT / "casstore").rglob("*.py")
        if OS_SPECIFIC.search(path.read_text())
    }
    assert found == {"casstore/_runtime"}
