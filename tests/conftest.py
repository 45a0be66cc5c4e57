"""What every test shares: a kernel cache that outlives the run, repeatable hypothesis, and the command line."""

import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.folders import DEV_CACHE

os.environ["LAYOUTC_CACHE"] = str(DEV_CACHE / "test-cache")

settings.register_profile(
    "layoutc", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("layoutc")
# For --hypothesis-profile explore: new examples on every run.
settings.register_profile("explore", settings.get_profile("layoutc"), derandomize=False, print_blob=True)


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
