import inspect
import re
from pathlib import Path

import pytest

import gccs_bench
from gccs_bench.cli import main
from support import csv_in, results_in

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")


@pytest.mark.slow
def test_the_function_gives_what_the_command_does(capsys):
    Path("steps.toml").write_text("[pgd-at]\nsteps = 1")
    flags = "--defenses cross-entropy,pgd-at --epochs 2 --eps 8/255 --tuning never --seeds 2"
    flags += " --attack-images 20 --curve-images 0 --attacks pgd --effort quick --out run"
    assert main(["table", *flags.split(), "--config=steps.toml"]) == 0
    Path("run").rename("command")
    report = gccs_bench.table(
        defenses=["cross-entropy", "pgd-at"],
        epochs=2,
        eps=8 / 255,
        tuning="never",
        seeds=2,
        attack_images=20,
        curve_images=0,
        attacks=["pgd"],
        effort="quick",
        out=Path("run"),
        options={"pgd-at": {"steps": 1}},
    )
    assert results_in("run") | {"commands": []} == results_in("command") | {"commands": []}
    assert f"{report}\n" == capsys.readouterr().out and report.folder == Path("run")
    for ours, stored in zip(report.rows, csv_in("command"), strict=True):
        assert 100 * ours["worst_case"] == pytest.approx(float(stored["worst_case"]), abs=0.01)


def test_every_flag_is_an_argument(capsys):
    with pytest.raises(SystemExit):
        main(["table", "--help-all"])
    listed = re.findall(r"^  (?:-h, )?--([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    flags = {name.replace("-", "_") for name in listed}
    arguments = set(inspect.signature(gccs_bench.table).parameters)
    assert arguments - flags == {"options"}
    assert flags - arguments == {"help", "help_all"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"epoch": 3}, "Did you mean 'epochs'"), ({"epochs": 2.5}, "whole"), ({"eps": 8}, "8/255")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        gccs_bench.table(**arguments)
    assert not list(Path().iterdir())
