"""Models with recurrent blocks, in floats and with random weights, against stock llama.cpp."""

import re

import numpy as np
import pytest
from gguf import GGUFReader

from benchmarks import listed_nodes
from layoutc.runtime.bridge.launch import bridged_environment
from tests.bridge.test_architectures import with_unit_gains
from tests.support import llama
from tests.support.bridge import driver, logits, needs_vectors, run, token_errors

pytestmark = [pytest.mark.llama, needs_vectors]

ROLL_BACK = ("qwen35-dense", "qwen35moe-moe", "nemotron_h-dense")
OTHERS = ("kimi-linear-moe", "granitehybrid-dense", "mamba-dense", "lfm2-dense")
TOLERANCE = 1e-3


def hybrid(folder, name):
    """With a state that has a large say in the logits."""
    path = with_unit_gains(llama.build_dir("archs") / f"{name}.gguf", folder / "model.gguf")
    for tensor in GGUFReader(path, "r+").tensors:
        if re.search(r"conv1d(_.)?\.weight|conv\.conv", tensor.name):
            tensor.data[...] *= 30
        elif re.search(r"ssm_(x|out)\.weight|shortconv", tensor.name):
            tensor.data[...] *= 8
        elif tensor.name.endswith("ssm_a"):
            tensor.data[...] = -5 * abs(tensor.data)
    return path


def listing():
    return f"{bridged_environment()['LD_PRELOAD']}:{listed_nodes.library()}"


def served(folder, model, name, *loaded, **options):
    run(driver(source="sequences.c"), model, folder / "out", folder / f"{name}.state", *loaded, **options)
    vocabulary = next(tensor for tensor in GGUFReader(model).tensors if tensor.name == "token_embd.weight").shape[1]
    return np.fromfile(folder / "out", np.float32).reshape(-1, vocabulary)


@pytest.mark.parametrize("cache", [{}, {"UNIFIED": 1}], ids=["separate", "unified"])
@pytest.mark.parametrize(
    ("name", "snapshots"), [*((name, 3) for name in ROLL_BACK), *((name, 0) for name in (ROLL_BACK[0], *OTHERS))]
)
def test_ragged_sequences_rollbacks_and_states_that_move_or_are_exchanged(tmp_path, name, snapshots, cache):
    model, env = hybrid(tmp_path, name), cache | {"SNAPSHOTS": snapshots, "OMP_WAIT_POLICY": "passive"}
    theirs = served(tmp_path, model, "theirs", env=env, bridged=False)
    ours = served(tmp_path, model, "ours", tmp_path / "theirs.state", env=env)
    with_our_state = served(tmp_path, model, "unused", tmp_path / "ours.state", env=env, bridged=False)
    assert max(token_errors(each, theirs).max() for each in (ours, with_our_state)) < TOLERANCE


@pytest.mark.parametrize("name", [ROLL_BACK[0], *OTHERS[:3]])
def test_a_lost_state_would_be_noticed(tmp_path, name):
    model = hybrid(tmp_path, name)
    theirs = served(tmp_path, model, "theirs", bridged=False)
    state = np.fromfile(tmp_path / "theirs.state", np.uint8)
    state[-4096:] = 0  # of the last layer
    state.tofile(tmp_path / "wrong.state")
    assert token_errors(served(tmp_path, model, "unused", tmp_path / "wrong.state"), theirs).max() > 3 * TOLERANCE


@pytest.mark.parametrize("name", [ROLL_BACK[0], OTHERS[1]])
def test_quantised_it_diverges_from_the_same_weights_in_floats_as_llama_cpp_does(tmp_path, name):
    quantised, floats, quantize = tmp_path / "quantised.gguf", tmp_path / "floats.gguf", llama.program("llama-quantize")
    run(quantize, hybrid(tmp_path, name), quantised, "Q4_K_M", 1, bridged=False)
    run(quantize, "--allow-requantize", quantised, floats, "F32", 1, bridged=False)

    def log_probabilities(model, bridged=False):
        scores = logits(tmp_path, driver(), model, env={"DRIVER_PROMPT": 400}, bridged=bridged)[0].astype(np.float64)
        return scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)

    exact = log_probabilities(floats)
    theirs, ours = (np.sum(np.exp(exact) * (exact - log_probabilities(quantised, each))) for each in (False, True))
    print(f"{name}: {ours / theirs:.2f} times llama.cpp's")
    assert 0 < ours <= 1.15 * theirs


@pytest.mark.parametrize("name", ROLL_BACK)
def test_with_snapshots_the_block_is_still_ours(tmp_path, name):
    env = {"LD_PRELOAD": listing(), "SNAPSHOTS": 3, "OMP_WAIT_POLICY": "passive"}
    result = run(driver(source="sequences.c"), hybrid(tmp_path, name), tmp_path / "out", tmp_path / "state", env=env)
    graphs = listed_nodes.graphs_in(result.stderr)
    assert graphs and not any({"SSM_CONV", "SSM_SCAN", "GATED_DELTA_NET"} & set(graph) for graph in graphs)


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("name", [*ROLL_BACK, *OTHERS[1:]])
def test_decode_copies_no_state(tmp_path, name, sequences):
    env = {"LD_PRELOAD": listing(), "DRIVER_SEQUENCES": sequences}
    _, result = logits(tmp_path, driver(), hybrid(tmp_path, name), env=env)
    step = listed_nodes.graphs_in(result.stderr)[-1]
    assert not {"CPY", "CONCAT", "SSM_CONV", "SSM_SCAN", "GATED_DELTA_NET", "FILL"} & set(step)
    assert step.count("GET_ROWS") <= 3 or "moe" in name  # of tokens and of outputs; experts have their own
