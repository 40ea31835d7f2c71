"""The processes that share a command's work, and their devices. See docs/devices.md."""

from ._devices import chosen_device, chosen_kernels
from ._forking import Task, can_fork, run_forked
from ._rendezvous import joined_workers, training_workers
from ._workers import Workers

__all__ = [
    "Task",
    "Workers",
    "can_fork",
    "chosen_device",
    "chosen_kernels",
    "joined_workers",
    "run_forked",
    "training_workers",
]
