"""Compile each module that has a .pxd beside it. Everything else is in pyproject.toml."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGES = ("protocol", "store", "replication", "node")
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "infer_types": True}

# Cython finds a cimported module by its full name, so the folders must appear under `kerolox`.
include = Path("build/cython/include")
(include / "kerolox").mkdir(parents=True, exist_ok=True)
for package in PACKAGES:
    if not (link := include / "kerolox" / package).is_symlink():
        link.symlink_to(Path("../../../..", package))

sources = [path.with_suffix(".py") for package in PACKAGES for path in sorted(Path(package).rglob("*.pxd"))]
extensions = [
    Extension(
        ".".join(("kerolox", *path.with_suffix("").parts)), [str(path)], extra_compile_args=["-O2", "-g0"]
    )
    for path in sources
]
setup(
    ext_modules=cythonize(
        extensions, build_dir="build/cython", include_path=[str(include)], compiler_directives=DIRECTIVES
    )
)
