import pytest

from gccs_bench.cli import main


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The arguments that make a saved model the table's only row."""
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    assert main(["train", "--defense=cross-entropy", "--epochs=4", f"--out={path}"]) == 0
    return ["--defenses=none", f"--checkpoint={path}"]
