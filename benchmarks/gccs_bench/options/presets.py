"""The six experiments in the GCCS authors' slides, and two recipes of adversarial training.

The slides give no schedules, so these are the usual ones for each network.
"""

from dataclasses import dataclass
from typing import Any

_ROWS = (
    *("gccs", "gccs:fine-tuned", "cross-entropy", "jacobian", "jacobian:fine-tuned"),
    *("input-gradient", "input-gradient:fine-tuned"),
    *("cross-lipschitz", "cross-lipschitz:fine-tuned"),
)


@dataclass(frozen=True)
class Preset:
    """Holds the options of a recipe, and any accuracies that were published for it."""

    options: dict[str, Any]
    accuracies: tuple[float | None, ...] = ()  # The best test accuracy in the slides, in percent.

    @property
    def published(self) -> dict[str, float | None]:
        return dict(zip(_ROWS, self.accuracies, strict=False))


def _resnet(dataset: str, epochs: int, augmentation: str) -> dict[str, Any]:
    options = {"dataset": dataset, "epochs": epochs, "augmentation": augmentation}
    return {
        "model": "resnet18-small",
        "optimizer": "sgd",
        "best_epoch": True,
        "batch_size": 128,
        **options,
    }


def _shake_shake(dataset: str, width: int) -> dict[str, Any]:
    changes = {"model": f"shake-shake-{width}", "learning_rate": 0.2, "weight_decay": 1e-4}
    return _resnet(dataset, 1800, "crop-flip") | changes


def _against(adversary: str, epochs: int) -> dict[str, Any]:
    return _resnet("cifar10", epochs, "crop-flip") | {
        "model": "preact-resnet18",
        "defense": adversary,
        "defenses": (adversary,),
        "train_attack_mode": "train",
        "best_robust_epoch": True,
        "tuning": "never",
    }


PRESETS = {
    "mnist-resnet18": Preset(
        _resnet("mnist", 50, "crop"),
        (99.58, 99.64, 99.35, 98.99, 98.53, 97.98, 99.11, 96.78, 98.77),
    ),
    "fashion-mnist-resnet18": Preset(
        _resnet("fashion-mnist", 100, "crop-flip"),
        (92.69, 93.83, 91.91, 91.79, 92.43, 88.45, 92.55, 92.54, 92.41),
    ),
    "svhn-resnet18": Preset(
        _resnet("svhn", 100, "crop"),
        (94.20, 95.58, 94.12, 94.11, 93.54, 93.77, 93.17, 91.42, 93.50),
    ),
    "cifar10-resnet18": Preset(
        _resnet("cifar10", 200, "crop-flip"),
        (82.97, 81.52, 78.59, 70.09, 82.09, 78.32, 76.15, 80.10, 79.39),
    ),
    "cifar10-shake96": Preset(
        _shake_shake("cifar10", 96),
        (96.19, 97.06, 95.78, None, None, 96.50, 96.90, None, None),
    ),
    "cifar100-shake112": Preset(
        _shake_shake("cifar100", 112),
        (76.53, 77.48, 76.30, None, None, 74.89, 75.68, None, None),
    ),
    # This is the recipe of Rice, Wong and Kolter (2020).
    "cifar10-pgd-at": Preset(
        _against("pgd-at", epochs=200)
        | {"augmentation": "reflect-flip", "rate_schedule": "steps", "nesterov": False}
        | {"train_attack_steps": 10}
    ),
    # This recipe has not been run at full size. Early stopping by robust accuracy guards against
    # catastrophic overfitting.
    "cifar10-fast": Preset(
        _against("n-fgsm", epochs=30)
        | {"optimizer": "muon", "batch_size": 256, "weight_averaging": 0.1}
    ),
}
