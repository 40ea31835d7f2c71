"""Nothing stale or damaged is reused."""

import sys
from pathlib import Path

import pytest

from gccs_bench.cli import main
from gccs_bench.defenses import parts
from gccs_bench.tables.folder import TableFolder
from gccs_bench.training.trainer import Trainer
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
    assert main(command) == 0 and "has been edited" in capsys.readouterr().err
    assert results_in("out")["runs"][0]["outcomes"]["clean"]["correct"] < 0.3 * 450


def test_an_edit_to_a_built_in_loss_redoes_that_row_alone(monkeypatch, capsys):
    command = [*QUICK, "--tuning=never", "--defenses=cross-entropy,jacobian"]
    assert main(command) == 0
    before, penalty = results_in("out"), parts.Jacobian.penalty
    monkeypatch.setattr(parts.Jacobian, "penalty", lambda *given: 50 * penalty(*given))
    assert main(command) == 0 and "measured again: jacobian." in capsys.readouterr().err
    plain, edited = results_in("out")["runs"]
    assert plain == before["runs"][0] and edited["outcomes"] != before["runs"][1]["outcomes"]
    assert results_in("out/earlier/1") == before


@pytest.mark.parametrize(
    "more", ["--attacks=pgd,tgsm", "--attack-images=20", "--eps=0.1,0.05", "--curve-images=5"]
)
def test_other_attacks_use_the_stored_checkpoints(more, monkeypatch):
    command = [*QUICK, *TUNED, "--defenses=cross-entropy"]
    assert main([*command, more, "--out=at_once"]) == 0
    assert main(command) == 0
    assert results_in("out")["runs"] != results_in("at_once")["runs"]
    monkeypatch.delattr(Trainer, "fit")
    assert main([*command, more]) == 0
    assert results_in("out")["runs"] == results_in("at_once")["runs"]


def test_retune_works_on_a_current_folder(capsys):
    command = [*QUICK, *TUNED, "--defenses=cross-entropy"]
    assert main(command) == 0
    assert main([*command, "--decay-factors=4"]) == 2 and "--retune" in capsys.readouterr().err
    assert main([*command, "--decay-factors=4", "--retune"]) == 0
    (before,), (now,) = (results_in(folder)["runs"] for folder in ("out/earlier/1", "out"))
    assert now["weight_decay"] == pytest.approx(4 * before["weight_decay"])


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
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    command = [*QUICK, *TUNED, "--defenses=cross-entropy,gccs:fine-tuned"]
    assert main([*command, "--out=unbroken"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(TableFolder, "publish", interrupt)
        assert main(command) == 130
    Path("out/results.json").unlink()
    pieces = list(Path("out/work").glob("*/*"))
    assert len(pieces) > 4
    for piece in pieces:
        piece.write_bytes(damage(piece.read_bytes()))
    assert main(command) == 0
    for key in ("tuning", "runs"):
        assert results_in("out")[key] == results_in("unbroken")[key]
