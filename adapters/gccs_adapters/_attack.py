"""One call for the stock attacks of either toolkit."""

import torch
from torch import Tensor, nn

from gccs_plugin._checks import check_count
from gccs_plugin._modules import placement

from ._checks import check_finite, check_within_budget, checked_images, checked_labels
from ._guard import Guarded, under_attack
from ._stock import Settings, settings_for, through_art, through_torchattacks


def attack(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    name: str,
    *,
    toolkit: str = "art",
    eps: float | None = None,
    norm: str | None = None,
    steps: int | None = None,
    step_size: float | None = None,
    random_start: bool | None = None,
    target: Tensor | int | None = None,
    pixel_budget: float | None = None,
    batch_size: int = 128,
    seed: int = 0,
) -> Tensor:
    """Return float32 adversarial images, shaped like `x` and on its device.

    The model and the global random state are left as they were.

    Args:
        model: Any classifier from N×C×H×W images in [0, 1] to logits.
        x: The images.
        y: Their true labels, for the targeted attacks too.
        name: "pgd", "tgsm" (targeted FGSM in steps) or "jsma".
        toolkit: "art" or "torchattacks".
        eps: The budget of PGD and TGSM, which need it.
        norm: For PGD, "linf" (the default) or "l2".
        steps: By default 20 for PGD and 5 for TGSM.
        step_size: By default eps / steps for TGSM. For PGD it is eps / 4, or with fewer than 10
            steps 2.5 eps / steps, up to eps.
        random_start: For PGD; on by default.
        target: For TGSM and JSMA, one class or one for each image. By default, a seeded draw
            from the other classes.
        pixel_budget: The share of an image's values that JSMA may change; 0.05 by default.
        batch_size: The most images that are attacked at once.
        seed: Fixes the random start and the drawn targets.
    """
    batch_size, seed = check_count("batch_size", batch_size), check_count("seed", seed, 0)
    with under_attack(model, seed) as guarded:
        images = checked_images(x)
        settings = settings_for(
            name,
            toolkit,
            images[0].numel(),
            eps=eps,
            norm=norm,
            steps=steps,
            step_size=step_size,
            random_start=random_start,
            target=target,
            pixel_budget=pixel_budget,
        )
        device = placement(guarded)[0]
        with torch.no_grad():
            num_classes = guarded(images[:1].to(device)).shape[1]
        labels = checked_labels(y, len(images), num_classes).cpu()
        if name != "pgd":
            labels = _targets(target, labels, num_classes, seed)

        adversarial = images.clone()
        if settings.budget == 0:
            return adversarial
        for rows in _batches(labels, settings, batch_size):
            result = _run(guarded, images[rows].to(device), labels[rows].to(device), settings)
            adversarial[rows] = result.to(adversarial.device)
        return adversarial


def _targets(target: Tensor | int | None, labels: Tensor, num_classes: int, seed: int) -> Tensor:
    if target is None:
        generator = torch.Generator().manual_seed(seed)
        shifts = torch.randint(1, num_classes, labels.shape, generator=generator)
        return (labels + shifts) % num_classes
    given = torch.as_tensor(target)
    given = given.expand(len(labels)) if given.ndim == 0 else given
    return checked_labels(given, len(labels), num_classes, "Targets").cpu()


def _batches(labels: Tensor, settings: Settings, size: int) -> list[Tensor]:
    groups = [torch.arange(len(labels))]
    if (settings.name, settings.toolkit) == ("jsma", "art"):
        # ART runs a whole batch backward once for each target in it.
        groups = [groups[0][labels == target] for target in labels.unique()]
    return [rows for group in groups for rows in group.split(size)]


def _run(model: Guarded, x: Tensor, labels: Tensor, settings: Settings) -> Tensor:
    z = model(x.clone().requires_grad_())
    check_finite(z, "the clean images")
    if not z.requires_grad:
        raise ValueError(
            f"The model's outputs have no gradient with respect to the images, so {settings.name} "
            "cannot run. gccs_bench.audit has a gradient-free attack."
        )
    del z
    run = through_art if settings.toolkit == "art" else through_torchattacks
    adversarial = run(model, x.clone(), labels, settings).detach().to(x)
    source = f"{settings.toolkit}'s {settings.name}"
    check_within_budget(adversarial, x, settings.norm, settings.budget, source)
    with torch.no_grad():
        check_finite(model(adversarial), f"the images from {source}")
    return adversarial
