"""`gccs_bench.harden`, which hardens a model that is in memory."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.utils import data as torch_data

from gccs_adapters.guard import as_module, seeded
from gccs_plugin.torch_guards.modules import placement

from ..auditing import Chunks
from ..experiment import FileFormat, HardenOptions, read_options, reload_edited_modules
from ..workers import Workers, chosen_device
from ._given import FromMemory
from ._pipeline import run_hardening
from ._report import HardeningReport

# These say how a command finds and reads files, or how it ends.
_COMMAND_ONLY = (
    *("target", "model", "weights_key", "dataset", "validation_set", "image_size"),
    *("timeout", "traceback", *FileFormat.model_fields),
)
_BATCH = 64


def harden(
    model: nn.Module, train: Any, test: Any, *, validation: Any = None, **arguments: Any
) -> HardeningReport:
    """Harden a copy of `model`, as `gccs harden` does.

    The model and the random state stay as they were. Bad input raises `ValueError` before any work.

    Args:
        model: Any classifier that `audit` takes, if it can be trained. It is taken as it is, so
            pass `mean` and `std` if it expects normalised images.
        train: A data set or a loader of images in [0, 1] and their labels, or one such pair of
            tensors. It needs images of every class of the model.
        test: Images that the model has not seen, in any of those forms.
        validation: More unseen images, on which the result is chosen. By default it is chosen on
            half of `test`, and the report is on the other half.
        **arguments: They are named like the flags, with underscores: `eps=2 / 255` or
            `max_clean_drop=0.05`. With `out`, the command's files are written there, and an
            interrupted call goes on from its work.
    """
    if moot := [name for name in _COMMAND_ONLY if arguments.get(name) is not None]:
        advice = " Pass the images as validation=." if moot[0] == "validation_set" else ""
        raise ValueError(f"{moot[0]} is for the command alone, which reads files.{advice}")
    model = as_module(model)
    home = placement(model)[0]
    device = str(arguments.get("device") or home)
    options = read_options(HardenOptions, arguments | {"device": device})
    with _folder(options.out) as out, torch.inference_mode(mode=False), torch.enable_grad():
        reload_edited_modules()
        with seeded(options.seed, chosen_device(options.device)):
            named = {"train": train, "test": test, "validation": validation}
            sets = {
                name: _data_set(images, name)
                for name, images in named.items()
                if images is not None or name != "validation"
            }
            report = run_hardening(FromMemory(options, model, sets), out, Workers())
    assert report is not None
    if report.model is not None:
        with suppress(NotImplementedError):  # An exported graph has one mode for good.
            report.model.to(home).eval()
    return report


@contextmanager
def _folder(out: Path | None) -> Iterator[Path]:
    """Yield the caller's output folder, or else a temporary one."""
    if out is not None:
        yield out
        return
    with TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        except BaseException as error:
            vars(error).pop("__notes__", None)  # They point to work that goes with the folder.
            raise


def _data_set(images: Any, name: str) -> Any:
    """Return the images as a data set: the caller's own if possible, to keep its transforms."""
    items = images
    if isinstance(images, torch_data.DataLoader):
        items = images.dataset
        if _gives_each_item(images) and _has_pairs(items):
            return items
    elif _has_pairs(images):
        return images
    elif isinstance(images, torch_data.Dataset):
        images = torch_data.DataLoader(images, _BATCH)
    try:
        chunks = [(x.cpu().clone(), y.cpu()) for x, y in Chunks(images, None)]
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {name}: {error}") from error
    read: Any = torch_data.TensorDataset(*map(torch.cat, zip(*chunks, strict=True)))
    read.classes = getattr(items, "classes", None)
    return read


def _gives_each_item(loader: torch_data.DataLoader[Any]) -> bool:
    """Say whether a loader yields its whole data set, with no sampler or collate of its own."""
    plain = torch_data.SequentialSampler, torch_data.RandomSampler
    return (
        type(loader) is torch_data.DataLoader
        and type(loader.sampler) in plain
        and loader.batch_size is not None
        and len(loader.sampler) == len(loader.dataset)  # type: ignore[arg-type]
        and loader.collate_fn is torch_data.default_collate
    )


def _has_pairs(items: Any) -> bool:
    """Say whether indexing `items` gives one image and its label."""
    is_indexed = hasattr(items, "__getitem__") and hasattr(items, "__len__")
    if not is_indexed or isinstance(items, torch_data.IterableDataset | dict) or not len(items):
        return False
    first = items[0]
    return isinstance(first, tuple | list) and len(first) == 2 and getattr(first[0], "ndim", 3) != 4


# Without this, help() and editors would show only **arguments.
_signature = inspect.signature(harden)
harden.__signature__ = _signature.replace(  # type: ignore[attr-defined]
    parameters=[
        *list(_signature.parameters.values())[:-1],
        *(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in HardenOptions.model_fields
            if name not in _COMMAND_ONLY
        ),
    ]
)
