"""Training a model for a defense, a data set and a seed, as a command's options say."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import nn

from gccs_adapters.memory import BatchSize
from gccs_plugin import GCCSClassifier, Simplex
from gccs_plugin._support.files import parsed_checkpoint
from gccs_plugin.adversarial.norms import NORMS
from gccs_plugin.checkpoint import load_layers, outputs_differ
from gccs_plugin.simplex import MANY_CLASSES

from ..data.dataset import DataSplits, Split, draw_training_images
from ..data.feed import correct
from ..data.image_record import ImageRecord
from ..data.loading import load_dataset, with_validation
from ..data.names import with_class_order
from ..defenses.defense import BASELINE, Defense, RowNetwork
from ..defenses.parts import Context, Loss
from ..devices import chosen_device
from ..measures import check_budgets
from ..models.checkpoints import trained_checkpoint
from ..models.files import listed_classes
from ..models.networks import without_transform
from ..options.commands import Experiment, TrainingCommand
from ..options.sections import Command, FileFormat, Schedule, Training
from ..options.user_code import source_digest
from ..rendering.progress import note, track
from ..storage.records import weights_digest
from ..storage.work import Work
from .building import Blueprint
from .defaults import fastest_precision, fitted_schedule, usual_precision
from .history import RobustScore, accuracy
from .loop import TrainingOutcome, even_batches, fastest_layout, measure_batch_norm, train
from .step import Replica

VALIDATION_SHARE = 0.1
_MOST_ATTACKED = 1000  # This many held-out images choose the epoch, as in Rice et al. (2020).
_OF_THE_NETWORK = ("model", "pretrained", "head", "normalization", "transform")
# The head is solved on a sample of the images, since more would cost time and memory.
_SOLVED_IMAGES, _SOLVING_BATCH, _STATISTICS_BATCHES = 5000, 64, 8


@dataclass(frozen=True)
class Trainer:
    """Trains a model for any defense and seed, with one data set and one set of options."""

    data: DataSplits
    setup: Training
    device: torch.device
    replica: Replica = field(default_factory=Replica)
    start_weights: str | None = None  # A digest, if the network comes with trained weights.

    @cached_property
    def model_source(self) -> str | None:
        """Return a digest of the user's source files that define the network, if there are any."""
        return source_digest(self.setup.model) if ":" in self.setup.model else None

    @property
    def identity(self) -> list[object]:
        """Return all that the training of every defense shares, to key its stored work."""
        setup = self.setup.but(eps=self.setup.eps[:1])
        return [self.data.fingerprint, setup, self.model_source, self.start_weights]

    def checkpoint(self, model: GCCSClassifier, defense: Defense, seed: int) -> bytes:
        """Return the bytes of the model's checkpoint, which records how it was trained."""
        training = {
            "dataset": self.data.name,
            "class_names": self.data.class_names,
            "input_shape": self.data.shape,
            "defense": defense.name,
            "seed": seed,
            "options": defense.options,
            **self.setup.model_dump(mode="json", exclude=set(Schedule.model_fields)),
            "eps": self.setup.training_eps,
            "schedule": self.schedule(defense).model_dump(mode="json"),
            "file_format": self.data.choices.model_dump(exclude={"label_column"}),
        }
        if defense.network != RowNetwork():
            blueprint = vars(Blueprint.of(self.setup, defense.network))
            training |= {key: blueprint[key] for key in _OF_THE_NETWORK}
        seen = ImageRecord.of(self.drawn(seed))
        return trained_checkpoint(
            model, training=training, trained_on=seen, is_gccs=defense.is_gccs
        )

    def restored(
        self, checkpoint: bytes, seed: int, own: RowNetwork
    ) -> tuple[GCCSClassifier, bool]:
        """Return the model that `checkpoint` was written from, and whether its loss was GCCS."""
        tensors, config = parsed_checkpoint(checkpoint)
        blueprint, training = Blueprint.of(self.setup, own), config["training"]
        is_same = (blueprint.model, own.transform) == (training["model"], training.get("transform"))
        if is_same:
            model = self.untrained(replace(Defense.parse(BASELINE), network=own), seed)
            load_layers(model, tensors)
            model.head.simplex = Simplex(**config["simplex"])
            if own.user_code or self.model_source:  # It may have been edited.
                is_same = not outputs_differ(model, tensors, config)
        if not is_same:
            raise ValueError(
                f"The checkpoint of {training['defense']} does not give back the model that was "
                "trained. If its network or transform has changed, leave out --reaudit to train it "
                "again. If not, register all that they keep as parameters or buffers."
            )
        return self.for_attacks(model), not config["baseline"]

    def for_attacks(self, model: GCCSClassifier) -> GCCSClassifier:
        """Put the model in the memory layout and the mode that training leaves it in."""
        layout = fastest_layout(model, self.data.train[:2].tensors()[0])
        return model.to(memory_format=layout).eval()

    def untrained(self, defense: Defense, seed: int) -> GCCSClassifier:
        """Build a fresh model. Baselines are wrapped too, so all have one structure and scaling."""
        torch.manual_seed(seed)
        blueprint = Blueprint.of(self.setup, defense.network)
        return blueprint.built(self.data, keeps_head=defense.keeps_head).to(self.device)

    def with_start_weights(self, defense: Defense) -> Defense:
        """Record a defense's own pretrained weights, so that it is trained again if they change."""
        own = defense.network
        trained = Blueprint.of(self.setup, own).trained_network(self.data) if own.model else None
        if trained is None:
            return defense
        return replace(defense, network=replace(own, start_weights=weights_digest(trained)))

    def _continued(self, start: GCCSClassifier, defense: Defense, seed: int) -> GCCSClassifier:
        if "transform" not in defense.options:
            return copy.deepcopy(start)
        model = self.untrained(defense, seed)
        weights = without_transform(start.backbone).state_dict()
        without_transform(model.backbone).load_state_dict(weights)
        return model

    def splits(self, seed: int = 0) -> tuple[Split, Split | None]:
        """Return the images to train on, and those that choose the epoch."""
        images = self.drawn(seed)
        if not self.setup.best_epoch:
            return images, None
        share = VALIDATION_SHARE
        if self.setup.best_robust_epoch:  # No more are held out than are attacked.
            share = min(share, _MOST_ATTACKED / len(images))
        return self.with_validation(seed, share=share)

    def with_validation(
        self, seed: int, fold: int = 0, share: float = VALIDATION_SHARE
    ) -> tuple[Split, Split]:
        """Return the training images, and validation images that were given or are held out."""
        images, given = self.drawn(seed), self.data.validation
        return images.hold_out(share, fold) if given is None else (images, given)

    def drawn(self, seed: int) -> Split:
        """Return this seed's training images, after any subsampling, imbalance and label noise."""
        return draw_training_images(self.data.train, self.setup, len(self.data.class_names), seed)

    def _solve_head(self, model: GCCSClassifier, images: Split) -> None:
        """Solve the head after batch norm has seen these images, as training will use them."""
        sample, batch = images.sample(_SOLVED_IMAGES), BatchSize(_SOLVING_BATCH)

        def solve() -> None:
            batches = even_batches(sample, batch.size)
            first = batches[:_STATISTICS_BATCHES]
            measure_batch_norm(model, (part.tensors()[0].to(self.device) for part in first))
            model.solve_head(part.tensors() for part in track(batches, "Solving the head"))

        try:
            batch.retry(solve)
        except ValueError as error:
            raise ValueError(f"{error} --no-solved-head trains it from a small start.") from error

    def can_solve_head(self) -> bool:
        """Return whether ridge regression can solve the head, by a trial on two images."""
        with torch.random.fork_rng(devices=[]):
            model = self.untrained(Defense.parse(BASELINE), seed=0)
        try:
            model.solve_head(self.data.train[:2].tensors())
        except ValueError:
            return False
        return True

    def _epoch_score(self, validation: Split) -> Callable[[torch.nn.Module], float]:
        setup, decoders = self.setup, self.replica.decoders
        if setup.best_robust_epoch:
            if self.data.validation is None:  # A tuning trial may hold out more.
                validation = validation.sample(_MOST_ATTACKED)
            return RobustScore(validation, setup.training_eps, NORMS[setup.norm](), setup.balanced)
        return lambda model: accuracy(
            correct(model, validation, decoders), validation.labels, balanced=setup.balanced
        )

    def schedule(self, defense: Defense) -> Schedule:
        """Return the shared schedule, with the values that the defense has of its own."""
        own = defense_schedule(Schedule.of(self.setup), defense)
        return own.but(epochs=self.setup.fine_tune_epochs) if defense.fine_tuned else own

    def describe(self) -> str:
        setup = self.setup
        steps = setup.epochs * setup.steps_per_epoch(len(self.splits()[0]))
        start = " The head starts from ridge regression." if setup.solved_head else ""
        pixels = ""
        if setup.normalization == "none":
            pixels = " The network gets pixels in [0, 1], with no normalisation."
        elif self.model_source:
            pixels = f" The network gets normalised images (--normalization {setup.normalization})."
        return f"Training: {Schedule.of(setup)}. That is {steps:,} steps.{start}{pixels}"

    def settings_text(self, defense: Defense) -> str:
        """Return a defense's hyperparameters as text, relative to the shared ones."""
        shared, own = Schedule.of(self.setup), self.schedule(defense)
        texts = defense.settings_texts
        if own.learning_rate != shared.learning_rate:
            texts.append(_relative_text("rate", own.learning_rate, shared.learning_rate))
        return ", ".join([*texts, _relative_text("decay", own.weight_decay, shared.weight_decay)])

    def loss(self, defense: Defense, images: Split) -> Loss:
        setup, replica = self.setup, self.replica
        counts = images.labels.bincount(minlength=len(self.data.class_names)).to(self.device)
        norm, weight = NORMS[setup.norm](), None if replica.is_alone else lambda: replica.weight
        return defense.loss(
            Context(
                setup.training_eps,
                norm,
                setup.train_attack_steps,
                setup.gccs_cross_entropy,
                counts,
                weight,
                gccs_target=setup.gccs_target,
                attacks_in_eval_mode=setup.train_attack_mode == "eval",
            )
        )

    def fit(
        self,
        defense: Defense,
        seed: int,
        *,
        start: GCCSClassifier | None = None,
        images: Split | None = None,
        validation: Split | None = None,
        epochs: float | None = None,
        work: Work | None = None,
        after_epoch: Callable[[torch.nn.Module, int], object] | None = None,
    ) -> tuple[GCCSClassifier, TrainingOutcome]:
        """Train a model. A fine-tuned defense continues from a copy of `start`."""
        if start is None:
            model = self.untrained(defense, seed)
        else:
            model = self._continued(start, defense, seed)
        model.head.simplex = defense.simplex(model.num_classes)
        images, validation = self.splits(seed) if images is None else (images, validation)
        if start is None and self.setup.solved_head:
            self._solve_head(model, images)
        outcome = train(
            model,
            self.loss(defense, images),
            images,
            self.schedule(defense),
            seed,
            epochs=epochs,
            score=self._epoch_score(validation) if validation and self.setup.best_epoch else None,
            averaging=self.setup.weight_averaging,
            work=work,
            label=f"Training {defense.name}",
            replica=self.replica,
            after_epoch=after_epoch,
        )
        return model, outcome


