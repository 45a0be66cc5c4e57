import pytest

from tests.support.gguf_files import write_gguf


@pytest.fixture
def reach(cli, hub, tmp_path):
    """Runs the command that makes a step's request, for a small model."""
    hub.publish("user/small", {"m.gguf": write_gguf(tmp_path / "m.gguf")})

    def run(step, env=(), status=0):
        command = ("rewrite", "--bandwidth", 10) if step in ("head", "download") else ("inspect",)
        return cli(*command, "-hf", "user/small", env=hub.env | dict(env), status=status, timeout=120)

    return run
