"""Cythonize once, then compile every kernel once per instruction set.

FASTNN_TARGETS  builds only these targets (a comma-separated list).
FASTNN_FLAGS    follows all other flags of the compiler and the linker, and so overrides them.
"""

import os
import platform
import shlex
import shutil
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
TARGETS = {"baseline": [], "avx2": AVX2, "avx512": AVX512, "neon": []}
NATIVE = "neon" if platform.machine() in ("aarch64", "arm64") else "baseline,avx2,avx512"

FLAGS = [
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-Wno-uninitialized",  # set off by the way that Cython spells loops and structs
    "-Wno-sign-compare",
    "-Wno-unused-function",
    "-fno-wrapv",  # Python's own -fwrapv keeps loops from being simplified
    # `cdef inline` must really inline: that is how a loop's constant bounds reach its body.
    "-DCYTHON_INLINE=inline __attribute__((always_inline))",
    "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION",
]
EXTRA_FLAGS = shlex.split(os.environ.get("FASTNN_FLAGS", ""))
DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "boundscheck": False,
    "cdivision": True,
    "wraparound": False,
}
HEADER = Path("fastnn/_kernels/simd.h")
SOURCES = {".".join(path.with_suffix("").parts): path for path in Path("fastnn").rglob("*.pyx")}
RUNTIME = "fastnn._cython"  # Cython's own support code, which every module would otherwise repeat
BUILT_ONCE = {RUNTIME, "fastnn._cpu"}  # these run before a target is chosen
GENERATED = Path("build/cython")


class Module(Extension):
    """One module's build for one target, or for all of them."""

    def __init__(self, module, target=None):
        super().__init__(
            module.replace("fastnn", f"fastnn._targets.{target}", 1) if target else module,
            sources=[],  # known once Cython has run, which an sdist need not wait for
            include_dirs=[numpy.get_include(), str(HEADER.parent)],
            extra_compile_args=FLAGS + (TARGETS[target] if target else []) + EXTRA_FLAGS,
            extra_link_args=list(EXTRA_FLAGS),
            depends=[str(HEADER)],
        )
        self.module, self.target = module, target

    def use_source(self, generated):
        """Takes the C file under a path of the target's own, so that object files never clash."""
        source = Path("build", self.target or "common", Path(generated).relative_to(GENERATED))
        source.parent.mkdir(parents=True, exist_ok=True)
        self.sources = [str(shutil.copy2(generated, source))]


def modules():
    targets = os.environ.get("FASTNN_TARGETS", NATIVE).replace(",", " ").split()
    for module in sorted([RUNTIME, *SOURCES]):
        for target in [None] if module in BUILT_ONCE else targets:
            yield Module(module, target)


def generate_c(jobs):
    """Each module's C file."""
    generated = cythonize(
        [Extension(RUNTIME, []), *map(str, SOURCES.values())],
        build_dir=str(GENERATED),
        compiler_directives=DIRECTIVES,
        shared_utility_qualified_name=RUNTIME,
        nthreads=jobs,
        quiet=True,
    )
    return {module.name: module.sources[0] for module in generated}


class Build(build_ext):
    """Builds in parallel, with OpenMP if the compiler has it."""

    def build_extensions(self):
        self.parallel = self.parallel or min(os.cpu_count(), 16)
        generated = generate_c(self.parallel)
        compile_flags, link_flags = self.openmp_flags()
        for extension in self.extensions:
            extension.use_source(generated[extension.module])
            extension.extra_compile_args += compile_flags
            extension.extra_link_args += link_flags
        super().build_extensions()

    def openmp_flags(self):
        apple = sys.platform == "darwin"
        compile_flags = ["-Xpreprocessor", "-fopenmp"] if apple else ["-fopenmp"]
        link_flags = ["-lomp"] if apple else ["-fopenmp"]
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint probe(void) { return omp_pause_hard; }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(objects, "a.so", folder, extra_postargs=link_flags)
            except (CompileError, LinkError):
                self.warn("this compiler has no OpenMP 5: fastnn will run on one thread")
                return [], []
        return compile_flags, link_flags

    def copy_file(self, source, destination, *args, **kwargs):
        # An in-place build copies into target folders that the source tree does not have.
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        return super().copy_file(source, destination, *args, **kwargs)


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(ext_modules=list(modules()), cmdclass={"build_ext": Build})
