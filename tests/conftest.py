import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from kerolox.protocol.kernel import describe_form

# A shell's background job ignores SIGINT, and the commands that we test with Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_report_header():
    return f"kernel: {describe_form()}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("KEROLOX_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipped where every test must run: {report.longrepr[-1]}"
    if report.failed:
        report.sections.append(("replay", f".venv/bin/pytest -m '' '{item.nodeid}'"))
    return report
