"""Compile the kernel: each module that has a .pxd file beside it. Everything else is in pyproject.toml.

A machine that cannot compile any extension gets the interpreted form. Once it has shown that it can,
every error is ours, and fails the build.
"""

import filecmp
import hashlib
import os
import runpy
import shlex
import shutil
import sys
from contextlib import chdir
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import SimpleNamespace

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

kernel = SimpleNamespace(**runpy.run_path("protocol/kernel.py"))

DIRECTIVES = {"language_level": 3, "annotation_typing": False, "infer_types": True, "warn.unreachable": False}
C_FLAGS = ["-O3", "-g0", "-fwrapv", *shlex.split(os.environ.get("CFLAGS", ""))]  # The last flag wins.
JOBS = os.cpu_count() or 1
NEEDS = {
    "stdlib.h": kernel.Interpreted("no C compiler", "get one (`apt install gcc python3-dev`)"),
    "Python.h": kernel.Interpreted("no Python headers", "get them (`apt install python3-dev`)"),
}

SOURCES = kernel.read_sources(Path())
# Each way of building has its own folder, so that none takes another's objects for its own.
_WAY = repr((DIRECTIVES, C_FLAGS, os.environ.get("CC"), sys.version))
WORK = Path("build/kernel", hashlib.sha256(_WAY.encode()).hexdigest()[:12])


class BuildKernel(build_ext):
    obstacle = None

    def run(self):
        target = Path() if self.inplace else Path(self.build_lib, "kerolox")
        if sys.platform == "linux" and sys.implementation.name == "cpython":
            asked = self.inplace, self.build_lib
            self.inplace, self.build_lib, self.build_temp = False, str(WORK / "lib"), str(WORK / "objects")
            self.parallel = JOBS
            super().run()
            self.inplace, self.build_lib = asked
        else:
            self.obstacle = kernel.Interpreted("not CPython on Linux", "use that")
        if self.obstacle:
            self.warn(f"{self.obstacle.reason}, so Kerolox will run interpreted")
        install_binaries(target, self.obstacle)

    def build_extensions(self):
        self.obstacle = next((why for header, why in NEEDS.items() if not self.can_build_with(header)), None)
        if not self.obstacle:
            translate(self.extensions)
            super().build_extensions()

    def can_build_with(self, header):
        WORK.mkdir(parents=True, exist_ok=True)
        (probe := WORK / "probe.c").write_text(f"#include <{header}>\n")
        try:
            objects = self.compiler.compile([str(probe)], self.build_temp)
            self.compiler.link_shared_object(objects, "probe.so", self.build_temp)
        except CCompilerError:
            return False
        return True


def translate(extensions):
    """Point each extension at its C. Only what an edit reaches is translated again.

    Cython reads a copy of the source, in which the folders lie under `kerolox` as cimports need. It goes
    by the times of files, and a copy's time moves exactly when its content does.
    """
    from Cython.Build import cythonize

    folder = WORK / "source"
    copies = {folder / "kerolox" / name: text for name, text in SOURCES.items()}
    for gone in {*folder.rglob("*.py"), *folder.rglob("*.pxd")} - copies.keys():
        gone.unlink()
    for copy, text in copies.items():
        if not copy.exists() or copy.read_bytes() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(text)
    with chdir(folder):
        modules = [Extension(each.name, [f"kerolox/{each.sources[0]}"]) for each in extensions]
        cythonize(modules, nthreads=JOBS, include_path=["."], compiler_directives=DIRECTIVES)
    for each in extensions:
        each.sources = [str((folder / "kerolox" / each.sources[0]).with_suffix(".c"))]


def install_binaries(target, obstacle):
    """Leave exactly this build's binaries below `target`. No stamp vouches for them while they change."""
    stamp = target / kernel.STAMP
    built = {
        target / name: WORK / "lib/kerolox" / name for name in kernel.binaries_of({} if obstacle else SOURCES)
    }
    found = {
        path for package in kernel.PACKAGES for path in (target / package).rglob(f"*{EXTENSION_SUFFIXES[0]}")
    }
    current = {path for path in found & built.keys() if filecmp.cmp(path, built[path], shallow=False)}
    for path in found - current:
        stamp.unlink(missing_ok=True)
        path.unlink()  # A running node may have it mapped, so it is never overwritten.
    for path in built.keys() - current:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(built[path], path)
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.write_text(kernel.make_stamp(SOURCES, obstacle))


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildKernel},
        ext_modules=[
            Extension(f"kerolox.{name[:-3].replace('/', '.')}", [name], extra_compile_args=C_FLAGS)
            for name in SOURCES
            if name.endswith(".py")
        ],
    )
