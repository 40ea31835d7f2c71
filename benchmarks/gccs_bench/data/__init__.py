"""Data sets: built-in ones, arrays and image files."""

from ._dataset import (
    DIGEST_BYTES,
    Dataset,
    ImagesInMemory,
    ResizedArrays,
    Shape,
    Split,
    narrow_range,
)
from ._feed import Feed, correct, outputs
from ._images import MAX_SIDE, ImageFiles, check_size, resizing_note
from ._opening import load_dataset, read_as, sources_of, with_validation
from ._regime import draw_training_images
from ._splits import TEST, TRAIN, is_number, split_kind
from ._tables import read_lines
from ._unseen import changed_since, fifth_held_out_for, shared_images

__all__ = [
    "DIGEST_BYTES",
    "MAX_SIDE",
    "TEST",
    "TRAIN",
    "Dataset",
    "Feed",
    "ImageFiles",
    "ImagesInMemory",
    "ResizedArrays",
    "Shape",
    "Split",
    "changed_since",
    "check_size",
    "correct",
    "draw_training_images",
    "fifth_held_out_for",
    "is_number",
    "load_dataset",
    "narrow_range",
    "outputs",
    "read_as",
    "read_lines",
    "resizing_note",
    "shared_images",
    "sources_of",
    "split_kind",
    "with_validation",
]
