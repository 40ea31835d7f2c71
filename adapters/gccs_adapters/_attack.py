"""One function that runs the attacks of ART and torchattacks."""

from typing import Any

from torch import Tensor, nn

from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.arguments.options import option_types
from gccs_plugin.preprocessing.normalize import Statistics
from gccs_plugin.preprocessing.steps import Preprocessing
from gccs_plugin.threat_models.norms import NORMS, Linf

from .attacks import STOCK_ATTACKS, Threat, perturb
from .checks import checked_images
from .guard import preprocessed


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
    normalize: Statistics | None = None,
    batch_size: int = 128,
    seed: int = 0,
) -> Tensor:
    """Return float32 adversarial images, shaped like `x` and on its device.

    It runs in fp32 or better, and checks the budget, range and predictions of what comes back. The
    model and the global random state are left as they were.

    Args:
        model: Any classifier from N×C×H×W images in [0, 1] to logits.
        x: The images.
        y: Their true labels, for the targeted attacks too.
        name: "pgd", "tgsm" (targeted FGSM in steps) or "jsma".
        toolkit: "art" or "torchattacks".
        eps: The budget of PGD and TGSM, which need it.
        norm: For PGD and TGSM, "linf" (the default), "l2" or, with ART, "l1".
        steps: By default 20 for PGD and 5 for TGSM.
        step_size: By default eps / steps for TGSM. For PGD it is eps / 4, or with fewer than 10
            steps 2.5 eps / steps, up to eps.
        random_start: For PGD; on by default.
        target: For TGSM and JSMA, one class or one for each image. By default, a seeded draw
            from the other classes.
        pixel_budget: The share of an image's values that JSMA may change, rounded down to whole
            pairs; 0.05 by default.
        normalize: `(mean, std)`, if the model expects normalised input. `x` stays in [0, 1].
        batch_size: The most images that are attacked at once.
        seed: Fixes the random start and the drawn targets.
    """
    check_choice("attack", name, STOCK_ATTACKS)
    kind = STOCK_ATTACKS[name]
    options = {
        "steps": steps,
        "step_size": step_size,
        "random_start": random_start,
        "pixel_budget": pixel_budget,
    }
    accepted = option_types(kind).keys() & options.keys()
    accepted |= set() if kind.has_own_budget else {"eps", "norm"}
    accepted |= {"target"} if kind.targeted else set()
    for key, value in (options | {"eps": eps, "norm": norm, "target": target}).items():
        if value is not None and key not in accepted:
            raise ValueError(f"{name} takes no {key}, only {', '.join(sorted(accepted))}.")
    if eps is None and not kind.has_own_budget:
        raise ValueError(f"{name} needs eps, such as eps=8 / 255.")

    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    method, measure = kind(toolkit=toolkit, **given), NORMS[norm or Linf.name]()
    asked = Threat(measure, measure.checked(eps or 0))
    threat = method.threat(asked, checked_images(x)[0].numel())
    model = preprocessed(model, Preprocessing.given(normalize))
    return perturb(method, model, x, y, threat, seed=seed, batch_size=batch_size, target=target)
