"""What every test shares: a lasting kernel cache, repeatable hypothesis, --quick, and the command line."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import needs
from tests.support.folders import DEV_CACHE
from tests.support.hub import serving

os.environ["LAYOUTC_CACHE"] = str(DEV_CACHE / "test-cache")

settings.register_profile(
    "layoutc", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("layoutc")
# For --hypothesis-profile explore: new examples on every run.
settings.register_profile("explore", settings.get_profile("layoutc"), derandomize=False, print_blob=True)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only fast tests that need just Python and a C compiler")


def pytest_configure(config):
    if config.getoption("quick"):
        programs = tempfile.TemporaryDirectory(prefix="layoutc-path-")
        config.add_cleanup(programs.cleanup)
        needs.withhold(Path(programs.name))
        quick = f"not ({' or '.join((*needs.NEEDS, 'slow', 'sweep'))})"
        config.option.markexpr = f"({config.option.markexpr or quick}) and {quick}"


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hf/hub") as mock:
        yield mock


@pytest.fixture
def cli(tmp_path):
    """Runs `layoutc ARGS` in tmp_path and checks its exit status. `env` adds to the environment."""

    def run(*args, status=0, env=None, cwd=tmp_path, **options):
        command = [sys.executable, "-m", "layoutc", *map(str, args)]
        environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        result = subprocess.run(
            command, cwd=cwd, env=environment, capture_output=True, text=True, errors="replace", **options
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert status is None or result.returncode == status, f"exit {result.returncode}\n{result.stderr}"
        return result

    return run
