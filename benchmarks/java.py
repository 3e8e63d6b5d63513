"""Fetch jars and build programs into build/, once."""

import fcntl
import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.errors import BenchmarkError

BUILD = Path(__file__).resolve().parent.parent / "build"
INSTALL_JAVA = "apt-get install default-jdk-headless maven"


def has_java() -> bool:
    return all(shutil.which(program) for program in ("java", "javac", "mvn"))


def built(name: str, sources: Sequence[Path], command: Callable[[str], list[str]]) -> Path:
    """What the command makes at the path that it is given. It runs again only when a source changes."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    path = BUILD / f"{name}-{digest.hexdigest()[:12]}"
    BUILD.mkdir(exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests run side by side, and Maven's cache takes one writer.
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
                words = command(f"{scratch}/out")
                done = subprocess.run(words, cwd=sources[0].parent, capture_output=True, text=True)
                if done.returncode:
                    raise BenchmarkError(f"`{' '.join(words)}` failed:\n{done.stdout}{done.stderr}")
                Path(scratch, "out").rename(path)
    return path


def class_path(name: str, pom: Path, *options: str) -> str:
    """`name` must tell apart the results of different `options`."""
    if not has_java():
        raise BenchmarkError(f"RocketMQ needs a JDK and Maven; run `{INSTALL_JAVA}`")
    maven = ["mvn", "--quiet", "--batch-mode", "--file", str(pom), *options, "dependency:copy-dependencies"]
    return str(
        built(name, [pom], lambda out: [*maven, "-DincludeScope=runtime", f"-DoutputDirectory={out}"]) / "*"
    )
