"""What a user's flags say about a model that was trained elsewhere."""

from dataclasses import dataclass
from pathlib import Path

from gccs_plugin.preprocessing.normalize import Numbers, checked_statistics

from ..data import read_lines
from ..experiment import GivenWeights


@dataclass(frozen=True)
class ModelOptions:
    network: str | None = None
    statistics: tuple[Numbers, Numbers] | None = None
    classes: list[str] | None = None
    weights_key: str | None = None
    channel_order: str | None = None

    @classmethod
    def of(cls, flags: GivenWeights, network: str | None) -> "ModelOptions":
        statistics = None
        if flags.mean is not None and flags.std is not None:
            statistics = checked_statistics((flags.mean, flags.std))
        classes = None
        if isinstance(flags.classes, Path):
            lines = read_lines(flags.classes.expanduser()).splitlines()
            classes = [line.strip() for line in lines if line.strip()]
        elif flags.classes is not None:
            classes = list(flags.classes)
        return cls(network, statistics, classes, flags.weights_key, flags.channel_order)
