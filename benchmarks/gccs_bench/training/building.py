"""Building a defense's untrained model: its transform, normalisation, network and head."""

from dataclasses import dataclass

import torch
from torch import nn

import gccs_plugin
from gccs_plugin import GCCSClassifier
from gccs_plugin._support.checks import HeadError
from gccs_plugin._support.pipelines import own_preprocessing
from gccs_plugin._support.preprocessing import Preprocessing

from ..data.dataset import DataSplits
from ..defenses.defense import RowNetwork
from ..models.networks import PixelTransform, TransformedNetwork, build_network
from ..options.sections import Normalization, Training
from ..options.user_code import import_object


@dataclass(frozen=True)
class Blueprint:
    """Describes a network by the shared options, or by a defense's own where it has them."""

    model: str
    pretrained: bool
    head: str | None
    normalization: str | None  # None leaves it to the network.
    transform: str | None = None
    is_own: bool = False  # The defense has its own network, to which no flag applies.

    @classmethod
    def of(cls, setup: Training, own: RowNetwork) -> "Blueprint":
        if own.model is None:
            normalization = own.normalization or setup.normalization
            return cls(setup.model, setup.pretrained, setup.head, normalization, own.transform)
        pretrained = setup.pretrained and ":" not in own.model
        return cls(own.model, pretrained, own.head, own.normalization, own.transform, is_own=True)

    def built(self, data: DataSplits, *, keeps_head: bool) -> GCCSClassifier:
        """Build the wrapped model for this data, with its normalisation and any transform."""
        network, head = self._network(data), self.head
        steps = self._preprocessing(network, data)
        if self.transform is not None:
            transform = PixelTransform(import_object(self.transform), self.transform)
            network = TransformedNetwork(transform, steps.layer(), network)
            steps, head = Preprocessing(), head and f"network.{head}"
        try:
            return gccs_plugin.wrap(
                network,
                len(data.class_names),
                keep_head=None if keeps_head else False,  # None keeps only a head that fits.
                normalize=steps,
                head=head,
                input_shape=data.shape,
            )
        except HeadError as error:
            raise ValueError(self._about_head(error.candidates)) from error

    def trained_network(self, data: DataSplits) -> nn.Module | None:
        """Return the network if it comes with trained weights, which a user's factory may load."""
        if not self.pretrained and ":" not in self.model:
            return None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # The new head affects the learning rate.
            network = self._network(data)
        return network if self.pretrained or is_trained(network) else None

    def usual_normalization(self, *, has_trained_weights: bool) -> Normalization:
        """Choose the default normalisation.

        A user's own network may begin with steps that need raw pixels.
        """
        if self.pretrained:
            return "model"
        return "none" if ":" in self.model and not has_trained_weights else "data"

    def _network(self, data: DataSplits) -> nn.Module:
        return build_network(
            self.model, data.shape, len(data.class_names), pretrained=self.pretrained
        )

    def _preprocessing(self, network: nn.Module, data: DataSplits) -> Preprocessing:
        kind = self.normalization or self.usual_normalization(
            has_trained_weights=is_trained(network)
        )
        if kind != "model":
            return Preprocessing.given(data.statistics if kind == "data" else None)
        advice = f"{self._advice('normalization', 'data')}, or none for pixels in [0, 1]."
        try:
            own = own_preprocessing(network, data.shape)
        except ValueError as error:
            raise ValueError(f"Cannot tell how {self.model} normalises. {advice}") from error
        if own is None:
            raise ValueError(f"{self.model} has no normalisation of its own. {advice}")
        return own

    def _about_head(self, candidates: str) -> str:
        cause = f"Cannot tell which layer of {self.model} is the last."
        if self.head is not None:
            cause = f"{self.model} has no Linear or Conv2d layer named {self.head!r}."
        if self.transform is not None:
            candidates = candidates.replace("'network.", "'")
        return f"{cause} {self._advice('head', 'NAME')}. {candidates}"

    def _advice(self, option: str, value: str) -> str:
        if self.is_own:
            return f'Give its row the option {option} = "{value}"'
        return f"Pass --{option} {value}"


@torch.no_grad()
def is_trained(network: nn.Module) -> bool:
    """Return whether the network looks trained: a normalisation layer's scales are unequal."""
    named = network.named_parameters()
    scales = (weight for name, weight in named if name.rpartition(".")[2] == "weight")
    known = (weight for weight in scales if not nn.parameter.is_lazy(weight))
    return any(weight.ndim == 1 and len(weight.unique()) > 1 for weight in known)
