"""Defenses, their names such as `gccs+jacobian=0.1:fine-tuned`, and users' own losses."""

import inspect
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from gccs_adapters.guard import seeded
from gccs_adapters.options import checked_options, option_types
from gccs_plugin import Simplex
from gccs_plugin._support.checks import check_choice, suggest
from gccs_plugin.adversarial.methods import Forward, Step
from gccs_plugin.simplex import DEFAULT_MEAN

from ..options.sections import Normalization
from ..options.user_code import import_object, source_digest
from ..storage.records import public_argument
from .parts import (
    GCCS,
    GRID_SIZE,
    PARTS,
    Context,
    CrossEntropy,
    Loss,
    Objective,
    Part,
    Penalty,
    RobustGCCS,
    Setting,
    WeightPerturbation,
    WholeLoss,
    Wrapper,
    target_std,
)

NETWORK_OPTIONS: dict[str, Any] = {
    "model": str,
    "head": str,
    "normalization": Normalization,
    "transform": str,
}


@dataclass(frozen=True)
class RowNetwork:
    """Names a defense's own network and transform. Without a `model`, it uses the table's."""

    model: str | None = None
    head: str | None = None
    normalization: str | None = None
    transform: str | None = None
    start_weights: str | None = None  # A digest, if its model comes with trained weights.

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "RowNetwork":
        return cls(**{key: options[key] for key in NETWORK_OPTIONS if key in options})

    @property
    def user_code(self) -> list[str]:
        """Return the `module:name` references that building the network would import."""
        names = [self.model] if ":" in str(self.model) else []
        return [name for name in (*names, self.transform) if name is not None]


_OFFERED = ("eps", "norm")  # A user's loss with these parameters gets the table's values.