def defense_schedule(shared: Schedule, defense: Defense) -> Schedule:
    """Return `shared` with the defense's own learning rate and weight decay."""
    if (decay := defense.weight_decay) is None:
        decay = shared.weight_decay * (1 if defense.decay_factor is None else defense.decay_factor)
    rate = defense.learning_rate or shared.learning_rate
    return shared.but(learning_rate=rate, weight_decay=decay)


def _relative_text(name: str, value: float, shared: float) -> str:
    return f"{name} × {value / shared:g}" if shared else f"{name} {value:g}"


# These flags override a defense's options. No flag overrides a defense's own network.
_SCHEDULE_FLAGS = {"weight_decay": "weight_decay", "learning_rate": "learning_rate"}
_PART_FLAGS = {"steps": "train_attack_steps"}


def configured_defenses(texts: Sequence[str], options: Command) -> list[Defense]:
    """Return the defenses with their options. A flag overrides a value in a config file."""
    defenses = []
    for text in texts:
        defense = Defense.parse(text)
        own = options.options.get(text, options.options.get(defense.name, {}))
        flags = _SCHEDULE_FLAGS if defense.has_own_loss else _SCHEDULE_FLAGS | _PART_FLAGS
        kept = {
            key: value for key, value in own.items() if flags.get(key) not in options.overriding
        }
        if "model" in kept and "normalization" in options.model_fields_set:
            kept.setdefault("normalization", vars(options)["normalization"])
        defenses.append(defense.configured(kept))
    return defenses


