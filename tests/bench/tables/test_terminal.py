import html
import re
import shutil
from pathlib import Path

import pytest

from gccs_bench.cli import main
from support import ROOT, csv_in

TEN_ROWS = ROOT / "tests/data/results-many-rows.json"
ONE_SEED = ROOT / "tests/data/run-28da763/results.json"


@pytest.fixture
def printed(in_tmp, capsys, monkeypatch):
    def redraw(results, columns=100):
        monkeypatch.setenv("COLUMNS", str(columns))
        shutil.copy(results, "results.json")
        assert main(["report", "."]) == 0
        return capsys.readouterr().out

    return redraw


@pytest.mark.parametrize("columns", [40, 80, 100, 250])
def test_it_fits_the_terminal_and_loses_no_figure(printed, columns):
    text = printed(TEN_ROWS, columns)
    assert max(map(len, text.splitlines())) <= min(columns, 100)
    figures = [float(figure) for figure in re.findall(r"\d+\.\d\b", text)]
    for row in csv_in("."):
        for key in ("clean", "pgd", "tgsm", "jsma", "worst_case", "worst_case_jsma"):
            assert any(abs(float(row[key]) - figure) < 0.056 for figure in figures)


@pytest.mark.parametrize("columns", [60, 80, 100])
def test_jsma_is_never_parted_from_its_worst_case(printed, columns):
    (heading,) = (line for line in printed(TEN_ROWS, columns).splitlines() if "JSMA" in line)
    assert heading.endswith("JSMA  Worst case, L0")


def test_a_worst_case_that_jsma_lacks_is_declared(printed):
    assert re.search(r"100\.0 +not run", printed(ROOT / "tests/data/results-format-1.json"))


def test_a_gain_at_one_seed_is_not_called_a_result(printed):
    text = " ".join(printed(ONE_SEED).split())
    assert "Gain (one seed)" in text and "--seeds 3" in text and "is ahead" not in text
    assert "one seed (interval over test images only)" in Path("table.md").read_text()


def test_the_page_opens_with_what_the_terminal_says(printed):
    said = " ".join(
        printed(TEN_ROWS).partition("The highest")[2].split("The full report")[0].split()
    )
    opening = Path("report.html").read_text().partition("<h2>")[0]
    assert said in " ".join(html.unescape(re.sub("<[^>]*>", " ", opening)).split())
    assert "Gain (3 seeds)" in opening


def test_progress_lines_wrap_too(in_tmp, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    assert main(["train", "--epochs=1", "--out=m"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) > 2 and max(map(len, lines)) <= 50
    assert sorted(path.name for path in in_tmp.iterdir()) == ["m", "m.history.csv", "m.history.png"]