@dataclass(frozen=True, kw_only=True)
class OwnLoss(WholeLoss):
    """Wraps a user's function from (model, x, y) to a loss, whose keywords are its options."""

    reference: str
    keywords: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tuned: str | None = None  # The keyword whose value is tuned.
    grid: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not callable(import_object(self.reference)):
            raise ValueError(f"{self.reference} must be a function from (model, x, y) to a loss.")
        # A built-in part has these as class attributes, so they cannot be fields.
        vars(self).update(name=self.reference, title=self.reference)
        if self.tuned:
            vars(self)["setting"] = Setting(self.tuned, self.grid, self._start)

    def configured(
        self, keywords: Mapping[str, Any], tuned: str | None, grid: Sequence[float] | None
    ) -> "OwnLoss":
        """Return the loss with these keywords, and refuse now what a call would refuse later."""
        named = self._parameters
        if (tuned is None) != (grid is None):
            example = next((name for name in named if name not in _OFFERED), "lam")
            raise ValueError(
                f"To tune {self.name}, give both the keyword and its values, as in "
                f'setting = "{tuned or example}" and grid = {list(grid or (0.01, 0.1, 1, 10))}.'
            )
        tuned = tuned and tuned.replace("-", "_")
        if tuned in keywords:
            raise ValueError(f"{tuned} of {self.name} is both given and tuned. Leave one out.")
        passed = [*keywords, *filter(None, [tuned])]
        kinds = {parameter.kind for parameter in self._signature.parameters.values()}
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for key in passed:
                if not named:
                    raise ValueError(f"{self.name} takes no keywords; got {key!r}.")
                check_choice(f"keyword of {self.name}", key, list(named))
        try:
            self._signature.bind("model", "x", "y", **dict.fromkeys([*self.offered, *passed]))
        except TypeError as error:
            raise ValueError(
                f"{self.name} must be a function from (model, x, y) to a loss, whose other "
                f"arguments are eps, norm, or have a default or an option ({error})."
            ) from error
        try:
            stored = json.loads(json.dumps(keywords, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The options of {self.name} are recorded, so they must be numbers, texts or lists "
                f"({error})."
            ) from error
        return replace(self, keywords=stored, tuned=tuned, grid=tuple(grid or ()))

    @property
    def value(self) -> float:
        """Return the value of the tuned keyword. Before tuning, that is the function's default."""
        if self.given is None and self._default is not None:
            return self._default
        value = super().value
        # Taking the grid's own entry keeps an int from becoming a float.
        return next((choice for choice in self.grid if choice == value), value)

    @property
    def source(self) -> str | None:
        """Return a digest of the function's source files, joined to the names in `offered`."""
        digest = source_digest(self.reference)
        return digest and "-".join([digest, *self.offered])

    def loss(self, context: Context) -> Loss:
        threat = {"eps": context.eps, "norm": context.norm.name}
        keywords = {name: threat[name] for name in self.offered} | dict(self.keywords)
        if self.tuned:
            keywords[self.tuned] = self.value
        return partial(import_object(self.reference), **keywords)

    @property
    def _signature(self) -> inspect.Signature:
        function = import_object(self.reference)
        return inspect.signature(getattr(function, "forward", function))

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        """Return the named parameters that follow the model, the images and the labels."""
        others = list(self._signature.parameters.values())[3:]
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return {parameter.name: parameter for parameter in others if parameter.kind in kinds}

    @property
    def offered(self) -> list[str]:
        """Return those of `eps` and `norm` that are among the function's parameters."""
        return [name for name in _OFFERED if name in self._parameters]

    @property
    def _default(self) -> float | None:
        default = getattr(self._parameters.get(self.tuned or ""), "default", None)
        return default if isinstance(default, int | float) else None

    @property
    def _start(self) -> float:
        """Return the value in the grid from which tuning starts."""
        second = sorted(self.grid)[1]
        return next((choice for choice in self.grid if choice == self._default), second)


FINE_TUNED = ":fine-tuned"

BASELINE = CrossEntropy.name
SLIDES = tuple(
    name + suffix
    for name in (BASELINE, "gccs", "jacobian", "input-gradient", "cross-lipschitz")
    for suffix in ("", FINE_TUNED)
)
ALL = (*SLIDES, "mmc", "pgd-at", "trades")

# A defense with no setting of its own tunes this factor on the table's learning rate.
RATE_SETTING = Setting("rate ×", (0.5, 1, 2, 4), 1, allow_zero=False)
_ROW_OPTIONS = {
    "weight_decay": NonNegativeFloat,
    "learning_rate": PositiveFloat,
    "grid": list[float],
    "title": str,
    **NETWORK_OPTIONS,
}
_OWN_LOSS_OPTIONS = _ROW_OPTIONS | {"setting": str, "grid": list[int | float]}


@dataclass(frozen=True)
class Defense:
    """Holds the parts of a training loss, with the options and the network that it trains."""

    parts: tuple[Part, ...]
    fine_tuned: bool = False
    # If they are set, the next three override the values that all defenses share.
    weight_decay: float | None = None
    learning_rate: float | None = None
    grid: list[float] | None = field(default=None, hash=False)
    network: RowNetwork = field(default_factory=RowNetwork)
    own_title: str | None = field(default=None, compare=False)
    # These are the user's options as they are recorded, without the title.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # A table fills these two in for a defense that has a user's code.
    fingerprint: str | None = None
    own_loss_value: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Defense":
        """Build a defense from its name, such as `gccs+jacobian=0.1:fine-tuned`."""
        parts = tuple(map(_parse_part, text.strip().removesuffix(FINE_TUNED).split("+")))
        objectives = [part.name for part in parts if isinstance(part, Objective)]
        if len({part.name for part in parts}) < len(parts) or len(objectives) > 1:
            raise ValueError(f"{text!r} repeats a part, or has more than one objective.")
        others = [part for part in parts if not isinstance(part, WeightPerturbation)]
        if len(others) < len(parts) and sum(part.is_adversarial for part in parts) != 1:
            raise ValueError(f"awp goes with one adversary, as in pgd-at+awp; got {text!r}.")
        for part in parts:
            if isinstance(part, WholeLoss) and len(others) > 1:
                raise ValueError(
                    f"{part.name} is a whole loss, with its own objective and adversary; "
                    f"{text!r} adds to it."
                )
        return cls(parts, text.strip().endswith(FINE_TUNED))

    @staticmethod
    def names_user_code(text: str) -> bool:
        """Tell whether parsing this name would import a module."""
        return ":" in text.strip().removesuffix(FINE_TUNED)

    def configured(self, options: Mapping[str, Any]) -> "Defense":
        """Return the defense with these options, which are its own or those of its parts."""
        if isinstance(first := self.parts[0], OwnLoss):
            ours = {key: value for key, value in options.items() if key in _OWN_LOSS_OPTIONS}
            checked = checked_options(self.name, ours, _OWN_LOSS_OPTIONS)
            self._check_grid(checked.get("grid"), Setting("setting", (), 0))
            keywords = {key: value for key, value in options.items() if key not in ours}
            loss = first.configured(keywords, checked.get("setting"), checked.get("grid"))
            parts: tuple[Part, ...] = (loss,)
            checked |= {key: public_argument(value) for key, value in loss.keywords.items()}
        else:
            by_part = [_option_types(part) for part in self.parts]
            types = _ROW_OPTIONS | {key: kind for own in by_part for key, kind in own.items()}
            checked = checked_options(self.name, options, types)
            self._check_grid(checked.get("grid"), self.open_setting or RATE_SETTING)
            parts = tuple(
                replace(part, **{key: checked[key] for key in checked.keys() & keys})
                for part, keys in zip(self.parts, by_part, strict=True)
            )
        if "weight_decay" in checked and self.decay_factor is not None:
            raise ValueError(f"{self.name} has a weight decay in its name and in its options.")
        own: dict[str, Any] = {
            key: checked.get(key) for key in ("weight_decay", "learning_rate", "grid")
        }
        title, network = checked.pop("title", None), RowNetwork.of(checked)
        self._check_network(network)
        return replace(self, parts=parts, network=network, own_title=title, options=checked, **own)

    def _check_grid(self, grid: list[float] | None, setting: Setting) -> None:
        if grid is None:
            return
        if not len(grid) == len(set(filter(setting.allows, grid))) == GRID_SIZE:
            raise ValueError(
                f"The grid of {self.name} needs {GRID_SIZE} different values of its "
                f"{setting.label}, none negative, so that every defense gets as many trials; "
                f"got {grid}."
            )

    def _check_network(self, network: RowNetwork) -> None:
        if self.fine_tuned and network != RowNetwork(transform=network.transform):
            raise ValueError(
                f"{self.name} goes on from the network of {BASELINE}, so give the model, head or "
                "normalization to that defense."
            )
        if network.head is not None and network.model is None:
            raise ValueError(
                f"The head of {self.name} is for a model of its own. For the table's, pass --head."
            )

    def refuse_options(self, names: Iterable[str], command: str) -> None:
        """Raise ValueError if it was given one of these options, which the command cannot use."""
        given = {*self.options, *(["title"] if self.own_title else [])}
        if moot := [name for name in names if name in given]:
            raise ValueError(f"The {moot[0]} of {self.name} would have no effect in {command}.")

    def started_from(self, baseline: "Defense") -> "Defense":
        """Give a fine-tuned defense the baseline's network, and by default its transform too."""
        if not self.fine_tuned:
            return self
        transform = self.options.get("transform", baseline.network.transform)
        return replace(self, network=replace(baseline.network, transform=transform))

    @property
    def name(self) -> str:
        parts = (p.name if p.given is None else f"{p.name}={p.given:g}" for p in self.parts)
        return "+".join(parts) + (FINE_TUNED if self.fine_tuned else "")

    @property
    def title(self) -> str:
        if self.own_title:
            return self.own_title
        title = " + ".join(part.title for part in self.parts)
        if self.name == BASELINE + FINE_TUNED:
            return f"{title}, trained longer"
        return f"{title}, fine-tuned" if self.fine_tuned else title

    @cached_property
    def source(self) -> str | None:
        """Return the digests of the user's source files, followed by `+` and the fingerprint."""
        losses = (part.source for part in self.parts if isinstance(part, OwnLoss))
        networks = map(source_digest, self.network.user_code)
        files = "-".join(filter(None, [*losses, *networks, self.network.start_weights]))
        return f"{files}+{self.fingerprint}" if self.fingerprint else files or None

    @property
    def user_code(self) -> list[str]:
        """Return the `module:name` of the defense's own loss, network and transform."""
        losses = (part.reference for part in self.parts if isinstance(part, OwnLoss))
        return [*losses, *self.network.user_code]

    @property
    def keywords(self) -> Mapping[str, Any]:
        """Return the keywords of a user's loss. Unlike `options`, they keep whole paths."""
        return self.parts[0].keywords if isinstance(self.parts[0], OwnLoss) else {}

    @cached_property
    def loss_value(self) -> float | None:
        """Return the loss on a fixed batch, which reveals a later change to the loss."""
        if self.has_own_loss:
            return self.own_loss_value
        with seeded(0), torch.enable_grad():
            layers = nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)
            x, y = torch.rand(12, 1, 4, 4).double(), torch.arange(12) % 3
            context = Context(0.1, attack_steps=2, class_counts=torch.tensor([1, 2, 4]))
            model = nn.Sequential(*layers).double()
            return float(self.loss(context)(model, 0.1 + 0.8 * x, y).detach())

    @property
    def identity(self) -> list[object]:
        """Return all that is particular to this defense's training, to key its stored work."""
        value = None if self.loss_value is None else f"{self.loss_value:.5g}"
        options = {**self.options, **self.keywords}
        return [self.name, options, self.source, value, self.learning_rate, self.weight_decay]

    @property
    def has_own_loss(self) -> bool:
        return isinstance(self.parts[0], OwnLoss)

    @property
    def uses_threat(self) -> bool:
        """Return whether the loss depends on eps or on the norm."""
        return any(part.is_adversarial or getattr(part, "offered", None) for part in self.parts)

    @property
    def is_gccs(self) -> bool:
        return any(isinstance(part, GCCS | RobustGCCS) for part in self.parts)

    @property
    def keeps_head(self) -> bool:
        return all(part.keeps_head for part in self.parts)

    @property
    def open_part(self) -> Part | None:
        """Return the part to tune, which is the last one whose setting was not given.

        The other parts take their defaults.
        """
        tunable = (p for p in reversed(self.parts) if p.setting and p.setting.grid)
        return next((part for part in tunable if part.given is None), None)

    @property
    def open_setting(self) -> Setting | None:
        return self.open_part.setting if self.open_part else None

    def with_setting(self, setting: float) -> "Defense":
        parts = (replace(p, given=setting) if p is self.open_part else p for p in self.parts)
        return replace(self, parts=tuple(parts))

    @property
    def settings_texts(self) -> list[str]:
        return [text for part in self.parts for text in part.settings_texts]

    @property
    def open_eps(self) -> float | None:
        """Return the default factor on the training eps, if one is left to tune."""
        return next((part.open_eps for part in self.parts if part.open_eps), None)

    def at_eps(self, factor: float) -> "Defense":
        """Return the defense with this factor on the eps of each adversary that has none."""
        return replace(self, parts=tuple(p.at_eps(factor) if p.open_eps else p for p in self.parts))

    @property
    def decay_factor(self) -> float | None:
        """Return the factor on the weight decay that `cross-entropy=FACTOR` fixes."""
        return next((part.given for part in self.parts if isinstance(part, CrossEntropy)), None)

    def simplex(self, num_classes: int) -> Simplex:
        mean = next((part.value for part in self.parts if isinstance(part, GCCS)), DEFAULT_MEAN)
        return Simplex(num_classes, target_mean=mean, target_std=target_std(mean))

    def loss(self, context: Context) -> Loss:
        """Combine the parts into one function from (model, x, y) to the training loss."""
        for part in self.parts:
            if isinstance(part, WeightPerturbation):
                context = replace(context, weight_perturbation=part.value)
        for part in self.parts:
            if isinstance(part, WholeLoss):
                return part.loss(context)
        objective = next((p for p in self.parts if isinstance(p, Objective)), CrossEntropy())
        criterion = objective.criterion(context)

        def fitted(model: nn.Module, x: Tensor, y: Tensor) -> Forward:
            z = model(x).float()
            fit = criterion(z, y)
            return Forward(z, fit, fit)

        step: Step = fitted
        wrappers = [part for part in self.parts if isinstance(part, Wrapper)]
        for wrapper in sorted(wrappers, key=_depth):
            step = wrapper.around(step, context)
        return lambda model, x, y: step(model, x, y).loss


