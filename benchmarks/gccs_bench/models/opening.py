"""Opening a user's model, for a command's data set or from Python."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gccs_adapters.guard import Guarded, SelectedOutputs, normalises_itself, preprocessed
from gccs_plugin import GCCSClassifier
from gccs_plugin._support.networks import likely_shape, placement
from gccs_plugin._support.preprocessing import Preprocessing

from ..data.dataset import TEST, TRAIN, DataSplits, Shape, Split
from ..data.feed import correct
from ..data.image_files import ImageFiles
from ..data.image_record import unrecognisable
from ..data.split_names import split_kind
from ..data.unseen import fifth_held_out_for
from ..measures import WarningRecord
from ..options.sections import FileFormat
from ..options.user_code import file_digest, is_library, source_digest
from .checkpoints import PlainClassifier
from .files import Kind, ModelFiles, ModelOptions, ModelSource
from .inputs import ClassMapping, InputFormat, colour_steps, fitting_format, match_classes
from .networks import Transform
from .sources import load_source, names_factory, source_in_memory

_COMPARED = 200  # Two preprocessings are compared on this many images. More would be slower.


@dataclass(frozen=True)
class OpenedModel:
    """Holds a user's model, fitted to a data set.

    `model` takes what `prepared` returns: images in [0, 1], labelled by its outputs. `target` is
    what was opened, and is empty for a model in memory. `takes_flags` is false for one of this
    project's checkpoints beside other models, since the flags about input are then meant for those.
    """

    target: str
    source: ModelSource
    options: ModelOptions
    model: nn.Module
    steps: Preprocessing
    reading: InputFormat
    mapping: ClassMapping
    data: DataSplits
    notes: tuple[str, ...] = ()
    takes_flags: bool = True

    def prepared(self, images: Split) -> Split:
        """Return images of the data's classes as the model takes them, labelled by its outputs."""
        images = self.reading.of(images, self.data.name)
        return replace(images, labels=torch.tensor(self.mapping.labels)[images.labels])

    @property
    def class_names(self) -> dict[int, str]:
        return dict(zip(self.mapping.labels, self.data.class_names, strict=True))

    @property
    def output_names(self) -> list[str]:
        """Return a name for every output, including those whose classes the data lacks."""
        outputs, used = self.mapping.outputs, set(self.data.class_names)
        own = self.source.names_of(outputs) or [[str(output)] for output in range(outputs)]
        others = self.options.classes or [aliases[0] for aliases in own]
        names = dict(zip(self.mapping.indices, self.data.class_names, strict=True))
        return [
            names.get(output, f"output {output}" if other in used else other)
            for output, other in enumerate(others)
        ]

    @property
    def outputs(self) -> int:
        return len(self.mapping.classes) if self.mapping.is_masked else self.mapping.outputs

    @property
    def normalises_itself(self) -> bool:
        own = self.source.own
        return normalises_itself(self.source.network) or bool(own and own.is_inside)

    @property
    def identity(self) -> list[object]:
        """Return all that decides the model's outputs, as a key for stored results."""
        source, reading = self.source, self.reading
        code = _code_digests(self.target, self.options.network, source.network)
        resizing = reading.resizing.size, reading.resizing.description
        pixels = [reading.channels, resizing, reading.choices, self.steps.to_dict()]
        return [source.weights_sha256, code, pixels, self.mapping.indices, self.mapping.is_masked]

    def unseen(self) -> tuple[Split, list[str], list[WarningRecord]]:
        """Return the test images that the model is not known to have seen.

        Notes and warnings about that choice are returned with them.
        """
        data, name = self.data, self.source.name
        if (record := self.source.seen) is not None:
            if not data.has_stated_training and record.is_blind_to(data):
                raise ValueError(
                    f"{unrecognisable(name, data)} Put images that it has not seen in a folder "
                    "named test, or name the folder of its training files as --trained-on."
                )
            how = "trained or chosen" if self.source.hardened else "trained"
            if not len(images := data.test[~record.has_seen(data.test, data)]):
                raise ValueError(
                    f"{name} was {how} on every image in {data.name}. Give it unseen images."
                )
            seen = len(data.test) - len(images)
            return images, [f"Left out {seen:,} images that it was {how} on."] if seen else [], []
        on_disk = isinstance(data.test.images, ImageFiles)
        if data.path is None or len(data.train) or TEST in data.stated_splits:
            return data.test, [], []
        if self._has_known_fifth:
            images, warnings = fifth_held_out_for(Path(self.target).expanduser(), data)
            remark = f"It was trained on {data.name}, so only the held-out fifth is used."
            return images, [remark], warnings
        if data.has_stated_training:
            return data.test, [], []
        if data.stated_splits and (data.path.is_dir() or not on_disk):  # A CSV is exempt.
            raise ValueError(
                f"{data.name} has labels for a training split only, and an audit of training "
                "images would flatter the model. Add a test split. If the model never saw these "
                "images, name their own folder, CSV or .npy file as --dataset."
            )
        if split_kind(data.path.resolve().stem) != TRAIN:
            return data.test, [], []
        detail = (
            f"{data.name} is named like a training split. If the model was trained on these "
            "images, every figure is inflated."
        )
        return data.test, [], [WarningRecord("training split", detail)]

    @property
    def assumption(self) -> str | None:
        """Return the caveat that data without a test split was taken as unseen, if it applies."""
        data, origin = self.data, self.source.origin
        if data.has_stated_training or TEST in data.stated_splits:
            return None
        record = origin.trained_on if origin else None
        is_known = record.finds_copies_in(data) if record else self._has_known_fifth
        if is_known:
            return None
        but = ", but for exact copies of the checkpoint's training images" if record else ""
        return (
            f"{data.name} has no test split, so all its images were taken as unseen{but}. If the "
            "model was trained on some, these figures flatter it: pass --trained-on FOLDER."
        )

    @property
    def _has_known_fifth(self) -> bool:
        """Return whether it was trained on this folder, less the fifth that training holds out."""
        origin, data = self.source.origin, self.data
        on_disk = isinstance(data.test.images, ImageFiles)
        return origin is not None and on_disk and origin.dataset == data.name

    def surrogate(self, target: str) -> tuple[nn.Module, list[object]]:
        """Open a surrogate model, and return it with its identity.

        It gets this model's normalisation, unless its own is known.
        """
        options, shape = ModelOptions(self.options.network), self.data.test.stored_shape()
        source = load_source(target, options, shape, self.mapping.outputs)
        steps = Preprocessing() if source.origin else source.stored or self.steps
        model = preprocessed(source.network.to(placement(self.model)[0]), steps)
        code = _code_digests(target, options.network, source.network)
        return _masked(model, self.mapping), [source.weights_sha256, code]


