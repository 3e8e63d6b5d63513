"""Run one target under atheris: `python -m tests.fuzz.worker TARGET LIBFUZZER_ARGUMENT...`."""

import sys

import atheris

with atheris.instrument_imports(include=["kerolox"]):
    from tests.fuzz.targets import TARGETS

from kerolox.protocol import kernel

if "build/fuzz/" not in kernel.__file__ or kernel.why_interpreted():
    sys.exit(f"{kernel.__file__} is not the sanitized build ({kernel.describe_form()}); run `make fuzz`")
program, name, *arguments = sys.argv
atheris.Setup([program, *arguments], TARGETS[name][0])
atheris.Fuzz()
