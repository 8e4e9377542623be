"""What `make wheel` leaves in dist/, installed into empty environments outside the checkout.

OLDEST_PYTHON and NEWEST_PYTHON name those interpreters, if they are not on the PATH as python3.x.
"""

import ast
import os
import re
import zipfile
from importlib.metadata import metadata

import pytest
from building import PYTEST, Environment, attempt, distribution
from packaging.requirements import Requirement
from pages import ROOT

import fastnn as nn


@pytest.fixture(scope="module")
def wheel():
    return distribution("*manylinux*.whl")


def check_readme_example(environment):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    printed = environment.install("scikit-learn").run("-c", example[1])
    assert ast.literal_eval(printed.splitlines()[-1])["accuracy"] > 0.85


def test_the_wheel_is_small_and_whole(wheel):
    assert wheel.stat().st_size < 5_000_000
    names = zipfile.ZipFile(wheel).namelist()
    stubs = {str(stub.relative_to(ROOT)) for stub in ROOT.glob("fastnn/**/*.pyi")}
    assert {"fastnn/py.typed", *stubs} <= set(names)
    assert any(re.fullmatch(r"fastnn_cpu\.libs/libgomp-.*", name) for name in names)
    assert any(name.endswith("licenses/libgomp.txt") for name in names)
    assert not [name for name in names if name.endswith((".c", ".h", ".pyx", ".pxd"))]


def test_the_wheel_needs_no_compiler_and_no_optional_package(wheel, tmp_path):
    environment = Environment(tmp_path).install("--only-binary=:all:", wheel)
    assert f"target: {nn.cpu_target()}" in environment.run("-m", "fastnn")
    assert "needs the package scikit-learn" in (
        attempt(environment.python, "-c", "import fastnn.sklearn", cwd=tmp_path).stdout
    )
    check_readme_example(environment)


def test_a_git_url_with_a_compiler_that_has_no_openmp(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    quickly = {"FASTNN_TARGETS": "baseline", "FASTNN_FLAGS": "-O0"}
    environment = Environment(tmp_path).install(f"git+{ROOT.as_uri()}", CC=compiler, **quickly)
    status = environment.run("-m", "fastnn", OMP_NUM_THREADS=2)
    assert "threads: 1 (built without OpenMP)" in status
    check_readme_example(environment)


@pytest.mark.parametrize("end", ["OLDEST", "NEWEST"])
def test_the_sdist_at_either_end_of_the_versions_that_we_claim(end, tmp_path):
    """The oldest Python also gets the oldest release of every dependency, optional or not."""
    claims = metadata("fastnn-cpu")
    versions = re.findall(r"Python :: (3\.\d+)", " ".join(claims.get_all("Classifier")))
    version = versions[0 if end == "OLDEST" else -1]
    environment = Environment(tmp_path, os.environ.get(f"{end}_PYTHON", f"python{version}"))
    assert environment.run("--version").startswith(f"Python {version}.")
    oldest = [
        f"{needed.name}{needed.specifier}".replace(">=", "==")
        for needed in map(Requirement, claims.get_all("Requires-Dist"))
    ]
    environment.install(
        distribution("*.tar.gz"),
        *("--group", f"{ROOT}/pyproject.toml:test", "--prefer-binary"),
        "--no-cache-dir",  # or pip would reuse the wheel of an earlier sdist of the same name
        *(oldest if end == "OLDEST" else []),
        FASTNN_TARGETS=nn.cpu_target(),
    )
    check_readme_example(environment)
    environment.run(*PYTEST, ROOT / "tests")