def open_model(
    target: str | ModelFiles,
    options: ModelOptions,
    data: DataSplits,
    device: torch.device,
    *,
    is_alone: bool = True,
) -> OpenedModel:
    """Open a model for `data`. `is_alone` says that the flags can be meant for no other model."""
    files = ModelFiles.read(target)
    choices = options.file_format_for(files)
    if files.hardened:  # Its record counts as stated flags.
        size = options.image_size or files.hardened.image_size
        options = replace(options, image_size=size, file_format=choices)
    shape = data.test.stored_shape()
    shape = shape[0], *(options.image_size or shape[1:])
    source = load_source(files, options, shape, len(data.class_names))
    takes_flags = is_alone or source.origin is None
    if not takes_flags:
        classes = None if source.class_names else options.classes
        options = replace(options, statistics=None, channel_order=None, classes=classes)
    source.network.to(device)
    return replace(_fitted(files.location, source, options, choices, data), takes_flags=takes_flags)


def open_in_memory(
    network: nn.Module, options: ModelOptions, data: DataSplits, device: torch.device
) -> OpenedModel:
    """Open `network` as it is, with no library's preprocessing, and move it to `device`."""
    source = source_in_memory(network)
    network.to(device)
    return _fitted("", source, options, options.file_format, data)


def refuse_unused_flags(models: Sequence[OpenedModel], *, has_surrogate: bool = False) -> None:
    """Raise if --model or --weights-key has an effect on none of these models."""
    options, sources = models[0].options, [model.source for model in models]
    names = ", ".join(source.name for source in sources)
    if options.network and not (has_surrogate or any(source.takes_network for source in sources)):
        raise ValueError(f"--model has no effect on {names}, whose network is known. Leave it out.")
    has_sets = any(source.kind in (Kind.WEIGHTS, Kind.TIMM) for source in sources)
    if options.weights_key and not has_sets:
        raise ValueError(
            f"--weights-key has no effect on {names}, which has one set of weights. Leave it out."
        )


