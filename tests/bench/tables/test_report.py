import csv
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt

from gccs_bench.cli import main
from gccs_bench.tables.evaluation import describe_outputs
from gccs_bench.tables.report.figures import draw
from gccs_bench.tables.results_file import RESULTS_RECORD
from gccs_plugin import Simplex
from latex import compiled
from support import ROOT, shorten_search

pytestmark = pytest.mark.figures

FILES = (
    *("table.md", "table.tex", "table.csv", "report.html", "curves.pdf", "outputs.pdf"),
    *("curve-pgd.pdf", "curve-jsma.pdf", "curve-worst-case.pdf", "tgsm-and-worst-case.pdf"),
)
HOSTILE = r"=1|<script>x</script> *b* [a](b) $\input{x}$ 5% & _"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    options = "--defenses cross-entropy,gccs --epochs 4 --seeds 2 --tuning never --pixel-budget 0.2"
    sizes = "--attack-images 30 --jsma-images 10 --curve-images 30 --steps 5 --effort quick"
    with pytest.MonkeyPatch.context() as patch:
        shorten_search(patch)
        assert main(["table", *options.split(), *sizes.split(), "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def hostile(written, tmp_path_factory):
    out, results = (
        tmp_path_factory.mktemp("names"),
        json.loads((written / "results.json").read_text()),
    )
    results["protocol"]["data"]["class_names"] = [HOSTILE] * 10
    results["columns"][0]["title"] = results["columns"][0]["label"] = HOSTILE
    for run in results["runs"][1::2]:
        run["row"] = run["title"] = HOSTILE
    (out / "results.json").write_text(json.dumps(results))
    assert main(["report", str(out)]) == 0
    return out


def test_everything_is_redrawn_from_results_json(written, tmp_path):
    shutil.copy(written / "results.json", tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    assert all((tmp_path / name).read_bytes() == (written / name).read_bytes() for name in FILES)


def test_the_csv_holds_means_over_seeds(written):
    runs = json.loads((written / "results.json").read_text())["runs"]
    counts = np.array([run["outcomes"]["worst_case"]["correct"] for run in runs]).reshape(2, 2)
    plain, gccs = 100 * counts.mean(axis=0) / 30
    row = list(csv.DictReader((written / "table.csv").read_text().splitlines()))[1]
    assert float(row["worst_case"]) == pytest.approx(gccs, abs=0.01)
    assert float(row["worst_case_gain"]) == pytest.approx(gccs - plain, abs=0.01)
    assert float(row["worst_case_low"]) < gccs < float(row["worst_case_high"])


def test_curves_pass_through_the_tables_figures(written):
    for run in json.loads((written / "results.json").read_text())["runs"]:
        assert dict(run["curves"]["tgsm"])[0.1] == run["outcomes"]["tgsm"]["correct"] / 30
        assert [share * 64 for share, _ in run["curves"]["jsma"]] == [0, 2, 6, 12]
        worst = [accuracy for _, accuracy in run["curves"]["worst_case"]]
        assert worst == sorted(worst, reverse=True) and worst[0] > worst[-1]


def test_rows_that_share_a_title_are_told_apart_in_figures(written):
    results = RESULTS_RECORD.read(written / "results.json")
    twin = replace(results.runs[1], row="gccs=30", setting="mean 30")
    figure = draw(replace(results, runs=[*results.runs, twin]))["curves"]()
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["Cross-entropy", "gccs", "gccs=30"]


def test_names_stay_text_in_html(hostile):
    page = Page((hostile / "report.html").read_text())
    assert HOSTILE in page.texts and "script" not in page.tags
    assert page.sources and all(source.startswith("data:") for source in page.sources)


def test_names_stay_text_in_markdown(hostile):
    page = Page(MarkdownIt().enable("table").render((hostile / "table.md").read_text()))
    assert any(text.startswith(HOSTILE) for text in page.texts)
    assert not {"script", "em", "a"} & page.tags


def test_names_stay_text_in_latex_and_csv(hostile):
    latex = (hostile / "table.tex").read_text()
    assert r"\input" not in latex and r"5\% \& \_" in latex
    assert list(csv.reader((hostile / "table.csv").read_text().splitlines()))[2][0] == f"'{HOSTILE}"


def test_names_stay_text_in_a_compiled_paper(hostile, tmp_path):
    assert r"\input{x}" in "".join(compiled(tmp_path, hostile).split())


def test_the_example_paper_compiles(written, tmp_path):
    text = " ".join(compiled(tmp_path, written).split())
    assert "Table 1 compares" in text and "Figure 1:" in text and "over 2 seeds" in text


def test_a_redrawing_removes_its_own_stale_curves_alone(written, tmp_path):
    shutil.copy(ROOT / "tests/data/run-ff03f74/results.json", without := tmp_path / "old.json")
    assert main(["report", str(written), f"--out={tmp_path / 'out'}"]) == 0
    (tmp_path / "out/curve-mine.pdf").write_text("mine")
    assert main(["report", str(without), f"--out={tmp_path / 'out'}"]) == 0
    assert [path.name for path in tmp_path.glob("out/*curve*")] == ["curve-mine.pdf"]


def test_a_users_curve_stops_a_table_before_any_work(tmp_path, capsys):
    (tmp_path / "curve-pgd.pdf").write_text("mine")
    assert main(["table", "--defenses=gccs", "--tuning=never", f"--out={tmp_path}"]) == 2
    assert "curve-pgd.pdf" in capsys.readouterr().err and not list(tmp_path.glob("checkpoints"))


def test_outputs_drawn_from_the_targets_score_as_such():
    simplex, y = Simplex(4), torch.arange(20_000) % 4
    summary = describe_outputs(simplex.centres(y) + 0.1 * torch.randn(len(y), 4), y, simplex)
    assert vars(summary.gaussian) == pytest.approx(
        {"offset": 0, "spread": 1, "kurtosis": 3}, abs=0.06
    )
    assert summary.separability == pytest.approx(7**2 * (3 / 4) / (3 * 0.1**2), rel=0.02)


@pytest.mark.parametrize("version", [1, 3, 4])
def test_a_stored_format_still_opens(version, tmp_path, capsys):
    shutil.copy(ROOT / f"tests/data/results-format-{version}.json", tmp_path / "results.json")
    assert main(["report", str(tmp_path)]) == 0
    assert "GCCS" in capsys.readouterr().out and all((tmp_path / name).exists() for name in FILES)


def test_a_newer_format_is_refused(written, tmp_path, capsys):
    results = json.loads((written / "results.json").read_text()) | {"format_version": 99}
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert main(["report", str(tmp_path)]) == 2
    assert "Upgrade" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["table.tex", "curve-pgd.pdf"])
def test_a_users_file_is_replaced_only_when_told_to(written, tmp_path, name, capsys):
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(edited := (written / name).read_bytes() + b"% mine")
    assert main(["report", str(tmp_path)]) == 2
    assert "--overwrite" in capsys.readouterr().err and (tmp_path / name).read_bytes() == edited
    assert main(["report", str(tmp_path), "--overwrite"]) == 0
    assert (tmp_path / name).read_bytes() == (written / name).read_bytes()
