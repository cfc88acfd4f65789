"""scripts/find-python, on machines made of stand-in programs."""

import shutil
import subprocess

import pytest

from tests.cli.launch import CAPTURED, ROOT


def stand_in_python(version):
    """Passes the script's check for its own version alone."""
    mark = {"3.6": "== (3, 6)", "3.7": "== (3, 7)", "3.11": "(3, 10) <="}[version]
    return f'case "$2" in *"{mark}"*) echo "$0";; *) exit 1;; esac'


@pytest.fixture
def machine(tmp_path):
    def find(wanted, programs):
        for name, body in programs.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        variables = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
        command = [tmp_path / "scripts" / "find-python", wanted]
        result = subprocess.run(command, env=variables, **CAPTURED)
        return result.stdout.strip().replace(f"{tmp_path}/", ""), result

    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "bin").mkdir()
    for tool in ("dirname", "mkdir", "cp"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return find


CURRENT = {"bin/python3": stand_in_python("3.11")}
CREATES = 'mkdir -p "$5/bin" && cp "$HOME/packaged" "$5/bin/python"'


@pytest.mark.parametrize(
    "programs, expected",
    [
        ({"bin/python3.7": stand_in_python("3.7")}, "bin/python3.7"),
        (
            {"bin/python3.7": "exit 127", ".pyenv/versions/3.7/bin/python": stand_in_python("3.7")},
            ".pyenv/versions/3.7/bin/python",
        ),
        ({"bin/conda": CREATES, "packaged": stand_in_python("3.7")}, ".python37/bin/python"),
        ({"bin/micromamba": "exit 1"}, "bin/python3"),
    ],
    ids=["on PATH", "in pyenv", "from conda", "not to be had"],
)
def test_python_37_is_preferred(machine, programs, expected):
    assert machine("any", {**CURRENT, **programs})[0] == expected


def test_python_36_is_found_or_created_beside_37(machine):
    programs = {"bin/python3.7": stand_in_python("3.7"), "packaged": stand_in_python("3.6")}
    assert "pyenv install 3.6" in machine("py36", programs)[1].stderr
    assert machine("py36", {"bin/conda": CREATES})[0] == ".python36/bin/python"


def test_without_a_python_it_says_what_to_install(machine):
    found, result = machine("1", CURRENT)
    assert result.returncode == 1 and not found and "pyenv install 3.7" in result.stderr
