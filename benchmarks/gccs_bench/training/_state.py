"""The state of a training run, and the snapshot from which it resumes."""

import time

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.weights import load_weights

from ..experiment import Schedule
from ..storage import Work
from ._averaging import Average
from ._history import EpochRecord
from ._optimizers import build_optimizers

_SLOW_WRITE, _WRITING_SHARE = 0.25, 0.03  # Longer writes, in seconds, get this share of the time.


class State:
    """Holds the weights, their average, the optimisers and the best epoch so far."""

    def __init__(
        self, model: nn.Module, schedule: Schedule, average_span: float, *, capturable: bool
    ) -> None:
        self.model, self.average = model, Average(model, average_span)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizers = build_optimizers(self.weights, schedule, capturable=capturable)
        self.epochs_done, self.best_epoch, self.best_accuracy = 0, 0, -1.0
        self.best: dict[str, Tensor] = {}
        self.history: list[EpochRecord] = []
        self._next_write = 0.0

    def keep_if_best(self, accuracy: float) -> None:
        if accuracy >= self.best_accuracy:
            self.best_epoch, self.best_accuracy = self.epochs_done, accuracy
            self.best = {name: value.clone() for name, value in self.model.state_dict().items()}

    def write(self, work: Work, *, is_last: bool) -> None:
        """Save a snapshot, unless a slow one was just saved, which short epochs cannot afford."""
        if (began := time.monotonic()) < self._next_write and not is_last:
            return
        groups = {
            "history": {"all": torch.tensor(self.history, dtype=torch.float64)},
            "model": self.model.state_dict(),
            "best": self.best,
            "average": self.average.values,
        }
        for number, optimizer in enumerate(self.optimizers):
            for key, moments in optimizer.state_dict()["state"].items():
                groups[f"{number}.{key}"] = moments
        counters = [self.epochs_done, self.best_epoch, self.best_accuracy]
        groups["counters"] = {"all": torch.tensor(counters, dtype=torch.float64)}
        tensors = {
            f"{group}/{name}": value
            for group, values in groups.items()
            for name, value in values.items()
        }
        work.write(tensors)
        if (seconds := time.monotonic() - began) > _SLOW_WRITE:
            self._next_write = began + seconds / _WRITING_SHARE

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {"best": {}, "average": {}}
        for key, value in snapshot.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = value
        load_weights(self.model, groups.pop("model"))
        self.best = groups.pop("best")
        self.average.restore(groups.pop("average"))
        done, best, self.best_accuracy = groups.pop("counters")["all"].tolist()
        self.epochs_done, self.best_epoch = int(done), int(best)
        self.history = [EpochRecord(*row) for row in groups.pop("history")["all"].tolist()]
        for number, optimizer in enumerate(self.optimizers):
            moments = {
                index: {name: _laid_out(value, weight) for name, value in stored.items()}
                for index, weight in enumerate(optimizer.param_groups[0]["params"])
                if (stored := groups.get(f"{number}.{index}"))
            }
            optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})


def _laid_out(moment: Tensor, weight: Tensor) -> Tensor:
    """Copy a moment into its weight's memory layout, which a fused optimiser assumes."""
    return torch.empty_like(weight).copy_(moment) if moment.ndim else moment
