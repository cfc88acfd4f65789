import pytest

import tfsafeops as tso
from tests.cli.launch import ROOT, environment, python, tfsafeops
from tfsafeops._startup import started_as_command


@pytest.fixture
def tripwire(tmp_path):
    """An environment in which importing TensorFlow ends the process with status 42."""
    (tmp_path / "tensorflow.py").write_text("raise SystemExit(42)")
    return environment(tmp_path, ROOT)


def test_the_command_starts_without_tensorflow(tmp_path, tripwire):
    script = tmp_path / "bin" / "tfsafeops"
    script.parent.mkdir()
    script.write_text("from tfsafeops._cli.main import main; main()")
    for result in (tfsafeops("--version", env=tripwire), python(script, "--version", env=tripwire)):
        assert (result.returncode, result.stdout) == (0, f"tfsafeops {tso.__version__}\n")


def test_a_program_loads_the_library_at_once(tmp_path, tripwire):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "__init__.py").write_text("import tfsafeops")
    for start in (["-c", "import tfsafeops"], ["-m", "job"], [tmp_path / "job" / "__init__.py"]):
        assert python(*start, env=tripwire).returncode == 42


def test_it_is_false_once_the_import_is_over(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/usr/bin/tfsafeops"])
    assert not started_as_command()
