"""The report's caches and states against those that libllama allocates, for every model of the architecture sweep."""

import re

import pytest

from layoutc.report import Scenario, forecast
from tests.support import llama
from tests.support.bridge import driver, run

pytestmark = pytest.mark.llama

CONTEXT = 1500  # past the sweep's windows, and no multiple of 256
SEQUENCES = 16  # so that a small state shows in a log that counts hundredths of a MiB
MIB = 1 << 20


@pytest.fixture(scope="module")
def program():
    return driver()


@pytest.mark.parametrize("name", llama.architectures() or ["none"])
def test_the_cache_is_what_libllama_allocates(tmp_path, program, name):
    model = llama.build_dir("archs") / f"{name}.gguf"
    env = {"DRIVER_CONTEXT": -(-CONTEXT // 256) * 256, "DRIVER_SEQUENCES": SEQUENCES}
    log = run(program, model, tmp_path / "unused", env=env, bridged=False).stderr
    buffers = [float(size) for size in re.findall(r" (?:KV|RS|state) buffer size = +([\d.]+) MiB", log)]
    figures = forecast(model, bandwidth=10, scenario=Scenario(context=CONTEXT, batch=SEQUENCES)).as_json()
    assert figures["kv_cache_bytes"] / MIB == pytest.approx(sum(buffers), abs=0.006 * len(buffers))
    assert "not known" not in " ".join(figures["assumptions"])
