"""Installs a copy of the project, and runs it from a folder that has no checkout in sight."""

import configparser
import re
import shutil
import subprocess

import pytest
from packaging.requirements import Requirement

from tests.cli.launch import CAPTURED, ROOT, environment, python
from tests.support import TF1

OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    copy = tmp_path / "source"
    built = shutil.ignore_patterns("__pycache__", "*.so")
    for folder in ("tfsafeops", "tests", "benchmarks"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=built)
    for path in (path for path in ROOT.iterdir() if path.is_file() and path.name != ".git"):
        shutil.copy(path, copy)
    return copy


def pip(*arguments, **variables):
    result = python("-m", "pip", *arguments, *OFFLINE, env=environment("", **variables))
    assert result.returncode == 0, result.stderr


def as_wheel(source):
    """By way of the source distribution, which must hold all that the kernel is built from."""
    assert python("setup.py", "sdist", cwd=source, env=environment("")).returncode == 0
    pip("wheel", "--wheel-dir", source / "dist", next((source / "dist").glob("*.tar.gz")))
    return next((source / "dist").glob("tfsafeops-*.whl"))


def as_git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run(["git", *command], cwd=source, check=True, **CAPTURED)
    return f"git+{source.as_uri()}"


once = pytest.mark.skipif(not TF1, reason="a URL gives the wheel's files, on any TensorFlow")


@pytest.mark.slow
@pytest.mark.parametrize("package", [as_wheel, pytest.param(as_git_url, marks=once)])
def test_the_installed_demo_learns_and_finds_the_odd_passage(tmp_path, source, package):
    site, home = tmp_path / "site", tmp_path / "home"
    # Only the wheel is built with a compiler at hand.
    pip("install", "--target", site, package(source), CC="no-compiler", CXX="no-compiler")
    shutil.rmtree(source)
    has_kernel = package is as_wheel and bool(shutil.which("g++"))
    assert len(list(site.glob("tfsafeops/_kernel/native*.so"))) == has_kernel
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "tfsafeops"}
    assert (site / "tfsafeops" / "py.typed").exists()
    modules = [
        {path.relative_to(top) for path in top.glob("tfsafeops/**/*.py")} for top in (site, ROOT)
    ]
    assert modules[0] == modules[1]

    home.mkdir()
    usual = "the quick brown fox jumps over the lazy old dog."
    odd = "Zqé7Xé9Kw#Jé4Vy%Qé2Zx&Wé8Kq@Xé5Jz!Vé3Qw?Yé6Zk+Ké"
    (home / "text.txt").write_bytes((usual * 100 + odd + usual * 100).encode("utf-16"))
    start = [site / "bin" / "tfsafeops"] if package is as_wheel else ["-m", "tfsafeops"]
    # The fewest steps, on any machine, since the ranking changes as the model learns.
    demo = ["demo", "--text", "text.txt", "--seconds", 0.0001]
    result = python(*start, *demo, cwd=home, env=environment(site, PYTHONIOENCODING="ascii"))

    assert result.returncode == 0, result.stderr
    assert all(line.startswith("Training") for line in result.stderr.splitlines() if line)
    assert "100%" in result.stderr
    assert ("compiled kernel" in result.stdout) == has_kernel
    first, last = re.search(r"from (\S+) to (\S+) bits", result.stdout).groups()
    assert float(last) < float(first)
    assert "match tf.gradients" in result.stdout
    first, second = result.stdout.splitlines()[-2:]
    assert first.endswith(ascii(odd)) and second.endswith(ascii(usual))


def requirements(python_version, key="install_requires", section="options"):
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    listed = map(Requirement, settings[section][key].strip().splitlines())
    return {
        each.name: each.specifier
        for each in listed
        if not each.marker or each.marker.evaluate({"python_version": python_version})
    }


@pytest.mark.parametrize("python_version", ["3.10", "3.11", "3.13"])
def test_an_installed_tensorflow_2_is_left_alone(python_version):
    needs = requirements(python_version)
    assert all(f"2.{minor}.1" in needs["tensorflow"] for minor in range(15, 23))
    assert not {"tf-keras", "keras", "protobuf"} & set(needs)
    assert "tf-keras" in requirements(python_version, "tf-keras", "options.extras_require")


def test_tensorflow_1_comes_with_python_37_alone():
    assert requirements("3.7")["tensorflow"] == "==1.15.5"
    assert not any("tensorflow" in requirements(version) for version in ("3.6", "3.8", "3.9"))
