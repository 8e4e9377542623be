"""The kernel tests on processors that this x86-64 machine is not, under qemu-user."""

import sys

import pytest
from building import KERNEL_TESTS, PYTEST, Environment, build, distribution, run
from pages import ROOT

ARM_ROOT = ROOT / "build" / "arm64-root"
DEBIAN, PYTHON = "bookworm", "3.11"  # a release, and the Python that it has
SMALL_CASES = ["--hypothesis-profile=emulated", "-m", "not large"]


def check_kernels(python, target, **where):
    where |= {"OMP_NUM_THREADS": 2, "OPENBLAS_NUM_THREADS": 1, "OPENBLAS_CORETYPE": ""}
    assert f"target: {target}\nthreads: 2" in run(*python, "-m", "fastnn", **where)
    run(*python, *PYTEST, *SMALL_CASES, *KERNEL_TESTS, **where)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    return environment.install("--compile", distribution("*.whl"), "pytest", "hypothesis")


@pytest.mark.parametrize(("processor", "target"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_the_wheel_on_an_older_processor(installed, processor, target):
    python = ["qemu-x86_64", "-cpu", processor, installed.python]
    check_kernels(python, target, cwd=installed.folder)


def unpack_arm_python():
    """Debian's Python for 64-bit Arm, with the packages that the kernel tests need."""
    partial = ARM_ROOT.with_suffix(".partial")
    run("rm", "-rf", partial, cwd=ROOT)
    partial.mkdir(parents=True)
    debs = "--include=python3,libpython3-dev,libgomp1,libstdc++6"
    run("mmdebstrap", "--variant=extract", "--architectures=arm64", debs, DEBIAN, partial, cwd=ROOT)
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_28")]
    run(
        *(sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", *platforms),
        *("--python-version", PYTHON, "--target", partial / "usr/lib/python3/dist-packages"),
        *("numpy", "joblib", "safetensors", "tqdm", "pytest", "hypothesis"),
        cwd=ROOT,
    )
    partial.rename(ARM_ROOT)


def test_the_neon_build():
    if not ARM_ROOT.exists():
        unpack_arm_python()
    headers = ARM_ROOT / "usr/include"
    folder = build(
        "arm64",
        FASTNN_TARGETS="neon",
        CC="aarch64-linux-gnu-gcc",
        LDSHARED="aarch64-linux-gnu-gcc -shared",
        CFLAGS=f"-DNDEBUG -I{headers}/python{PYTHON} -idirafter {headers}",
        SETUPTOOLS_EXT_SUFFIX=".so",
    )
    python = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ARM_ROOT, ARM_ROOT / "usr/bin/python3"]
    check_kernels(python, "neon", cwd=folder)
