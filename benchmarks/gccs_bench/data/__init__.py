"""Data sets: built-in ones, .npz files and image folders."""

from ._catalogue import BUILT_IN, load_dataset
from ._dataset import DIGEST_BYTES, Dataset, ImagesInMemory, Split
from ._feed import Feed
from ._flaws import changed_since, overlap
from ._folder import is_number
from ._images import MAX_SIDE, Resize, Size, check_size
from ._regime import draw_training_images
from ._test_set import TestSet, load_test_set
from ._validation import with_held_out, with_validation_set

__all__ = [
    "BUILT_IN",
    "DIGEST_BYTES",
    "MAX_SIDE",
    "Dataset",
    "Feed",
    "ImagesInMemory",
    "Resize",
    "Size",
    "Split",
    "TestSet",
    "changed_since",
    "check_size",
    "draw_training_images",
    "is_number",
    "load_dataset",
    "load_test_set",
    "overlap",
    "with_held_out",
    "with_validation_set",
]
