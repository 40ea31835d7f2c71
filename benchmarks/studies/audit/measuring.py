"""One attack's strength and cost. The audit and its peers are judged by the same code."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler

import torch
from torch import Tensor, nn

import gccs_bench
from gccs_adapters.checks import Threat
from gccs_adapters.guard import seeded
from gccs_plugin._support.devices import exact_fp32
from gccs_plugin.adversarial.norms import NORMS

from ..records import Record, fair_clock
from .peers import AUTOATTACK_IN_ONE_BATCH, PEERS, PEERS_OF_RANDOM, REFERENCE, Peer

AUDIT = "audit"
_DRAWS, _JUDGES_SEED = 100, 10**6  # No attack has used that seed.


@dataclass(frozen=True)
class Contest:
    model: nn.Module
    x: Tensor
    y: Tensor
    norm: str
    eps: float
    is_random: bool = False

    @property
    def threat(self) -> Threat:
        return Threat(NORMS[self.norm](), self.eps)

    @property
    def peers(self) -> dict[str, Peer]:
        return PEERS_OF_RANDOM if self.is_random else PEERS[self.norm]

    def audit(self, effort: str = "standard") -> Record:
        said: list[str] = []
        left: dict[str, int] = {}

        def attack() -> Tensor:
            report = gccs_bench.audit(
                self.model, self.x, self.y, eps=self.eps, norm=self.norm, effort=effort
            )
            said.extend(report.warnings)
            for stage, accuracy in report.by_attack.items():
                left[stage] = round(len(self.x) * accuracy)
            return report.adversarial

        return self._measured(attack) | {"warnings": said, "left_after": left}

    def warm_up(self) -> None:
        replace(self, x=self.x[:8], y=self.y[:8]).audit("quick")

    def peer(self, attack: Peer) -> Record:
        with seeded(0, self.x.device), _overheard() as said:
            record = self._measured(lambda: attack(self.model, self.x.clone(), self.y, self.threat))
        return record | {"warnings": list(dict.fromkeys(said))}

    @torch.no_grad()
    def standing(self, examples: Tensor) -> Tensor:
        """Return whether each image is still classified correctly, or a random model's chance.

        An example counts only within the budget, since some peers seek the smallest that works.
        """
        examples = examples.detach().clamp(0, 1)
        examples = examples.where(self.threat.allows(examples, self.x), self.x)
        if not self.is_random:
            return self._right(self.x) & self._right(examples)
        with seeded(_JUDGES_SEED, self.x.device):
            return torch.stack([self._right(examples) for _ in range(_DRAWS)]).double().mean(dim=0)

    def count(self, standing: Tensor) -> float:
        return round(standing.sum().item(), 2)

    def _right(self, images: Tensor) -> Tensor:
        with exact_fp32():
            return self.model(images).argmax(dim=1) == self.y

    def _measured(self, attack: Callable[[], Tensor]) -> Record:
        clock = fair_clock(self.x.device)
        with counted(self.model) as passes:
            began = clock()
            examples = attack().cpu()  # The copy waits for an accelerator.
            seconds = clock() - began
        standing = self.standing(examples.to(self.x.device))
        return {
            "standing": self.count(standing),
            "fallen": (standing == 0).nonzero().flatten().tolist(),
            "passes": sum(passes),
            "seconds": round(seconds, 2),
        }


def audit_beside_autoattack(contest: Contest) -> Record:
    """Measure the audit and AutoAttack, each at the batch size that suits an accelerator."""
    contest.warm_up()
    runs = {AUDIT: contest.audit(), REFERENCE: contest.peer(AUTOATTACK_IN_ONE_BATCH)}
    kept = ("standing", "passes", "seconds")
    return {name: {key: run[key] for key in kept} for name, run in runs.items()}


@contextmanager
def counted(model: nn.Module) -> Iterator[list[int]]:
    """Count the images in each forward pass and each backward pass."""
    passes: list[int] = []

    def count(_model: nn.Module, _images: object, z: Tensor) -> None:
        passes.append(len(z))
        if z.requires_grad:
            z.register_hook(lambda gradient: passes.append(len(gradient)))

    with model.register_forward_hook(count):
        yield passes


@contextmanager
def _overheard() -> Iterator[list[str]]:
    """Collect a peer's warnings. The list is filled once the block has ended."""
    said: list[str] = []
    logged, logger = BufferingHandler(capacity=10**6), logging.getLogger("auto-attack")
    logged.setLevel(logging.WARNING)
    logger.addHandler(logged)
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield said
    finally:
        logger.removeHandler(logged)
    said += [" ".join(record.getMessage().split()) for record in logged.buffer]
    said += [str(warning.message) for warning in caught if warning.category is UserWarning]
