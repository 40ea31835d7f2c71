"""What a checkpoint keeps of its training images, so that no audit counts those."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._dataset import DIGEST_BYTES, Split, first_twins
from ._sketches import SKETCH, as_sketches, candidates, look_alike

_MOST_SKETCHES = 500_000  # safetensors allows a header of 100 MB.
_MOST_VAGUE = 0.03  # Past this share, sketches cannot tell this kind of image apart.


@dataclass(frozen=True)
class ImageRecord:
    digests: frozenset[bytes]
    sketches: frozenset[bytes] | None = None  # With none, only exact copies are recognised.

    @classmethod
    def of(cls, *splits: Split) -> "ImageRecord":
        """Built-in data is large and has a name, by which `--trained-on` finds its copies."""
        digests = frozenset(one.digest for split in splits for one in split.facts())
        if not (own := [split for split in splits if not split.is_built_in]):
            return cls(digests)
        each = [one for split in own for one in split.sketches()]
        sketches, twins = as_sketches(each), first_twins(*own).numpy()
        one, other = candidates(sketches, sketches).T
        # A sketch that fits another picture here would fit unseen ones too.
        is_vague = look_alike(sketches[one], sketches[other]) & (twins[one] != twins[other])
        vague = {each[at] for at in one[is_vague]}
        if len(vague) > _MOST_VAGUE * len(each):
            return cls(digests)
        return cls(digests, frozenset(each) - vague)

    def __or__(self, other: "ImageRecord") -> "ImageRecord":
        known = [one.sketches for one in (self, other) if one.sketches is not None]
        sketches = frozenset[bytes]().union(*known) if known else None
        return ImageRecord(self.digests | other.digests, sketches)

    def recognises(self, images: Split, beside: Split | None = None) -> Tensor:
        """For each image. `beside` has other images at hand, none of them a twin of these."""
        seen = self._has_equal(images)
        if images.is_built_in:  # It stays whole but for exact copies.
            return seen
        each, twins = images.sketches(), first_twins(images)
        # Where a training image itself is at hand, its pixels judge better than its sketch.
        absent = (self.sketches or frozenset()) - set(images[seen].sketches())
        if beside and absent:
            absent -= set(beside[self._has_equal(beside)].sketches())
        these, those = as_sketches(each), as_sketches(sorted(absent))
        one, other = candidates(these, those).T
        seen[one[look_alike(these[one], those[other])]] = True
        return torch.isin(twins, twins[seen])

    def _has_equal(self, images: Split) -> Tensor:
        found = [one.digest in self.digests for one in images.facts()]
        return torch.tensor(found, dtype=torch.bool)

    def stored(self) -> dict[str, str]:
        """The keys that it adds to a checkpoint's `training`."""
        keys = {"images": b"".join(sorted(self.digests))}
        if self.sketches is not None and len(self.sketches) <= _MOST_SKETCHES:
            keys["sketches"] = zlib.compress(b"".join(sorted(self.sketches)))
        return {key: base64.b64encode(value).decode() for key, value in keys.items()}

    @classmethod
    def read(cls, training: Mapping[str, Any]) -> "ImageRecord | None":
        if "images" not in training:
            return None
        digests = _pieces(base64.b64decode(training["images"]), DIGEST_BYTES)
        if "sketches" not in training:
            return cls(digests)
        stream, most = zlib.decompressobj(), _MOST_SKETCHES * SKETCH.itemsize
        try:
            joined = stream.decompress(base64.b64decode(training["sketches"]), most + 1)
        except zlib.error:
            joined = b""
        if not stream.eof or len(joined) % SKETCH.itemsize:
            raise ValueError("Its sketches of the training images are damaged.")
        return cls(digests, _pieces(joined, SKETCH.itemsize))


def _pieces(joined: bytes, size: int) -> frozenset[bytes]:
    return frozenset(joined[at : at + size] for at in range(0, len(joined), size))
