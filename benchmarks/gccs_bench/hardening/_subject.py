"""The model to harden, with its training, validation and test images."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, under_attack
from gccs_plugin.torch_guards.gradients import is_quantised
from gccs_plugin.torch_guards.weights import load_weights

from ..auditing import ModelUnderAttack
from ..checkpoints import save_hardened, without_normalisation
from ..data import Split, load_test_set, load_validation_set, unseen, with_training_images
from ..experiment import AuditCommand, HardenCommand
from ..user_code import source_digest
from ..user_models import Audited, file_format

# Fewer validation images say little, and more are taken from a small training set.
_VALIDATION_SHARE, _LEAST_VALIDATION, _MOST_VALIDATION, _MOST_SHARE = 0.1, 50, 1000, 0.2
_PROBES = 8


class _Logarithm(nn.Module):
    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


class Subject:
    """`model` takes images in [0, 1] and gives logits. Training it changes the user's `network`."""

    def __init__(self, options: HardenCommand, device: torch.device) -> None:
        as_audit = _as_audit(options)
        choices = file_format(options.target, as_audit)
        whole = load_test_set(options.dataset, options.data_dir, choices)
        data = with_training_images(whole)
        self.audited = audited = Audited(options.target, as_audit, device, data)
        audited.take(audited.unseen.sample(options.attack_images))
        self.network = without_normalisation(audited.opened.network)
        self.test = audited.prepared(audited.unseen)
        self.notes = audited.notes
        if whole.train is None:
            self.notes.append(self._held_out_note())
        if audited.mapping.outputs > len(data.class_names):
            self.notes.append("The model will forget the classes that the data has no images of.")
        self.has_unseen_validation = bool(options.validation_set)
        self.train, self.validation = self._divided(options)
        self.model = self._trainable()
        self._dtypes = {name: value.dtype for name, value in self._state().items()}
        self.network.float()
        self.original = self.weights()

    @property
    def shape(self) -> torch.Size:
        return self.train[:1].tensors()[0].shape[1:]

    def identity(self) -> list[object]:
        """All that training and validation see."""
        digest = hashlib.sha256()
        for images in (self.train, self.validation):
            digest.update(b"".join(one.digest for one in images.facts()))
            digest.update(images.labels.numpy().tobytes())
            digest.update(images[:_PROBES].tensors()[0].numpy().tobytes())
        audited = self.audited
        outputs = audited.mapping.indices, audited.mapping.is_masked
        name = audited.options.model or audited.target
        source = source_digest(name) if ":" in name and not Path(name).exists() else None
        steps = audited.steps.to_dict()
        return [audited.opened.weights_sha256, source, steps, outputs, digest.hexdigest()]

    def weights(self) -> dict[str, Tensor]:
        """Under the keys, and in the types, of the user's own network."""
        layout = torch.contiguous_format
        return {
            name: value.to("cpu", self._dtypes[name], copy=True, memory_format=layout)
            for name, value in self._state().items()
        }

    def restore(self, weights: dict[str, Tensor]) -> None:
        load_weights(self.network, self.network.state_dict() | weights)
        self.audited.model.to(memory_format=torch.contiguous_format).eval()
        self.model.eval()

    def save_checkpoint(self, path: Path) -> None:
        """For a model that came as one of this project's checkpoints."""
        digests = self.train.digests() | self.validation.digests()
        source = Path(self.audited.target).expanduser()
        save_hardened(source, self.audited.opened.network, digests, path)

    def _state(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def _held_out_note(self) -> str:
        text = f"A fifth of {self.audited.data.name} is held out as test images."
        if self.audited.opened.origin and self.audited.opened.origin.trained_on:
            return text
        return f"{text} If the model was trained on them, give it train and test folders."

    def _divided(self, options: HardenCommand) -> tuple[Split, Split]:
        audited, data = self.audited, self.audited.data
        assert data.train is not None
        train = data.train
        if options.validation_set:
            others = {"test": data.split, "training": train}
            given = load_validation_set(
                options.validation_set, audited.choices, data.name, data.class_names, others
            )
            validation = audited.prepared(given.split, given)
            return audited.prepared(_sampled(train, options.train_images)), validation
        if options.hold_out:
            if options.hold_out >= len(train):
                raise ValueError(f"--hold-out leaves none of the {len(train):,} training images.")
            train, validation = train.hold_out(options.hold_out / len(train))
            train = _sampled(train, options.train_images)
        else:
            train, validation = self._with_validation(_sampled(train, options.train_images))
        return audited.prepared(train), audited.prepared(validation)

    def _with_validation(self, images: Split) -> tuple[Split, Split]:
        """Images that the model is known not to have seen are the best judges."""
        wanted = min(max(_VALIDATION_SHARE * len(images), _LEAST_VALIDATION), _MOST_VALIDATION)
        wanted = min(wanted, _MOST_SHARE * len(images))
        origin = self.audited.opened.origin
        fresh = unseen(images, origin.trained_on) if origin and origin.trained_on else images[:0]
        if len(images) > len(fresh) >= wanted:
            self.has_unseen_validation = True
            validation = fresh.sample(max(1, round(wanted)))
            return unseen(images, validation.digests()), validation
        return images.hold_out(wanted / len(images))

    def _trainable(self) -> nn.Module:
        audited, name = self.audited, self.audited.opened.name
        weights = [weight for weight in self.network.parameters() if weight.is_floating_point()]
        if is_quantised(self.network) or not weights:
            raise ValueError(f"{name} has no weights that can be trained. Harden its float form.")
        with under_attack(audited.model, seed=0) as guarded:
            probe = ModelUnderAttack(guarded, *self.validation.sample(_PROBES).tensors(), _PROBES)
        if probe.gradient_failure:
            raise ValueError(
                f"{name} cannot be trained, since it has no gradient ({probe.gradient_failure}). "
                "Harden the network without that step."
            )
        for weight in weights:  # The first layers, which are often frozen, have to change most.
            weight.requires_grad_()
        model = Guarded(audited.model)
        return nn.Sequential(model, _Logarithm()) if probe.gives_probabilities else model


def _sampled(images: Split, count: int | None) -> Split:
    if count and count > len(images):
        raise ValueError(f"--train-images is {count:,}; there are only {len(images):,}.")
    return images.sample(count) if count else images


def _as_audit(options: HardenCommand) -> AuditCommand:
    """The batch size is that of training, and the audit keeps its own."""
    shared = AuditCommand.model_fields.keys() & HardenCommand.model_fields.keys()
    values = {name: getattr(options, name) for name in shared - {"batch_size", "eps"}}
    values["target"] = (options.target,)
    return AuditCommand.model_construct(**values)
