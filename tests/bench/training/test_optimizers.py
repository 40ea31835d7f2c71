import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gccs_bench.cli import main
from gccs_bench.data.dataset import ImagesInMemory, Split
from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import Context
from gccs_bench.options.sections import Schedule
from gccs_bench.training.augmentation import augment
from gccs_bench.training.defaults import fitted_schedule
from gccs_bench.training.loop import train
from gccs_bench.training.optimizers import build_optimizers, orthogonalised


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (1, 30)])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e4])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape, scale):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(0, -1.5, len(values)) @ right
    found = left.T @ orthogonalised(scale * matrix).float() @ right.T
    assert found.diagonal().min() > 0.6 and found.diagonal().max() < 1.25
    assert (found - found.diagonal().diag()).abs().max() < 0.1


def test_muon_steps_as_torchs_does_and_leaves_vectors_to_adamw():
    torch.manual_seed(0)
    start = torch.randn(12, 3, 3, 3).to(memory_format=torch.channels_last), torch.randn(12)
    filters, bias = (nn.Parameter(one.clone()) for one in start)
    matrix, vector = nn.Parameter(start[0].flatten(1).clone()), nn.Parameter(start[1].clone())
    schedule = Schedule(optimizer="muon", learning_rate=0.1, weight_decay=0.3)
    optimizers = [
        *build_optimizers([filters, bias], schedule),
        torch.optim.Muon([matrix], 0.1, 0.3, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([vector], 0.1, weight_decay=0.3),
    ]
    for _ in range(4):
        filters.grad, bias.grad = torch.randn_like(filters), torch.randn(12)
        matrix.grad, vector.grad = filters.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(filters.flatten(1), matrix, atol=0.005, rtol=0)
    torch.testing.assert_close(bias, vector)


@pytest.mark.parametrize(
    ("images", "pretrained", "given", "expected"),
    [
        (8000, None, {}, ("muon", 0.006)),
        (7999, None, {}, ("adamw", 0.002)),
        (8000, None, {"optimizer": "adamw"}, ("adamw", 0.002)),
        (8000, nn.Identity(), {}, ("adamw", 0.002)),
    ],
)
def test_muon_is_the_default_from_scratch_on_many_images(images, pretrained, given, expected):
    split = Split.whole(ImagesInMemory(torch.rand(images, 1, 2, 2)), torch.arange(images) % 2)
    values = fitted_schedule(Schedule(**given), split, pretrained)
    assert (values["optimizer"], values["learning_rate"]) == expected


def test_n_fgsm_adds_a_whole_step_to_noise_of_twice_the_budget():
    seen, model = [], nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0].detach()))
    x, y = torch.full((200, 1, 4, 4), 0.5), torch.zeros(200, dtype=torch.long)
    Defense.parse("n-fgsm").loss(Context(0.1))(model, x, y)
    noisy, attacked = seen
    assert float((noisy - x).abs().max()) == pytest.approx(0.2, abs=0.002)
    uphill = (model[1].weight[1] - model[1].weight[0]).sign().view(4, 4)
    torch.testing.assert_close(attacked, noisy + 0.1 * uphill)


def test_the_history_counts_the_attacked_images_and_not_the_adversarys_start(digits):
    model, schedule = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), Schedule(learning_rate=0.05)
    plain = Defense.parse("cross-entropy").loss(Context(0))
    assert train(model, plain, digits.train, schedule, 0).history[-1].accuracy > 0.8
    loss = Defense.parse("pgd-at").loss(Context(0.5, attacks_in_eval_mode=False))
    frozen = Schedule(epochs=1, learning_rate=0)
    assert train(model, loss, digits.train, frozen, 0).history[0].accuracy < 0.01


def test_a_reflected_border():
    row = torch.arange(16.0).expand(300, 1, 16, 16)
    starts = {tuple(one.tolist()) for one in augment(row, "reflect-flip")[:, 0, 0, :3]}
    from_the_left = {(2, 1, 0), (1, 0, 1), (0, 1, 2), (1, 2, 3), (2, 3, 4)}
    assert starts == from_the_left | {tuple(15 - at for at in one) for one in from_the_left}


def test_the_standard_preset_is_rices_recipe(in_tmp):
    groups, attacked_in_train_mode = [], []

    def note(layer, given):
        if isinstance(layer, nn.Conv2d) and given[0].requires_grad and not groups:
            attacked_in_train_mode.append(layer.training)

    flags = ["--dataset=digits", "--model=small", "--train-images=40", "--epochs=4", "--out=model"]
    with (
        register_optimizer_step_pre_hook(lambda one, *_: groups.append({**one.param_groups[0]})),
        nn.modules.module.register_module_forward_pre_hook(note),
    ):
        assert main(["train", "--preset=cifar10-pgd-at", *flags]) == 0
    assert [group["lr"] for group in groups] == pytest.approx([0.1, 0.1, 0.01, 0.001])
    assert [groups[0][key] for key in ("momentum", "weight_decay", "nesterov")] == [
        0.9,
        5e-4,
        False,
    ]
    assert all(attacked_in_train_mode[-32:])  # Ten steps through three layers, and the last pass.


@pytest.mark.parametrize(
    ("given", "expected"),
    [("--preset=cifar10-pgd-at --nesterov", True), ("--optimizer=sgd --no-nesterov", False)],
)
def test_nesterov_can_be_turned_either_way(in_tmp, given, expected):
    groups = []
    flags = ["--dataset=digits", "--model=small", "--train-images=40", "--epochs=1", "--out=model"]
    with register_optimizer_step_pre_hook(lambda one, *_: groups.append(one.param_groups[0])):
        assert main(["train", *given.split(), *flags]) == 0
    assert groups[0]["nesterov"] is expected


def test_cuda_graphs_need_cuda(in_tmp, capsys):
    assert main(["train", "--cuda-graphs", "--device=cpu", "--out=model"]) == 2
    assert "needs a CUDA device" in capsys.readouterr().err
