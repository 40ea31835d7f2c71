"""audit.html says what is true of each kind of audit. A linear model has exact answers."""

import base64
import html
import io
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import gccs_bench
import linear
import optima
from gccs_bench.auditing.saving import Findings
from gccs_bench.auditing.wording import plain_warnings, visibility
from gccs_bench.measures import WarningRecord, budget_text
from linear import EPS, X, Y
from support import ROOT, Then

RIGHT = linear.survivors(eps=0)


def audit(model=None, x=X, y=Y, eps=EPS, **options):
    return gccs_bench.audit(model or linear.trained(), x, y, eps=eps, effort="quick", **options)


def page_of(*reports):
    return Findings(reports).files()["audit.html"].decode()


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


def conclusion(page):
    return words(page.partition("</section>")[0])


def picture(page, alt):
    (data,) = re.findall(rf'alt="{alt}" src="data:image/png;base64,([^"]*)"', page)
    return torch.tensor(np.array(Image.open(io.BytesIO(base64.b64decode(data)))))[..., 0] / 255


@pytest.fixture(scope="module")
def report():
    return audit()


def test_it_opens_with_the_conclusion_and_ends_with_the_stages(report):
    page, left = page_of(report), int(linear.survivors().sum())
    top, text = conclusion(page), words(page)
    assert f"visible change can fool the model on {1 - left / RIGHT.sum():.0%} of" in top
    assert f"right on {RIGHT.sum()} of the 50" in top and f"right on {left} of the 50" in top
    later = ["Classes", "Warnings", "Appendix", *report.by_attack, report.provenance.weights_sha256]
    position = len(top)
    for part in later:
        position = text.index(part, position)
    assert "SHA" not in top and not re.search(r'(src|href)="(?!data:)', page)


def test_the_pictured_images_are_the_pixels_that_the_model_saw():
    model = nn.Sequential(nn.AvgPool2d(20), linear.trained())
    large = nn.functional.interpolate(X[:12], scale_factor=20)
    report = audit(model, large, Y[:12], eps=0.2)
    page = page_of(report)
    clean, attacked = picture(page, "The original image"), picture(page, "The attacked image")
    (at,) = ((large[:, 0] - clean).abs().amax(dim=(1, 2)) < 1e-6).nonzero()[0]
    assert (report.adversarial[at, 0] - attacked).abs().max() <= 0.51 / 255
    said = model(report.adversarial[at][None]).argmax()
    assert f"says class {Y[at]} , which is right. Attacked: the model says class {said}" in words(
        page
    )
    assert "largest move is 51 of 255" in words(page)


def test_several_budgets_lead_with_the_least_that_fells_half():
    budgets = [0.4, 2 / 255, 0.2, 0]
    assert linear.survivors(eps=0.2).sum() < RIGHT.sum() / 2 < linear.survivors(eps=2 / 255).sum()
    page = page_of(*gccs_bench.curve(linear.trained(), X, Y, eps=budgets, effort="quick"))
    assert "robust accuracy, at L∞ 0.2 " in conclusion(page) and 'class="curve"' in page
    for name, eps in {"No attack": 0, "L∞ 2/255": 2 / 255, "L∞ 0.4": 0.4}.items():
        assert f"{name} {linear.survivors(eps=eps).double().mean():.1%}" in words(page)


def test_a_notebook_shows_the_page_and_the_repr_has_both_accuracies(report):
    (framed,) = re.findall(r'<iframe sandbox srcdoc="([^"<>]*)"', report._repr_html_())
    assert html.unescape(framed) == page_of(report)
    clean, robust = RIGHT.double().mean(), linear.survivors().double().mean()
    assert f"clean={clean:.4g}, robust={robust:.4g}" in repr(report)


def test_a_robust_accuracy_of_zero_points_to_the_smallest_perturbations(report):
    broken = audit(eps=0.4)
    assert broken.robust == 0 and "weakest" not in str(broken) and "weakest" in str(report)
    for text in (str(broken), conclusion(page_of(broken))):
        assert "gccs_bench.distances" in text
    assert "distances" not in str(report) + conclusion(page_of(report))


def test_distances_alone_give_the_change_that_fells_half():
    model, x, y = optima.random_linear(10)
    page = page_of(gccs_bench.distances(model, x, y, norm="l2", effort="quick"))
    size, share = re.search(r"A change of size L2 ([\d.]+) .*? (\d+)%", conclusion(page)).groups()
    assert float(size) == pytest.approx(
        optima.to_any_class(model, x, "l2").median().item(), rel=0.02
    )
    assert 50 <= int(share) < 55 and 'class="curve"' in page


