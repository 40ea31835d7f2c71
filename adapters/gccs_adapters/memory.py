"""Running a model on batches that fit the device's memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self, TypeVar

import torch

T = TypeVar("T")

# For a backward pass through ResNet-50, a batch of this many input values needs about 3 GB.
_USUAL_VALUES = 32 * 3 * 224 * 224
_limit: ContextVar[int | None] = ContextVar("batch limit", default=None)


@contextmanager
def batch_limit(images: int | None) -> Iterator[None]:
    """Cap every `BatchSize` that is made inside the block. This is how --batch-size reaches them.

    Halving cannot replace the cap: a process that asks a CPU for too much memory is usually
    killed, with no error to recover from.
    """
    token = _limit.set(min(filter(None, [images, _limit.get()]), default=None))
    try:
        yield
    finally:
        _limit.reset(token)


class BatchSize:
    """Holds the most images that a model gets at once, and halves that if memory runs out."""

    def __init__(self, most: int) -> None:
        self.size = min(most, _limit.get() or most)

    @classmethod
    def for_images(cls, shape: Sequence[int], most: int = 128) -> Self:
        """Start from `most`, or from fewer if images of this shape (C×H×W) are large."""
        return cls(min(most, max(2, _USUAL_VALUES // math.prod(shape))))

    def retry(self, work: Callable[[], T]) -> T:
        """Call `work`, which must read `size`, again and again until the device has room for it."""
        while True:
            tried = self.size  # `work` may itself halve it, for a step that then succeeds.
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if tried == 1 or not is_out_of_memory(error):
                    raise
            # Only here has the error been dropped, along with the tensors in its traceback.
            self.size = min(self.size, tried // 2)

    def map(self, work: Callable[[slice], T], count: int) -> list[T]:
        """Call `work` on consecutive slices of `count` rows, and return its results in order."""
        results, done = [], 0

        def next_batch() -> tuple[T, int]:
            end = min(count, done + self.size)
            return work(slice(done, end)), end

        while done < count:
            result, done = self.retry(next_batch)
            results.append(result)
        return results


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether memory ran out. MPS and the CPU say so only in a plain RuntimeError."""
    said = any(words in str(error) for words in ("out of memory", "DefaultCPUAllocator"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)
