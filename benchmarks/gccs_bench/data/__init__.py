"""Data sets: built-in ones, arrays, image files and a user's own torch data sets."""

from ._class_names import with_class_order
from ._dataset import (
    Dataset,
    Facts,
    ImagesInMemory,
    ResizedArrays,
    Shape,
    Split,
    as_floats,
    first_duplicates,
    narrow_range,
)
from ._feed import Feed, correct, outputs
from ._image_record import ImageRecord, unrecognisable
from ._images import MAX_SIDE, ImageFiles, check_size, resizing_note
from ._opening import dataset_in_memory, load_dataset, read_as, sources_of, with_validation
from ._regime import draw_training_images
from ._sampling import attacked_sample, sample_warnings
from ._sketch_files import write_sketches
from ._splits import TEST, TRAIN, is_number, split_kind
from ._tables import read_lines
from ._torch_sets import TorchImages
from ._trained_on import TrainedOn, without_trained_on
from ._unseen import changed_since, fifth_held_out_for, shared_images

__all__ = [
    "MAX_SIDE",
    "TEST",
    "TRAIN",
    "Dataset",
    "Facts",
    "Feed",
    "ImageFiles",
    "ImageRecord",
    "ImagesInMemory",
    "ResizedArrays",
    "Shape",
    "Split",
    "TorchImages",
    "TrainedOn",
    "as_floats",
    "attacked_sample",
    "changed_since",
    "check_size",
    "correct",
    "dataset_in_memory",
    "draw_training_images",
    "fifth_held_out_for",
    "first_duplicates",
    "is_number",
    "load_dataset",
    "narrow_range",
    "outputs",
    "read_as",
    "read_lines",
    "resizing_note",
    "sample_warnings",
    "shared_images",
    "sources_of",
    "split_kind",
    "unrecognisable",
    "with_class_order",
    "with_validation",
    "without_trained_on",
    "write_sketches",
]