def build_trainer(options: TrainingCommand) -> Trainer:
    """Open the data and settle every option.

    Flags override the preset, and the preset overrides the defaults.
    """
    options = options.with_preset()
    norm = NORMS[options.norm]()
    check_budgets(options.eps if "eps" in options.model_fields_set else None, norm)
    if 0 in options.eps:
        raise ValueError("--eps must be above zero.")
    device, choices = chosen_device(options.device), FileFormat.of(options)
    if options.cuda_graphs and device.type != "cuda":
        raise ValueError(f"--cuda-graphs needs a CUDA device, and this run is on {device}.")
    classes = listed_classes(options.classes) or []
    data = load_dataset(
        options.dataset, options.data_dir, options.image_size, choices, classes=classes
    )
    # Beside --checkpoint, the flag lists that model's outputs, of which the data may lack some.
    if classes and not (isinstance(options, Experiment) and options.checkpoint):
        data = with_class_order(data, classes)
    data = with_validation(data, options)
    pretrained = Blueprint.of(options, RowNetwork()).trained_network(data)
    setup = Training.of(_with_fitted_defaults(options, data, pretrained, device))
    if max(setup.eps) >= norm.diameter(math.prod(data.shape)):
        raise ValueError(
            f"--eps {max(setup.eps):g} in {norm.symbol} lets any image of {data.name} become "
            "any other. Budgets are on the scale of [0, 1] pixels."
        )
    is_default = setup.solved_head and "solved_head" not in options.model_fields_set
    if is_default and not Trainer(data, setup, device).can_solve_head():
        setup = setup.but(solved_head=False)
    _announce(data, setup, device)
    replica = Replica(
        decoders=options.workers, compile=options.compile, cuda_graphs=options.cuda_graphs
    )
    start_weights = None if pretrained is None else weights_digest(pretrained)
    return Trainer(data, setup, device, replica, start_weights)


