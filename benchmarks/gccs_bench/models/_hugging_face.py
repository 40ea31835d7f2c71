"""Load Hugging Face's classifiers by name or from a folder, as transformers does."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ._extra_keys import is_record, passed_over, some

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_FOR_PRETRAINING = re.compile(r"(.*\.)?(pooler\.dense\.(weight|bias)|mask_token)")


def library(package: str, name: str) -> ModuleType:
    """Import an optional package, or say that the model `name` needs it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name} is no file, and as a Hugging Face model it needs `pip install {package}`."
        ) from error


@contextmanager
def failing_as(complaint: str, advice: str = "") -> Iterator[None]:
    """Turn any error into a ValueError that gives the complaint, the cause and the advice."""
    try:
        yield
    except Exception as error:  # Downloads and builders fail in many ways.
        cause = str(error).strip().partition("\n")[0][:400].rstrip(".")
        raise ValueError(f"{complaint}: {cause}. {advice}".strip()) from error


def file_in(name: str, file: str) -> str | None:
    """Return the path of a file in a model's folder or hub repository, or None if it lacks it."""
    if Path(name).is_dir():
        return str(path) if (path := Path(name, file)).is_file() else None
    cached_file = library("transformers", name).utils.cached_file
    try:
        return cached_file(name, file)
    except (OSError, ValueError):
        return None


def pretrained(classifiers: Any, name: str, **options: Any) -> tuple[nn.Module, dict[str, Any]]:
    """Return the model and transformers' report on its keys. No code that the files name is run."""
    return classifiers.from_pretrained(
        name, trust_remote_code=False, weights_only=True, output_loading_info=True, **options
    )


def read_hugging_face(name: str) -> tuple[nn.Module, list[str]]:
    classifiers = library("transformers", name).AutoModelForImageClassification
    with failing_as(f"There is no checkpoint file at {name}, nor a model that transformers reads"):
        model, loading = pretrained(classifiers, name)
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"{name} is no trained classifier: it lacks {some(missing)}. Give the folder that "
            "save_pretrained wrote after fine-tuning."
        )
    extra = sorted(loading["unexpected_keys"])
    if layers := [key for key in extra if not (is_record(key) or _FOR_PRETRAINING.fullmatch(key))]:
        raise ValueError(
            f"{name} has weights that the network in its config.json lacks: {some(layers)}. Load "
            "it in a module:function of your own."
        )
    return model, passed_over(extra)
