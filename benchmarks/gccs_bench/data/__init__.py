"""Data sets: built-in ones, arrays and image files."""

from ._catalogue import BUILT_IN, load_dataset
from ._dataset import DIGEST_BYTES, Dataset, ImagesInMemory, Split
from ._feed import Feed
from ._flaws import changed_since, shared_images
from ._folder import is_number
from ._images import MAX_SIDE, ImageFiles, check_size
from ._regime import draw_training_images
from ._tables import read_lines
from ._test_images import unseen, with_leaky_splits
from ._test_set import TestSet, load_test_set, with_training_images
from ._validation import load_validation_set, with_held_out, with_validation_set

__all__ = [
    "BUILT_IN",
    "DIGEST_BYTES",
    "MAX_SIDE",
    "Dataset",
    "Feed",
    "ImageFiles",
    "ImagesInMemory",
    "Split",
    "TestSet",
    "changed_since",
    "check_size",
    "draw_training_images",
    "is_number",
    "load_dataset",
    "load_test_set",
    "load_validation_set",
    "read_lines",
    "shared_images",
    "unseen",
    "with_held_out",
    "with_leaky_splits",
    "with_training_images",
    "with_validation_set",
]
