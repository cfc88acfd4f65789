"""Imports run downward, and every public name has a type and a quick test."""

import ast
import re

import pytest

import tfsafeops as tso
from tests.cli.launch import ROOT, environment, python

# Each may import those before it.
LAYERS = """
    errors _startup _old_paths _text _kernel _tf _graph _backprop _forms _ops _analysis _per_example
    _recurrence _cells _layers _checkpoints _privacy _adoption _audit
    _stored _api __init__ _cli __main__
""".split()  # noqa: SIM905


def parsed(path):
    return ast.parse(path.read_text("utf-8"))


@pytest.fixture(scope="module")
def imports():
    """Each module's imports from the package, also those in functions and for type checkers."""
    paths = {
        re.sub(r"\.__init__$", "", ".".join(path.relative_to(ROOT).with_suffix("").parts)): path
        for path in ROOT.glob("tfsafeops/**/*.py")
    }

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            return [member if member in paths else node.module for member in members]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    return {
        module: {name for node in ast.walk(parsed(path)) for name in imported(node)} & set(paths)
        for module, path in paths.items()
    }


def test_imports_run_downward(imports):
    def height(module):
        return LAYERS.index(f"{module}.__init__".split(".")[1])

    pairs = [(module, other) for module in imports for other in imports[module]]
    assert len(pairs) > len(imports)
    assert [pair for pair in pairs if height(pair[1]) > height(pair[0])] == []


def test_no_import_circle(imports):
    cleared = set()

    def visit(trail):
        *before, module = trail
        assert module not in before, " -> ".join(trail[trail.index(module) :])
        if module not in cleared:
            for other in sorted(imports[module]):
                visit([*trail, other])
            cleared.add(module)

    for module in sorted(imports):
        visit([module])


def test_the_patch_loads_no_keras(imports):
    """`tfsafeops run` imports it before the program has chosen one."""
    imports = {**imports, "tfsafeops._adoption.cell_hooks": set()}  # which imports when called
    loaded = ["tfsafeops._adoption.patch"]
    for module in loaded:
        loaded += imports[module] - set(loaded)
    assert "tfsafeops._backprop.gradients" in loaded and "tfsafeops._tf.keras" not in loaded


def is_slow(nodes):
    return any(getattr(part, "attr", None) == "slow" for node in nodes for part in ast.walk(node))


def names_in_quick_tests(path):
    """Return each NAME in `tso.NAME`, in the file's quick tests and in what they use of it."""
    defined = {}
    for node in parsed(path).body:
        for target in getattr(node, "targets", [node]):
            defined[getattr(target, "id", getattr(target, "name", ""))] = node
    if "pytestmark" in defined and is_slow([defined["pytestmark"]]):
        return set()
    tests = [name for name in defined if name.startswith("test_")]
    pending = [name for name in tests if not is_slow(defined[name].decorator_list)]
    found = set()
    while pending:
        for node in ast.walk(defined.pop(pending.pop(), ast.Pass())):
            if isinstance(node, ast.Name):
                pending.append(node.id)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "tso":
                found.add(node.attr)
    return found


def test_every_public_name_has_a_quick_test():
    files = [path for path in ROOT.glob("tests/*/**/test_*.py") if path.name != "test_pickles.py"]
    tested = set().union(*map(names_in_quick_tests, files))
    assert sorted(set(tso.__all__) - tested) == []


@pytest.mark.slow
def test_a_users_mypy_sees_every_signature(tmp_path):
    pytest.importorskip("mypy")
    lines = ["import tfsafeops as tso", *(f"reveal_type(tso.{name})" for name in tso.__all__)]
    (tmp_path / "program.py").write_text("\n".join(lines))
    options = ["--config-file=", "--strict", "--no-site-packages", "--follow-imports=silent"]
    env = environment(MYPYPATH=str(ROOT))
    result = python("-m", "mypy", *options, "program.py", cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stdout
    types = re.findall('Revealed type is "(.*)"', result.stdout)
    assert len(types) == len(tso.__all__)
    assert [name for name, found in zip(tso.__all__, types) if not found.startswith("def ")] == []
