"""Cythonize once, then compile every module once per instruction set.

FASTNN_TARGETS (a comma-separated list) builds only some targets, for quick rebuilds.
"""

import os
import platform
import sys
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
TARGETS = {
    "x86_64": {"baseline": [], "avx2": AVX2, "avx512": AVX512},
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}.get(os.environ.get("FASTNN_MACHINE", platform.machine()), {"baseline": []})

FLAGS = [
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-Wno-maybe-uninitialized",  # set off by the way that Cython spells loops and structs
    "-Wno-sign-compare",
    "-fno-wrapv",  # Python's own -fwrapv keeps loops from being simplified
    # `cdef inline` must really inline: that is how a loop's constant bounds reach its body.
    "-DCYTHON_INLINE=inline __attribute__((always_inline))",
    "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION",
]
DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "boundscheck": False,
    "cdivision": True,
    "wraparound": False,
}
HEADER = "fastnn/_kernels/simd.h"
PROBE = "fastnn._cpu"  # runs before a target is chosen, so it is built once


def extension(name, source, flags):
    return Extension(
        name,
        [str(source)],
        include_dirs=[numpy.get_include(), str(Path(HEADER).parent)],
        extra_compile_args=FLAGS + flags,
        depends=[HEADER],
    )


def for_target(module, target):
    """The module's C file under a path of the target's own, so that object files never clash."""
    source = Path(module.sources[0])
    copy = Path("build", target, source.relative_to("build/cython"))
    if not copy.exists() or copy.stat().st_mtime < source.stat().st_mtime:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.read_bytes())
    name = module.name.replace("fastnn", f"fastnn._targets.{target}", 1)
    return extension(name, copy, TARGETS[target])


def extensions():
    wanted = os.environ.get("FASTNN_TARGETS", ",".join(TARGETS)).split(",")
    modules = cythonize("fastnn/**/*.pyx", build_dir="build/cython", compiler_directives=DIRECTIVES)
    for module in modules:
        if module.name == PROBE:
            yield extension(PROBE, module.sources[0], [])
        else:
            yield from (for_target(module, target) for target in wanted)


class BuildWithOpenMP(build_ext):
    """Builds in parallel, with OpenMP if the compiler has it."""

    def build_extensions(self):
        self.parallel = self.parallel or os.cpu_count()
        apple = sys.platform == "darwin"
        compile_flags = ["-Xpreprocessor", "-fopenmp"] if apple else ["-fopenmp"]
        link_flags = ["-lomp"] if apple else ["-fopenmp"]
        if self.compiles_openmp(compile_flags, link_flags):
            for module in self.extensions:
                module.extra_compile_args += compile_flags
                module.extra_link_args += link_flags
        else:
            self.warn("this compiler has no OpenMP: fastnn will run on one thread")
        super().build_extensions()

    def compiles_openmp(self, compile_flags, link_flags):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(objects, "a.so", folder, extra_postargs=link_flags)
            except (CompileError, LinkError):
                return False
        return True

    def copy_file(self, source, destination, *args, **kwargs):
        # An in-place build copies into target folders that the source tree does not have.
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        return super().copy_file(source, destination, *args, **kwargs)


setup(ext_modules=list(extensions()), cmdclass={"build_ext": BuildWithOpenMP})
