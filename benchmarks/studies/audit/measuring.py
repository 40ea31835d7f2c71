"""One attack's strength and cost. The audit and its peers are judged by the same code."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import torch
from torch import Tensor, nn

import gccs_bench
from gccs_adapters.attacks import Threat
from gccs_adapters.guard import seeded
from gccs_plugin.threat_models.norms import NORMS

from ..records import Record, fair_clock
from .peers import PEERS

AUDIT = "audit"


@dataclass(frozen=True)
class Contest:
    model: nn.Module
    x: Tensor
    y: Tensor
    norm: str
    eps: float

    @property
    def threat(self) -> Threat:
        return Threat(NORMS[self.norm](), self.eps)

    def audit(self, effort: str = "standard") -> Record:
        said: list[str] = []

        def attack() -> Tensor:
            report = gccs_bench.audit(
                self.model, self.x, self.y, eps=self.eps, norm=self.norm, effort=effort
            )
            said.extend(report.warnings)
            return report.adversarial

        return self._measured(attack) | {"warnings": said}

    def peer(self, name: str) -> Record:
        with seeded(0, self.x.device), _overheard() as said:
            attack = PEERS[self.norm][name]
            record = self._measured(lambda: attack(self.model, self.x.clone(), self.y, self.threat))
        return record | {"warnings": list(dict.fromkeys(said))}

    @torch.no_grad()
    def standing(self, examples: Tensor) -> Tensor:
        """An example counts only within the budget; some peers seek the smallest that works."""
        examples = examples.detach().clamp(0, 1)
        judged = (self.x, examples.where(self.threat.allows(examples, self.x), self.x))
        return torch.stack([self.model(one).argmax(dim=1) == self.y for one in judged]).all(dim=0)

    def _measured(self, attack: Callable[[], Tensor]) -> Record:
        clock = fair_clock(self.x.device)
        with counted(self.model) as passes:
            began = clock()
            examples = attack().cpu()  # The copy waits for an accelerator.
            seconds = clock() - began
        standing = self.standing(examples.to(self.x.device))
        return {
            "standing": int(standing.sum()),
            "fallen": (~standing).nonzero().flatten().tolist(),
            "passes": sum(passes),
            "seconds": round(seconds, 2),
        }


@contextmanager
def counted(model: nn.Module) -> Iterator[list[int]]:
    """The images in each forward pass and each backward pass."""
    passes: list[int] = []

    def count(_model: nn.Module, _images: object, z: Tensor) -> None:
        passes.append(len(z))
        if z.requires_grad:
            z.register_hook(lambda gradient: passes.append(len(gradient)))

    with model.register_forward_hook(count):
        yield passes


@contextmanager
def _overheard() -> Iterator[list[str]]:
    """What a peer warns of, once the block has ended."""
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
    said += [str(one.message) for one in caught if one.category is UserWarning]
