"""Nothing stale or damaged is reused."""

import sys
from pathlib import Path

import pytest

from gccs_bench.cli import main
from gccs_bench.defenses import _parts
from support import results_in

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

QUICK = ["table", "--epochs=3", "--train-images=200", "--batch-size=20", "--effort=quick"]
QUICK += ["--attacks=pgd", "--steps=2", "--attack-images=10", "--curve-images=0", "--out=out"]
TUNED = ["--tune=decay", "--decay-factors=1", "--trial-repeats=1", "--tune-for-clean"]
LOSS = "import functools\nfrom torch.nn.functional import cross_entropy\n"
LOSS += "def scaled(model, x, y, scale): return scale * cross_entropy(model(x), y)\n"


@pytest.fixture
def own_modules():
    yield
    for name in ("own_loss", "own_scale"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("first_run", [[], ["--tune-only"]])
@pytest.mark.parametrize(
    "definition",
    [
        "import own_scale\nloss = functools.partial(scaled, scale=own_scale.SCALE)",
        "def loss(*batch):\n    from own_scale import SCALE\n    return scaled(*batch, SCALE)",
    ],
)
@pytest.mark.slow
def test_an_edit_to_what_a_loss_imports_is_noticed(own_modules, definition, first_run, capsys):
    Path("own_loss.py").write_text(LOSS + definition)
    Path("own_scale.py").write_text("SCALE = +1")
    command = [*QUICK, *TUNED, "--defenses=own_loss:loss"]
    assert main(command + first_run) == 0
    Path("own_scale.py").write_text("SCALE = -1")
    assert main(command) == 2 and "has changed" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0
    assert results_in("out")["runs"][0]["outcomes"]["clean"]["correct"] < 0.3 * 450


def test_an_edit_to_a_built_in_loss_is_noticed(monkeypatch, capsys):
    command = [*QUICK, "--tuning=never", "--defenses=jacobian"]
    assert main(command) == 0
    penalty = _parts.Jacobian.penalty
    monkeypatch.setattr(_parts.Jacobian, "penalty", lambda *given: 2 * penalty(*given))
    assert main(command) == 2 and "has changed" in capsys.readouterr().err


def truncated(content):
    return content[: len(content) // 2]


def with_one_bit_changed(content):
    at = len(content) - 4
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage", [truncated, with_one_bit_changed, lambda _: b"", lambda _: b"[]"]
)
@pytest.mark.slow
def test_every_damaged_piece_is_made_again(damage, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    command = [*QUICK, *TUNED, "--defenses=cross-entropy,gccs:fine-tuned"]
    assert main([*command, "--out=unbroken"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(RowRunner, "forget", interrupt)
        assert main(command) == 130
    Path("out/results.json").unlink()
    pieces = list(Path("out/work").glob("*/*"))
    assert {piece.suffix for piece in pieces} == {".json", ".safetensors"}
    for piece in pieces:
        piece.write_bytes(damage(piece.read_bytes()))
    assert main(command) == 0
    for key in ("tuning", "runs"):
        assert results_in("out")[key] == results_in("unbroken")[key]
