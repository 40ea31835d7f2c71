"""Decoding one image file. Every function here may run in several threads at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from gccs_plugin.preprocessing.steps import Size

from ..experiment import FileFormat

MAX_FILE_PIXELS = 80_000_000
MAX_ASPECT = 200
FULL_DEPTH = 16
_UPRIGHT = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)
_TOO_LARGE = Image.DecompressionBombError, Image.DecompressionBombWarning  # If warnings are errors.


class Header(NamedTuple):
    size: Size  # The height and width after any EXIF rotation.
    deep: bool  # Whether it has more than 8 bits a value.
    colour: bool
    has_alpha: bool
    unread_bands: bool


class Decoded(NamedTuple):
    image: Image.Image  # Upright and opaque. Deep grey is in mode F, from 0 to 1.
    transparent: bool
    lossy: bool


def read_header(path: Path) -> Header:
    """Read what the file's header says, and refuse a file that is too large to decode."""
    with _opened(path) as image:
        # A PNG's own getexif would decode the whole image, so call the base class's.
        turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        turned = turn in _QUARTER_TURNS and image.format != "TIFF"  # Already upright.
        bands = getattr(image, "tag_v2", {}).get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        return Header(
            image.size if turned else (image.height, image.width),
            _is_deep_grey(image) or _is_deep_colour(image),
            Image.getmodebase(image.mode) != "L",
            image.has_transparency_data,
            bands > len(image.mode.removesuffix("X")),
        )


def decode(path: Path, choices: FileFormat) -> Decoded:
    bits = choices.bit_depth or FULL_DEPTH
    with _opened(path) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # Phones add a preview.
            raise ValueError("it has several frames. Save the one that you mean.")
        if bits != FULL_DEPTH and _is_deep_colour(image):
            raise ValueError(
                f"only the top 8 of its 16 bits of colour can be read, which loses most of {bits} "
                "bits. Scale it to the full range, or put the images in an .npz file."
            )
        image.load()
        is_deep, lossy = _is_deep_grey(image), _is_lossy(image, path)
        # ImageOps.exif_transpose would fail on writing a mistyped tag back.
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        upright = image if turn is None else image.transpose(turn)
        if is_deep:
            return Decoded(_from_deep(np.asarray(upright), bits), transparent=False, lossy=lossy)
        if image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no fixed range. Save it with 8 or 16 bits.")
        if not image.has_transparency_data:
            return Decoded(upright, transparent=False, lossy=lossy)
        opaque = _opaque(upright.convert("RGBA"), choices.alpha, is_tiff=image.format == "TIFF")
        return Decoded(*opaque, lossy)


def in_bytes(image: Image.Image) -> Image.Image:
    """Scale a 16-bit image to 8 bits. Pillow's own conversion would clip it instead."""
    if image.mode != "F":
        return image
    return Image.fromarray((np.asarray(image) * 255).round().astype(np.uint8))


def is_image(path: Path) -> bool:
    try:
        with _opened(path):
            return True
    except ValueError:
        return False


def _formats() -> list[str]:
    """List the formats that Pillow may try, with the usual ones first."""
    Image.init()
    # Pillow hands EPS to Ghostscript, which would run the file as a program.
    return list(dict.fromkeys(name for name in ("JPEG", "PNG", *Image.ID) if name != "EPS"))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_formats()) as image:
            width, height = image.size
            if width * height > MAX_FILE_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(
                    f"it is {height}×{width}, past the limit of {MAX_FILE_PIXELS:,} pixels or of "
                    f"{MAX_ASPECT} to 1."
                )
            yield image
    except Image.UnidentifiedImageError as error:
        raise ValueError(
            f"Cannot read the image {path}: it is damaged, or has a format or bands that Pillow "
            "does not know. Save it as a PNG or JPEG of one or three bands, or remove it."
        ) from error
    except (OSError, ValueError, SyntaxError, *_TOO_LARGE) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format == "WEBP":  # Pillow does not say which of its two codecs a file uses.
        return b"VP8L" not in path.read_bytes()
    is_jpeg_in_tiff = "jpeg" in str(image.info.get("compression"))
    return is_jpeg_in_tiff or image.format in ("JPEG", "MPO", "AVIF", "HEIF")


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _is_deep_colour(image: Image.Image) -> bool:
    """Detect 16-bit colour. Pillow keeps the top 8 bits, and only its decoder shows the rest."""
    if image.mode not in ("RGB", "RGBA", "RGBX", "CMYK"):
        return False
    return any(
        f";16{order}" in str(tile[3]) for tile in getattr(image, "tile", ()) for order in "BLN"
    )


def _from_deep(values: np.ndarray, bits: int) -> Image.Image:
    white = 2**bits - 1
    if values.max() > white:
        raise ValueError(f"it has the value {values.max()}, which --bit-depth {bits} cannot hold.")
    return Image.fromarray(values.astype(np.float32) / np.float32(white))


def _opaque(image: Image.Image, alpha: str | None, *, is_tiff: bool) -> tuple[Image.Image, bool]:
    """Return the image without its alpha band, and whether any pixel was transparent."""
    transparent = bool(np.asarray(image.getchannel("A")).min() < 255)
    if alpha == "drop" or not transparent:
        return image.convert("RGB"), transparent
    if alpha is None and is_tiff:
        raise ValueError(
            "its fourth band may be opacity or data, such as near infrared. Pass --alpha drop to "
            "leave that band out, or --alpha white to put the image over white."
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image), True
