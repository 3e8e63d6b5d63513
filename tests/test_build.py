"""What setup.py builds, and which form then runs, on a kernel of three tiny modules."""

import os
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from kerolox.protocol.kernel import FORCE_VARIABLE, PACKAGES
from tests.admin.shell import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc: apt-get install gcc python3-dev")

KERNEL = {
    "protocol/width.pxd": "ctypedef unsigned char Number\n",
    "node/add.pxd": "from kerolox.protocol.width cimport Number\ncpdef Number add(Number a, Number b)\n",
    "node/add.py": "def add(a, b):\n    return a + b\n",
    "node/other.pxd": "cpdef int one()\n",
    "node/other.py": "def one():\n    return 1\n",
}
# The sum wraps around only in compiled code, and only while a Number is one byte.
REPORT = """
from kerolox.node.add import add
from kerolox.protocol.kernel import describe_form
print(add(200, 100), describe_form())
"""


class Checkout:
    def __init__(self, root):
        self.root = root
        self.env = {name: value for name, value in os.environ.items() if name != FORCE_VARIABLE}

    def build(self, **env):
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        env = self.env | {"CFLAGS": "-O0"} | env
        return subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True)

    def report(self, **env):
        command = [sys.executable, "-B", "-S", "-c", REPORT]
        return subprocess.check_output(command, cwd=self.root.parent, env=self.env | env, text=True).strip()

    def edit(self, name, old, new):
        """As `cp -p` might: the file's time goes back."""
        path = self.root / name
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, (1e9, 1e9))

    def binary(self, module):
        return self.root / f"{module}{EXTENSION_SUFFIXES[0]}"


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "kerolox"
    for package in PACKAGES:
        (root / package).mkdir(parents=True)
    for name in ("setup.py", "protocol/__init__.py", "protocol/kernel.py", "node/__init__.py"):
        shutil.copy(ROOT / name, root / name)
    for name, text in KERNEL.items():
        (root / name).write_text(text)
    return Checkout(root)


def test_an_edit_is_never_shadowed_and_rebuilds_only_what_it_reaches(checkout):
    assert checkout.report() == "300 interpreted: not built yet"
    assert checkout.build().returncode == 0
    assert checkout.report() == "44 compiled"
    assert checkout.report(**{FORCE_VARIABLE: "1"}) == f"300 interpreted: {FORCE_VARIABLE} is set"
    untouched = checkout.binary("node/other").stat().st_mtime_ns

    checkout.edit("node/add.py", "a + b", "a - b")
    assert checkout.report() == "100 interpreted: node/add.py has changed since the build"
    checkout.edit("node/add.py", "a - b", "a + b")
    assert checkout.report() == "44 compiled"

    checkout.edit("protocol/width.pxd", "char", "int")
    assert checkout.report() == "300 interpreted: protocol/width.pxd has changed since the build"
    assert "other.py" not in checkout.build().stdout
    assert checkout.report() == "300 compiled"
    assert checkout.binary("node/other").stat().st_mtime_ns == untouched

    checkout.binary("node/other").unlink()
    assert checkout.report().endswith(" is missing")
    (checkout.root / "node/add.pxd").unlink()
    checkout.edit("node/add.py", "a + b", "a * b")
    assert checkout.report() == "20000 interpreted: node/add.pxd has changed since the build"
    assert checkout.build().returncode == 0
    assert checkout.report() == "20000 compiled"


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (None, "no C compiler"),
        ('exec gcc $(printf "%s\\n" "$@" | grep -v ^-I)', "no Python headers"),
    ],
)
def test_a_machine_that_cannot_compile_gets_the_interpreted_form(checkout, tmp_path, compiler, reason):
    if compiler:
        (tmp_path / "cc").write_text(f"#!/bin/sh\n{compiler}\n")
        (tmp_path / "cc").chmod(0o755)
    done = checkout.build(CC=str(tmp_path / "cc"))
    assert done.returncode == 0, done.stderr
    assert checkout.report() == f"300 interpreted: {reason}"


@pytest.mark.parametrize(
    ("mistake", "error"),
    [("cpdef Unknown one()", "Unknown"), ('cdef extern from "absent.h": pass\ncpdef int one()', "absent.h")],
)
def test_an_error_in_our_source_fails_the_build(checkout, mistake, error):
    checkout.edit("node/other.pxd", "cpdef int one()", mistake)
    done = checkout.build()
    assert done.returncode != 0
    assert error in done.stderr


@pytest.mark.parametrize("package", PACKAGES)
def test_each_package_of_the_kernel_has_the_form_chosen_before_its_modules_load(package):
    program = f"import sys, kerolox.{package}; assert 'kerolox.protocol.kernel' in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
