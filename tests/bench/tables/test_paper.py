"""What goes into a paper: chosen rows and columns, joined tables, LaTeX and single curves."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import mean, stdev

import pytest

from gccs_bench.cli import main
from gccs_bench.tables.report.figures import draw
from gccs_bench.tables.results_file import RESULTS_RECORD
from latex import compiled
from support import ROOT, csv_in

MANY = ROOT / "tests/data/results-many-rows.json"
ONE_SEED = ROOT / "tests/data/results-format-3.json"
THIRTEEN = RESULTS_RECORD.read(MANY)
OPTIONS = THIRTEEN.row_options


@pytest.fixture(autouse=True)
def folders(in_tmp):
    for name, path in {"many": MANY, "digits": ONE_SEED}.items():
        Path(name).mkdir()
        shutil.copy(path, f"{name}/results.json")


@pytest.fixture
def report(capsys):
    def run(line, status=0):
        assert main(["report", *line.split()]) == status
        return " ".join("".join(capsys.readouterr()).split())

    return run


def store(folder, results=THIRTEEN, dataset=None, **settings):
    protocol = replace(results.protocol, settings=results.protocol.settings.but(**settings))
    protocol = replace(protocol, dataset=dataset or protocol.dataset)
    Path(folder).mkdir()
    Path(folder, "results.json").write_bytes(
        RESULTS_RECORD.encoded(replace(results, protocol=protocol))
    )


def percents(path, row, key):
    runs = [run for run in json.loads(path.read_text())["runs"] if run["row"] == row]
    return [100 * run["outcomes"][key]["correct"] / run["outcomes"][key]["images"] for run in runs]


def expected(path, row, key):
    seeds = percents(path, row, key)
    return f"{mean(seeds):.1f} ± {stdev(seeds):.1f}" if seeds[1:] else f"{seeds[0]:.1f}"


def markdown_rows(folder):
    lines = Path(folder, "table.md").read_text().splitlines()
    header, _, *rows = (line[2:-2].split(" | ") for line in lines if line.startswith("|"))
    return [header, *rows]


def latex_rows(folder):
    """Bold is shown as a star."""
    body = Path(folder, "table.tex").read_text().split("\\midrule\n")[1].split("\\bottomrule")[0]
    body = re.sub(r"\\phantom\{0\}|\\\\", "", body).replace(r"\,$\pm$\,", " ± ")
    body = re.sub("[{}]", "", body.replace(r"\textbf", "*"))
    return [line.strip().split(" & ") for line in body.splitlines()]


def test_latex_has_the_means_their_spread_and_the_best_in_bold(report):
    report("many")
    names = list(dict.fromkeys(run.row for run in THIRTEEN.runs))
    keys = ("clean", "pgd", "tgsm", "worst_case", "jsma", "worst_case_jsma")
    _, *columns = zip(*latex_rows("many"), strict=True)
    for key, cells in zip(keys, columns, strict=True):
        means = [round(mean(percents(MANY, name, key)), 1) for name in names]
        for name, figure, cell in zip(names, means, cells, strict=True):
            assert cell == ("*" if figure == max(means) else "") + expected(MANY, name, key)


def test_the_caption_is_short_names_no_flag_and_keeps_the_doubts(report):
    report("many")
    latex = Path("many/table.tex").read_text()
    (caption,) = re.findall(r"\\caption\{(.*)\}", latex)
    assert len(caption.split()) < 130 and "--" not in caption and "resizebox" not in latex
    assert "lower still for gccs=7" in caption and r"\label{tab:fashion-mnist-small}" in latex


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("many", "table*"),
        ("many --rows=mmc,trades --columns=clean,worst-case", "table"),
        ("many digits --columns=clean,pgd,tgsm,worst-case,jsma --rows=gccs,mmc", "table*"),
    ],
)
def test_a_table_fits_a_two_column_page(report, in_tmp, line, kind):
    report(f"{line} --out=out")
    assert rf"\begin{{{kind}}}" in Path("out/table.tex").read_text()
    assert "MMC" in compiled(in_tmp, "out", has_figure=False)


def test_rows_and_columns_come_in_the_order_given(report):
    text = report("many --rows=trades,mmc --columns=jsma,worst-case --out=out")
    keys = ("jsma", "worst_case_jsma", "worst_case")
    assert markdown_rows("out") == [
        ["Defense", "JSMA", "Worst case, L0", "Worst case"],
        *([row.upper(), *(expected(MANY, row, key) for key in keys)] for row in ("trades", "mmc")),
    ]
    assert [len(row) for row in latex_rows("out")] == [4, 4] and "Jacobian" not in text
    assert [path.name for path in Path("many").iterdir()] == ["results.json"]
    report("many")
    assert [list(row) for row in csv_in("out")] == [list(csv_in("many")[0])] * 2


def test_joined_folders_have_a_column_each(report):
    report("digits many --rows=gccs,mmc --columns=clean --out=out")
    assert markdown_rows("out") == [
        [
            "Defense",
            "digits, L∞ 0.05, Clean",
            "fashion-mnist, L∞ 8/255, Clean",
        ],
        ["GCCS", expected(ONE_SEED, "gccs", "clean"), expected(MANY, "gccs", "clean")],
        ["MMC", "–", expected(MANY, "mmc", "clean")],
    ]
    assert [row["table"].split(",")[0] for row in csv_in("out")] == [
        "digits",
        *["fashion-mnist"] * 2,
    ]


def test_rows_join_whatever_setting_was_fixed(report):
    runs = [replace(run, row="pgd-at=2") for run in THIRTEEN.runs if run.row == "pgd-at"]
    store("fixed", replace(THIRTEEN, runs=runs))
    report("many fixed --rows=pgd-at --columns=pgd --out=out")
    assert markdown_rows("out") == [
        ["Defense", "many, PGD", "fixed, PGD"],
        ["PGD-AT", *[expected(MANY, "pgd-at", "pgd")] * 2],
    ]


def test_an_absolute_path_in_a_stored_command_reaches_no_report(report):
    store("old", replace(THIRTEEN, commands=["gccs table --dataset /home/someone/photos"]))
    report("old")
    for name in ("table.md", "report.html"):
        text = Path("old", name).read_text()
        assert "photos" in text and "someone" not in text


def test_joining_without_out_writes_nothing(report, in_tmp):
    assert "--out FOLDER" in report("many digits")
    assert {path.name for path in in_tmp.glob("*/*")} == {"results.json"}


@pytest.mark.parametrize(
    ("changes", "what"),
    [
        ({"effort": "thorough"}, "attacks' settings: effort"),
        ({"epochs": 99}, "training: epochs"),
        (
            {"results": replace(THIRTEEN, row_options=OPTIONS | {"pgd-at": {"steps": 1}})},
            "row: pgd-at",
        ),
        (
            {"results": replace(THIRTEEN, row_options={"gccs=7": {"weight_decay": 1}})},
            "row: gccs=7",
        ),
        ({"epochs": 99, "dataset": "mnist", "eps": (0.1,)}, None),
    ],
)
def test_what_the_headings_do_not_show_is_said(report, changes, what):
    store("first")
    store("other", **changes)
    text = report("first other --out=out")
    assert f"{what} between first and other" in text if what else "differ in" not in text
    assert ("The columns differ" in Path("out/table.tex").read_text()) == bool(what)


@pytest.mark.parametrize("other", ["jacobian=1", "jacobian"])
def test_rows_with_other_settings_are_not_joined_in_silence(report, other):
    for folder, name in (("first", "jacobian=0.001"), ("other", other)):
        runs = [replace(run, row=name) if run.row == "jacobian" else run for run in THIRTEEN.runs]
        store(folder, replace(THIRTEEN, runs=runs))
    files = (Path("out", name).read_text() for name in ("table.md", "table.tex"))
    for text in (report("first other --out=out"), *files):
        assert f"(jacobian=0.001 / {other})" in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("many --rows=gcs", "'gcs'. Choose from cross-entropy"),
        ("many --columns=published", "'published'. Choose from clean"),
        ("many --rows=mmc,trades --columns=gain", "needs the row cross-entropy"),
        ("many many/results.json", "named twice"),
        ("many digits --rows=mmc", "digits has no figures"),
        ("many digits --out=many", "another table's report"),
        ("many --out=digits", "another table's report"),
        ("digits apart", "digits shares no row"),
        ("many digits --out=mine", "--overwrite"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(report, in_tmp, line, cause):
    store("apart", replace(THIRTEEN, runs=[run for run in THIRTEEN.runs if run.row == "mmc"]))
    Path("mine").mkdir()
    Path("mine/table.tex").write_text("mine")
    before = sorted(in_tmp.rglob("*"))
    assert cause in report(line, status=2) and sorted(in_tmp.rglob("*")) == before


@pytest.mark.parametrize(
    ("changes", "is_shown"),
    [
        ({}, True),
        ({"dataset": "digits"}, False),
        ({"model": "small"}, False),
        ({"train_images": 100}, False),
        ({"results": replace(THIRTEEN, row_options={"gccs": {"model": "small"}})}, False),
    ],
)
def test_the_published_figure_needs_the_same_data_and_network(report, changes, is_shown):
    theirs = {"preset": "fashion-mnist-resnet18", "model": "resnet18-small", "train_images": None}
    store("run", resample=False, **theirs | changes)
    files = (Path("run", name) for name in ("table.md", "table.tex", "report.html"))
    for text in (report("run --rows=gccs"), *map(Path.read_text, files)):
        assert ("92.69" in text) == ("Published" in text) == is_shown


def test_a_curve_of_thirteen_rows_fits_one_column_and_needs_no_colour():
    runs = [replace(run, curves=THIRTEEN.runs[0].curves) for run in THIRTEEN.runs]
    runs[0] = replace(runs[0], title="A long name for a defense, " * 4)
    figure = draw(replace(THIRTEEN, runs=runs))["curve-pgd"]()
    lines, drawn = figure.axes[0].lines, figure.get_tightbbox()
    assert len({(line.get_marker(), line.get_linestyle()) for line in lines}) == 13
    assert 0 <= drawn.x0 < drawn.x1 <= figure.get_figwidth() <= 229 / 72.27
    assert 0 <= drawn.y0 < drawn.y1 <= figure.get_figheight()
    assert not figure.legends[0].get_window_extent().overlaps(figure.axes[0].get_tightbbox())


def test_the_slides_figure_and_jsma_have_the_worst_case_beside_them():
    results = RESULTS_RECORD.read(ONE_SEED)
    figures = draw(results)
    panels = figures["tgsm-and-worst-case"]().axes
    for panel, name in zip(panels, ("tgsm", "worst_case"), strict=True):
        for line, run in zip(panel.lines, results.runs, strict=True):
            assert list(line.get_ydata()) == pytest.approx([100 * y for _, y in run.curves[name]])
    beside = [line.get_ydata()[0] for line in figures["curve-jsma"]().axes[0].lines[2:]]
    worst = [percents(ONE_SEED, run.row, "worst_case_jsma")[0] for run in results.runs]
    assert beside == pytest.approx(worst)