def test_a_targeted_audit_counts_only_the_images_that_could_be_steered():
    others = (Y != 3) & (linear.trained()(X).argmax(dim=1) != 3)
    reached = optima.to_targets(linear.trained(), X[others], torch.full_like(Y[others], 3)) < 0.25
    top = conclusion(page_of(audit(eps=0.25, targets=3)))
    assert f"say “class 3” for {reached.sum()} of the {others.sum()} other images" in top
    assert "robust accuracy" not in top


def test_a_random_models_figures_are_averages():
    report = audit(Then(linear.trained(), after=lambda z: z + torch.randn_like(z)), X[:10], Y[:10])
    top = conclusion(page_of(report))
    assert f"right {report.clean:.1%} of the time" in top and "average" in top
    assert f"leaves it right {report.robust:.1%} of the time" in top


@pytest.mark.parametrize(
    ("options", "said", "unsaid"),
    [
        ({"eps": 1e-5}, "found no change within L∞ 1e-05", "Attacked"),
        ({"eps": 0}, "tested with no attack", "holds up"),
        ({"eps": 0.6}, "smaller budget", "gccs harden"),
        ({"x": X[~RIGHT][:3], "y": Y[~RIGHT][:3]}, "wrong on every image", "fool"),
        ({"x": X[Y == 3], "y": Y[Y == 3], "targets": 3}, "No image was left", "holds up"),
    ],
)
def test_audits_at_the_extremes(options, said, unsaid):
    top = conclusion(page_of(audit(**options)))
    assert said in top and unsaid not in top and "nan" not in top


def test_of_many_classes_the_weakest_are_in_view():
    model, x, y = optima.random_linear(30, count=60)
    report = audit(model, x, y, eps=float(optima.to_any_class(model, x, "linf").median()))
    shown, rest = (
        [int(label) for label in re.findall(r'"text">class (\d+)', part)]
        for part in page_of(report).split("The rest of the")
    )
    assert len(shown) == 10 and sorted(shown + rest) == y.unique().tolist()
    assert [report.by_class[label] for label in shown + rest] == sorted(report.by_class.values())


@pytest.mark.parametrize(
    ("norm", "eps", "side", "claims"),
    [
        ("linf", 2 / 255, 32, ["all but invisible", "more than 2 of the 255"]),
        ("linf", 0.3, 32, ["obvious noise", "76.5 of"]),
        ("l2", 3, 224, ["all but invisible", "by 1.97 of", "9 of the 50,176"]),  # 3 / √(3·224²).
        ("l2", 3, 8, ["obvious noise", "by 55.2 of"]),
        ("l2", 0.5, 32, ["single pixel", "by 128 steps"]),
        ("l1", 12, 32, ["12 of the 1,024", "scattered specks", "by 0.996 of"]),
        ("l0", 1, 32, ["one speck"]),
        ("l0", 100, 8, ["64 of an image's 64", "much of the picture"]),
    ],
)
def test_visibility_follows_the_norm_the_budget_and_the_images(norm, eps, side, claims):
    text = visibility(norm, eps, (3, side, side))
    assert all(claim in text for claim in claims), text


def test_a_warning_of_any_kind_is_shown_as_text(report):
    kinds = ["wrong gradients", "dead gradients", "<i>new"]
    warned = replace(report, warnings=[WarningRecord(kind, "<u>why") for kind in kinds])
    named = replace(warned, class_names=dict.fromkeys(range(10), "<b>"))
    page = page_of(replace(named, provenance=replace(report.provenance, model="<s>")))
    assert not re.search("<[ibus]>", page) and page.count('class="warning"') == 2
    assert all(f"{kind}: <u>why" in words(page) for kind in kinds)
    assert "warnings" in conclusion(page) and "warnings" not in conclusion(page_of(report))


def test_every_documented_warning_has_plain_words():
    table = (ROOT / "docs/audit.md").read_text().partition("| Kind |")[2]
    kinds = ", ".join(re.findall(r"^\| ([^|]+) \|", table, re.MULTILINE)).split(", ")
    assert len(kinds) > 15
    for kind in kinds:
        (plain,) = plain_warnings([WarningRecord(kind, "jargon")])
        assert plain.meaning != "Jargon", kind


@pytest.mark.parametrize(
    "typed", ["2/255", "0.5/255", "36/255", "0.2", "0.031", "0.031373", "0", "1"]
)
def test_a_budget_reads_as_it_was_typed(typed):
    above, _, below = typed.partition("/")
    eps = float(above) / float(below or 1)
    assert budget_text("linf", eps) == f"L∞ {typed}"
    assert budget_text("l2", torch.tensor(eps).item()) == f"L2 {typed}"


def test_the_distances_have_a_typical_pair_of_images():
    report = gccs_bench.distances(linear.trained(), X, Y, effort="quick")
    page = page_of(report)
    change = picture(page, "The attacked image") - picture(page, "The original image")
    assert change.abs().max().item() == pytest.approx(report.median, abs=0.02)