def built_in_parts(row: str) -> list[Part]:
    """Return the built-in parts in a stored defense's name, without importing anything."""
    names = (text.partition("=")[0] for text in row.removesuffix(FINE_TUNED).split("+"))
    return [PARTS[name]() for name in names if name in PARTS]


def _option_types(part: Part) -> dict[str, Any]:
    return {name: kind for name, kind in option_types(part).items() if name != "given"}


def _depth(part: Wrapper) -> tuple[bool, int]:
    """Order the wrappers so that penalties are innermost, and see the images trained on."""
    return not isinstance(part, Penalty), list(PARTS).index(part.name)


def _parse_part(text: str) -> Part:
    name, equals, written = (piece.strip() for piece in text.partition("="))
    if name not in PARTS:
        if ":" not in name or name.partition(":")[0] in PARTS:
            raise ValueError(
                f"Unknown defense {text!r}. {suggest(name, list(PARTS))} A name may end in "
                f"{FINE_TUNED}."
            )
        if equals:
            raise ValueError(
                f"{name} takes its keywords from a --config file, in a table that has its name; "
                f"got {text!r}."
            )
        return OwnLoss(reference=name)
    kind = PARTS[name]
    if not equals:
        return kind()
    if kind.setting is None:
        raise ValueError(f"{name} has no setting; got {text!r}.")
    try:
        value = float(written)
    except ValueError:
        value = math.nan
    if not kind.setting.allows(value):
        bound = f" up to {kind.setting.most:g}" if kind.setting.most < math.inf else ""
        raise ValueError(
            f"The setting of {name} must be a positive number{bound}; got {written!r}."
        )
    return kind(value)
