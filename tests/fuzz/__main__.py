"""`make fuzz`: build the kernel with AddressSanitizer and coverage, and run atheris on each target."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atheris
import click

from kerolox.protocol import kernel
from tests.fuzz.targets import TARGETS

FOLDER = Path("build/fuzz")
LIBRARY = FOLDER / "lib"  # A whole copy of the package, which comes first on the workers' path.
C_FLAGS = [
    *("-O1", "-g", "-fno-omit-frame-pointer", "-fsanitize=address", "-fsanitize-coverage=trace-pc,trace-cmp"),
    "-static-libasan",  # So that a module links to no runtime of gcc's, and uses the one that atheris brings.
    f"-include {Path(__file__).with_name('coverage.h').relative_to(Path.cwd())}",
]
WORKER_ENVIRONMENT = {
    "PYTHONPATH": str(LIBRARY),
    "LD_PRELOAD": f"{atheris.path()}/asan_with_fuzzer.so",
    "PYTHONMALLOC": "malloc",  # Python's own allocator packs small objects, and hides their overruns.
    "ASAN_OPTIONS": "detect_leaks=0:allow_addr2line=1:allocator_may_return_null=1",
}
LIMITS = ["-max_len=4096", "-timeout=20"]
REPORT_LINES = 40


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seconds", type=click.IntRange(min=1), default=600, help="For each target.")
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="Targets at a time.")
@click.option("--replay", type=click.Path(exists=True, dir_okay=False), help="Run only this input.")
def main(names, seconds, jobs, replay):
    """Fuzz these targets, by default all. A corpus grows from run to run, under build/fuzz/."""
    click.echo("Building the kernel with AddressSanitizer...")
    shutil.rmtree(LIBRARY, ignore_errors=True)
    build = [sys.executable, "setup.py", "--quiet", "build", "--build-lib", LIBRARY]
    if subprocess.run(build, env=os.environ | {"CC": "gcc", "CFLAGS": " ".join(C_FLAGS)}).returncode:
        sys.exit("The build failed.")
    if unreached := [name for name in kernel_modules() if name not in sys.modules]:
        click.echo(f"No target imports {', '.join(unreached)}.")
    with ThreadPoolExecutor(jobs) as pool:
        passed = list(pool.map(lambda name: fuzz(name, seconds, replay), names or TARGETS))
    sys.exit(not all(passed))


def kernel_modules():
    paths = (Path("kerolox", name) for name in kernel.read_sources(Path()) if name.endswith(".py"))
    return [".".join(path.with_suffix("").parts) for path in paths]


def fuzz(name, seconds, replay):
    corpus, log = FOLDER / "corpus" / name, FOLDER / f"{name}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name][1]):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [*LIMITS, f"-max_total_time={seconds}", f"-artifact_prefix={FOLDER / name}-"]
    command = [sys.executable, "-m", "tests.fuzz.worker", name, replay or corpus, *options]
    with log.open("w") as output:
        status = subprocess.call(command, stdout=output, stderr=output, env=os.environ | WORKER_ENVIRONMENT)
    text = log.read_text(errors="replace")
    lines = text.splitlines()
    if not status:
        totals = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", text)
        click.echo(
            f"{name}: passed" + (f" {int(totals[1]):,} inputs, covering {totals[2]} blocks" if totals else "")
        )
        return True
    first = next(
        (n for n, line in enumerate(lines) if re.search("ERROR|Uncaught Python", line)), -REPORT_LINES
    )
    report = [f"{name}: FAILED. The whole log is {log}.", *lines[first:][:REPORT_LINES]]
    if saved := re.search(r"Test unit written to (\S+)", text):
        report.append(f"Replay it with: make fuzz TARGETS={name} ARGS='--replay {saved[1]}'")
    click.echo("\n".join(report))
    return False


main(prog_name="python -m tests.fuzz")
