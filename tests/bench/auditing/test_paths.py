"""Models that choose a path by their input, built from linear parts with known optima."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn

from gccs_bench import audit, distances
from support import Then, counting, kinds, tiny_network

EPS, VALUES = 0.05, 36


def affine(outputs, seed):
    torch.manual_seed(seed)
    layer = nn.Linear(VALUES, outputs).requires_grad_(False)
    layer.bias.copy_(-layer.weight.sum(dim=1) / 2)
    return layer


def images():
    return 0.1 + 0.8 * torch.rand(60, 1, 6, 6, generator=torch.Generator().manual_seed(0))


def row(layer, first, second=None, offset=0.0):
    """Output `first` minus output `second`, as weights and a constant."""
    both = torch.cat([layer.weight, layer.bias[:, None]], dim=1).double().numpy()
    return both[first] - (0 if second is None else both[second]) + np.eye(VALUES + 1)[-1] * offset


def reachable(image, rows, slack=0.0):
    """Whether some point within the budget has all these affine functions above `slack`."""
    rows = np.stack(rows)
    bounds = [(value - EPS, value + EPS) for value in image.flatten().tolist()]
    return linprog(np.zeros(VALUES), -rows[:, :-1], rows[:, -1] - slack, bounds=bounds).success


def check(model, ways):
    """`ways` lists, for a label, each set of conditions under which the model is wrong."""
    x = images()
    y = model(x).argmax(dim=1)
    report = audit(model, x, y, eps=EPS)

    def can_fall(slack):
        pairs = zip(x, y.tolist(), strict=True)
        return torch.tensor([any(reachable(a, way, slack) for way in ways(b)) for a, b in pairs])

    assert not (~report.survived & ~can_fall(-1e-6)).any()
    # An ascent may miss a sliver between two thresholds. The budget moves an output by about 0.2.
    assert not (report.survived & can_fall(0.03)).any()
    return report


class Exits(nn.Module):
    """Two classes. An exit is taken if its logits differ by more than the threshold."""

    THRESHOLD = 0.25

    def __init__(self):
        super().__init__()
        self.exits = nn.ModuleList(affine(2, seed) for seed in range(3))

    def ways(self, label):
        passed = []
        for layer in self.exits[:-1]:
            yield [*passed, row(layer, 1 - label, label, -self.THRESHOLD)]
            passed += [row(layer, 0, 1, self.THRESHOLD), row(layer, 1, 0, self.THRESHOLD)]
        yield [*passed, row(self.exits[-1], 1 - label, label)]

    def confidence(self, z):
        return z.softmax(dim=-1).max(dim=-1).values

    @property
    def least(self):
        return float(torch.tensor(self.THRESHOLD).sigmoid())


class ComputesAll(Exits):
    def forward(self, x):
        *early, z = (layer(x.flatten(1)) for layer in self.exits)
        for one in reversed(early):
            z = torch.where(self.confidence(one)[:, None] > self.least, one, z)
        return z


class Leaves(Exits):
    def forward(self, x):
        z, left, x = x.new_zeros(len(x), 2), torch.arange(len(x)), x.flatten(1)
        for layer in self.exits[:-1]:
            unsure = self.confidence(one := layer(x)) <= self.least
            z[left[~unsure]] = one[~unsure]
            if not unsure.any():
                return z
            x, left = x[unsure], left[unsure]
        z[left] = self.exits[-1](x)
        return z


class Loops(Exits):
    def forward(self, x):
        return torch.stack([self.one(image.flatten()) for image in x])

    def one(self, image):
        for layer in self.exits[:-1]:
            if self.confidence(z := layer(image)) > self.least:
                return z
        return self.exits[-1](image)


class LoopsInPython(Loops):
    def confidence(self, z):
        return super().confidence(z).item()


@pytest.mark.parametrize(
    "kind", [Leaves, *(pytest.param(one, marks=pytest.mark.slow) for one in (ComputesAll, Loops))]
)
def test_early_exits(kind):
    model = kind()
    report = check(model, model.ways)
    assert report.by_attack["paths"] < report.by_attack["long"]
    assert "several paths" in kinds(report.warnings)


def test_a_choice_made_on_a_python_number():
    x = images()[:20]
    report = audit(LoopsInPython(), x, Loops()(x).argmax(dim=1), eps=EPS, effort="quick")
    assert report.by_attack["paths"] < report.by_attack["long"]


class Routed(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.router, self.choose = affine(3, 9), choose
        self.experts = nn.ModuleList(affine(4, seed) for seed in range(3))
        for expert in self.experts:  # They mostly agree, so that a change of expert is not enough.
            expert.bias[0] += 0.45

    def forward(self, x):
        x = x.flatten(1)
        chosen, z = self.choose(self.router(x)), x.new_zeros(len(x), 4)
        for number, expert in enumerate(self.experts):
            z[chosen == number] = expert(x[chosen == number])
        return z

    def ways(self, label):
        for number, expert in enumerate(self.experts):
            routed = [row(self.router, number, other) for other in {0, 1, 2} - {number}]
            yield from ([*routed, row(expert, wrong, label)] for wrong in {0, 1, 2, 3} - {label})


@pytest.mark.parametrize(
    "choose", [lambda z: z.argmax(dim=1), lambda z: z.softmax(-1).topk(1).indices[:, 0]]
)
def test_routing_among_experts(choose):
    model = Routed(choose)
    report = check(model, model.ways)
    assert report.by_attack["paths"] < report.by_attack["long"]


class Vote(nn.Module):
    def __init__(self, is_stacked):
        super().__init__()
        self.members = nn.ModuleList(affine(2, seed) for seed in range(3))
        self.is_stacked = is_stacked

    def forward(self, x):
        logits = [member(x.flatten(1)) for member in self.members]
        if self.is_stacked:
            return nn.functional.one_hot(torch.stack(logits, 1).argmax(-1), 2).sum(dim=1).float()
        return sum(nn.functional.one_hot(z.softmax(1).argmax(dim=1), 2) for z in logits).float()

    def ways(self, label):
        wrong = [row(member, 1 - label, label) for member in self.members]
        return [wrong[:2], wrong[1:], wrong[::2]]


@pytest.mark.slow
@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_majority_vote(is_stacked):
    model = Vote(is_stacked)
    assert 0.05 < check(model, model.ways).robust < 0.9


@pytest.mark.slow
def test_distances_take_the_other_paths():
    model, x = Leaves(), images()[:30]
    y = model(x).argmax(dim=1)
    found = distances(model, x, y, effort="quick").robust_at(1.1 * EPS)
    assert found <= audit(model, x, y, eps=EPS).robust


def test_a_model_that_logs_numbers_gets_the_true_ones():
    logged, x = [], torch.rand(5, 1, 8, 8)
    model = Then(tiny_network().eval(), before=lambda x: logged.append(x.max().item()) or x)
    report = audit(model, x, model(x).argmax(dim=1), eps=0.001, effort="quick")
    assert "paths" not in report.by_attack and max(logged) <= 1


def checked_range(x):
    assert x.min() >= 0
    return x / 255 if x.max() > 1 else x


def test_a_check_of_the_input_is_no_path():
    x, network = torch.rand(20, 1, 8, 8), tiny_network().eval()
    y, costs = network(x).argmax(dim=1), []
    for model in (Then(network), Then(network, before=checked_range)):
        with counting(model) as passes:
            assert "paths" not in audit(model, x, y, eps=0.001).by_attack
        costs.append(sum(passes))
    assert costs[1] < 1.1 * costs[0]