def _with_fitted_defaults(
    options: TrainingCommand, data: DataSplits, pretrained: nn.Module | None, device: torch.device
) -> TrainingCommand:
    if data.is_built_in("digits"):
        options = options.with_defaults(epochs=20, batch_size=64)
    classes = len(data.class_names)
    images = draw_training_images(data.train, options, classes, seed=0)
    options = options.with_defaults(**fitted_schedule(options, images, pretrained))
    is_narrow = classes >= MANY_CLASSES and not options.gccs_cross_entropy
    return options.with_defaults(
        precision=usual_precision(data.shape, device, options.model),
        normalization=Blueprint.of(options, RowNetwork()).usual_normalization(
            has_trained_weights=pretrained is not None
        ),
        solved_head=pretrained is not None,
        gccs_target="narrow" if is_narrow else "round",
        eps=(data.usual_eps,),
        fine_tune_epochs=math.ceil(options.epochs * 2 / 5),
    ).but(best_epoch=options.best_epoch or options.best_robust_epoch)


def _announce(data: DataSplits, setup: Training, device: torch.device) -> None:
    shape, classes = "×".join(map(str, data.shape)), len(data.class_names)
    note(
        f"{data.name}: {len(data.train):,} training and {len(data.test):,} test images of {shape}, "
        f"{classes} classes. Model {setup.model} on {device}."
    )
    for text in data.notes:
        note(text)
    for warning in data.warnings:
        note(f"Warning: {warning}")
    if setup.precision == "bf16" and fastest_precision(device) != "bf16":
        note(
            f"Warning: {device} only emulates bf16, which can be ten times slower. "
            "Try --precision fp32."
        )
