"""Data sets: built-in ones, .npz files and image folders."""

from ._catalogue import BUILT_IN, load_dataset
from ._dataset import Dataset, ImagesInMemory, Split

__all__ = ["BUILT_IN", "Dataset", "ImagesInMemory", "Split", "load_dataset"]