def _fitted(
    target: str, source: ModelSource, options: ModelOptions, choices: FileFormat, data: DataSplits
) -> OpenedModel:
    """Choose the model's preprocessing and image format, and match its outputs to the classes."""
    steps = colour_steps(source, options, data.test)
    model = preprocessed(source.network, steps)
    reading, outputs = fitting_format(source, model, options.image_size, choices, data)
    if reading.resizing.function or set(data.test.sizes()) != {reading.resizing.size}:
        steps = replace(steps, resizing=reading.resizing)
    mapping = _mapping(source, options, outputs, data)
    opened = OpenedModel(
        target, source, options, _masked(model, mapping), steps, reading, mapping, data
    )
    opened = _with_better_alpha(opened)
    notes = (*source.notes, *_settle_transform_input(opened), _colour_note(opened), str(mapping))
    return replace(opened, notes=notes)


def _mapping(
    source: ModelSource, options: ModelOptions, outputs: int, data: DataSplits
) -> ClassMapping:
    if options.masks_other_classes and len(data.class_names) < 2:
        raise ValueError("--mask-other-classes needs two classes or more; the data has one.")
    classes, names = data.class_names, source.names_of(outputs)
    try:
        indices, matching = match_classes(classes, outputs, names, options.classes, source.name)
    except ValueError as error:  # A misread folder is the likelier cause.
        raise ValueError(" Also, ".join([str(error), *data.warnings])) from error
    return ClassMapping(classes, indices, outputs, matching, is_masked=options.masks_other_classes)


def _masked(model: nn.Module, mapping: ClassMapping) -> nn.Module:
    return SelectedOutputs(model, mapping.indices) if mapping.is_masked else model


def _count_correct(opened: OpenedModel) -> int:
    images = opened.prepared(opened.data.test.sample(_COMPARED))
    return int(correct(Guarded(opened.model), images).sum())


def _with_better_alpha(opened: OpenedModel) -> OpenedModel:
    """Put transparent images over white if the model is more accurate that way.

    Data loaders drop the alpha channel, unless their user chose otherwise.
    """
    origin, reading = opened.source.origin, opened.reading
    images = opened.data.test.sample(_COMPARED)
    if opened.options.file_format.alpha or (origin and origin.shape):
        return opened
    files = images.images
    if not isinstance(files, ImageFiles) or not files.count_transparent(images.positions):
        return opened
    on_white = replace(opened, reading=replace(reading, choices=reading.choices.but(alpha="white")))
    return max((opened, on_white), key=_count_correct)


def _settle_transform_input(opened: OpenedModel) -> list[str]:
    """Choose torchvision's `transform_input` by accuracy, since no state dict records it."""
    source, network = opened.source, opened.source.network
    if source.built_as is None or source.hardened or not getattr(network, "transform_input", False):
        return []
    when_on = _count_correct(opened)
    network.transform_input = False  # type: ignore[assignment]
    if not source.is_published and _count_correct(opened) > when_on + 1:
        return ["transform_input is off, since the model is more accurate without it."]
    network.transform_input = True  # type: ignore[assignment]
    return ["transform_input is on, as with torchvision's published weights."]


