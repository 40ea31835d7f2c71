"""Models that choose a path by their input, built from linear parts with known optima."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn

from gccs_adapters.guard import under_attack
from gccs_bench import audit, distances
from gccs_bench.auditing.attacks.model import ModelUnderAttack
from gccs_bench.auditing.attacks.paths import other_paths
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


def check(model, ways, count=60):
    """`ways` lists, for a label, each set of conditions under which the model is wrong."""
    x = images()[:count]
    y = model(x).argmax(dim=1)
    report = audit(model, x, y, eps=EPS)

    def can_fall(slack):
        pairs = zip(x, y.tolist(), strict=True)
        return torch.tensor([any(reachable(a, way, slack) for way in ways(b)) for a, b in pairs])

    assert not (~report.survived & ~can_fall(-1e-6)).any()
    # An ascent may miss a sliver between two thresholds. The budget moves an output by about 0.2.
    assert not (report.survived & can_fall(0.01)).any()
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
    def __init__(self, number):
        super().__init__()
        self.number = number

    def confidence(self, z):
        return self.number(super().confidence(z))


@pytest.mark.parametrize(
    "kind", [Leaves, *(pytest.param(one, marks=pytest.mark.slow) for one in (ComputesAll, Loops))]
)
def test_early_exits(kind):
    model = kind()
    report = check(model, model.ways)
    assert report.by_attack["paths"] < report.by_attack["long"]
    assert "several paths" in kinds(report.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("number", [float, torch.Tensor.item])
def test_a_choice_made_on_a_python_number(number):
    model = LoopsInPython(number)
    report = check(model, model.ways, count=20)
    assert report.by_attack["paths"] < report.by_attack["long"]


def paths_of(model):
    x = images()[:7]
    with under_attack(model, seed=0) as guarded:
        return other_paths(ModelUnderAttack(guarded, x, torch.zeros(7).long(), 7), x)


class Bands(nn.Module):
    """One Python number chooses among three experts."""

    def __init__(self):
        super().__init__()
        self.gate = affine(1, 9)
        self.low, self.middle, self.high = (affine(2, seed) for seed in range(3))

    def forward(self, x):
        outputs = []
        for image in x.flatten(1):
            score = float(self.gate(image))
            if score < -0.1:
                outputs.append(self.low(image))
            elif score < 0.2:
                outputs.append(self.middle(image))
            else:
                outputs.append(self.high(image))
        return torch.stack(outputs)


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script])
def test_the_thresholds_on_a_python_number_are_found(prepare):
    model, x = Bands(), images()
    paths = paths_of(prepare(model))
    for path, expert in zip(paths, (model.middle, model.high, model.low), strict=True):
        torch.testing.assert_close(path(x), expert(x.flatten(1)))
    assert paths[0].outcomes[0] == pytest.approx((-0.1, 0.2), abs=1e-4)


def test_a_number_that_is_used_in_arithmetic_is_no_choice():
    def brightened(x):
        return torch.stack([image + 1e-3 * float(image.detach().mean()) for image in x])

    assert not paths_of(Then(affine(2, 0), before=lambda x: brightened(x).flatten(1)))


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


class ScriptableRouter(Routed):
    def __init__(self):
        super().__init__(None)

    def forward(self, x):
        x = x.flatten(1)
        logits = torch.stack([expert(x) for expert in self.experts], dim=1)
        return logits[torch.arange(len(x)), self.router(x).argmax(dim=1)]


def test_a_scripted_router():
    model = ScriptableRouter()
    scripted = torch.jit.script(model)
    for _ in range(3):  # By now TorchScript has optimised it.
        scripted(images().requires_grad_())
    report = check(scripted, model.ways)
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


class ScriptableVote(Vote):
    def forward(self, x):
        votes = torch.stack([member(x.flatten(1)).argmax(dim=1) for member in self.members])
        return nn.functional.one_hot(votes, 2).sum(dim=0).float()


@pytest.mark.slow
def test_a_scripted_vote():
    model = ScriptableVote(is_stacked=False)
    assert 0.05 < check(torch.jit.script(model), model.ways).robust < 0.9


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