def _colour_note(opened: OpenedModel) -> str:
    steps = opened.steps
    if steps.statistics is not None:
        return f"Normalisation, {steps.source}: {steps}."
    order = ", in BGR order" if steps.bgr else ""
    if opened.source.origin or opened.normalises_itself:
        return f"Normalisation: inside the model{order}."
    return f"Normalisation: none, so the model gets [0, 1]{order}. See --mean and --std."


def _code_digests(target: str, network_name: str | None, network: nn.Module) -> list[object]:
    """Return digests of the user's modules that build the network or define its layers.

    Libraries are left out, so that an upgrade does not make a stored model look like another.
    """
    names = [name for name in (target, network_name) if name and names_factory(name)]
    homes = {type(layer).__module__ for layer in network.modules()}
    modules = (sys.modules.get(home) for home in homes if not is_library(home))
    files = (Path(getattr(module, "__file__", None) or "") for module in modules)
    layers = sorted(file_digest(file) for file in files if file.is_file())
    return [list(map(source_digest, names)), layers]


_USUAL_SHAPE = 3, 224, 224


def load(
    path: str | os.PathLike[str],
    *,
    model: str | None = None,
    input_shape: Shape | None = None,
    backbone: nn.Module | None = None,
    transform: Transform | None = None,
) -> nn.Module:
    """Open any model that `gccs audit` takes, on the CPU and in eval mode.

    The result takes images in [0, 1] and returns logits. It applies the normalisation that the
    model's files record, and guesses none. It does not resize. Its `class_names` and `input_shape`
    are those of its training data, or None where the files do not say.

    Args:
        path: A checkpoint, a file of weights, the output folder of `gccs harden`, a folder of timm,
            transformers or PEFT, a name on timm's or Hugging Face's hub, or `module:function`.
        model: The command's `--model`: the network of a file of weights, or an adapter's base.
        input_shape: (C, H, W), for a network that must be built to fit its images.
        backbone: For a checkpoint of your own network, a fresh instance of that network.
        transform: For a table's checkpoint that was trained through a transform, that transform.
    """
    if not isinstance(path, str) and not Path(path).expanduser().exists():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    files = ModelFiles.read(os.fspath(path))
    if files.origin is None and (backbone is not None or transform is not None):
        raise ValueError(
            f"backbone= and transform= are for this project's checkpoints, and {path} is not one. "
            "Name its network with model=, as in model='resnet18' or model='module:function'."
        )
    options = ModelOptions(model, backbone=backbone, transform=transform)
    size = files.hardened.image_size if files.hardened else None
    shape = input_shape or ((_USUAL_SHAPE[0], *size) if size else _USUAL_SHAPE)
    with torch.random.fork_rng(devices=[]):
        source = load_source(files, options, shape, None)
    published = source.own if source.is_published else None
    steps = source.stored or published or Preprocessing()
    network: Any = source.network
    if steps.changes_pixels or not isinstance(network, GCCSClassifier | PlainClassifier):
        network = PlainClassifier(steps.layer(), network)
    network.class_names = _class_names(source)
    network.input_shape = input_shape or _input_shape(source)
    if source.has_stated_normalisation:
        network.normalization_is_stated = True
    return network.cpu().eval()


def _class_names(source: ModelSource) -> tuple[str, ...] | None:
    outputs = getattr(source.network, "num_classes", None)
    fitting = (names for names in source.class_names if outputs in (None, len(names)))
    return tuple(aliases[0] for aliases in next(fitting, [])) or None


def _input_shape(source: ModelSource) -> Shape | None:
    if source.origin and source.origin.shape:
        return source.origin.shape
    size = source.hardened.image_size if source.hardened else None
    if size is None and (source.is_published or source.hardened) and source.own:
        size = source.own.resizing.size if source.own.resizing else None
    return (likely_shape(source.network)[0], *size) if size else None
