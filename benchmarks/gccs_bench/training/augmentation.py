"""Random crops, warps and flips, which are drawn on the host and applied on the device."""

import torch
from torch import Tensor, nn

from gccs_plugin._support.devices import to_device

from ..data.dataset import as_floats

# Each parameter of a warp is drawn uniformly from its range. An image's side is 2 long in these
# units, so a shift is up to a tenth of it.
_RANGES = {
    "view": (0.65, 1.1),
    "log aspect": (-0.15, 0.15),
    "angle": (-0.2, 0.2),
    "across": (-0.2, 0.2),
    "down": (-0.2, 0.2),
    "mirror": (-1.0, 1.0),
    "saturation": (0.4, 1.4),
    "contrast": (0.6, 1.3),
    "brightness": (-0.12, 0.12),
}
_TINT = 0.04
# From this many pixels, a CPU crops image by image faster than it gathers the whole batch.
_LEAST_SLICED = 64 * 64


def augment(
    x: Tensor,
    kind: str,
    generator: torch.Generator | None = None,
    batch: int | None = None,
    part: slice = slice(None),
) -> Tensor:
    """Return augmented images in [0, 1], from such images or from bytes.

    `x` may be one `part` of a batch of `batch` images, and then gets the same random changes as it
    would have got in the whole batch.
    """
    if kind == "none":
        return as_floats(x)
    count = batch or len(x)
    if kind.startswith("warp"):
        return _warped(as_floats(x), kind, generator, count, part)
    return as_floats(_shifted(x, kind, generator, count, part))


def _warped(
    x: Tensor, kind: str, generator: torch.Generator | None, count: int, part: slice
) -> Tensor:
    """Zoom, turn and shift each image a little, and vary its colours."""
    low, high = torch.tensor([*_RANGES.values(), *[(-_TINT, _TINT)] * x.shape[1]]).T
    draws = low.lerp(high, torch.rand(count, len(low), generator=generator))
    draws = to_device(draws[part], x.device)
    view, log_aspect, angle, across, down, mirror = draws.T[:6]
    side = torch.where(mirror < 0, -1.0, 1.0) if kind.endswith("-flip") else 1.0
    cos, sin, aspect = view * angle.cos(), view * angle.sin(), log_aspect.exp()
    matrix = torch.stack([side * cos * aspect, -sin, across, side * sin, cos / aspect, down], dim=1)
    grid = nn.functional.affine_grid(matrix.view(-1, 2, 3), list(x.shape), align_corners=False)
    x = nn.functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
    saturation, contrast, brightness, tint = draws[:, 6:, None, None].tensor_split([1, 2, 3], dim=1)
    x = x.mean(dim=1, keepdim=True).lerp(x, saturation)
    x = x.mean(dim=(1, 2, 3), keepdim=True).lerp(x, contrast)
    return (x + brightness + tint).clamp_(0, 1)


def _shifted(
    x: Tensor, kind: str, generator: torch.Generator | None, count: int, part: slice
) -> Tensor:
    """Pad each image by an eighth of its side, and take a random crop of the original size."""
    height, width = x.shape[2:]
    border = "reflect" if kind.startswith("reflect") else "constant"
    margin = max(1, min(height, width) // 8)
    top, left = torch.randint(2 * margin + 1, (2, count, 1), generator=generator)[:, part]
    is_flipped = torch.zeros_like(top, dtype=torch.bool)
    if kind.endswith("-flip"):
        is_flipped = torch.rand(count, 1, generator=generator)[part] >= 0.5
    if x.is_cpu and height * width >= _LEAST_SLICED:
        crops = torch.empty_like(x)
        draws = torch.cat([margin - top, margin - left, is_flipped], dim=1).tolist()
        for crop, image, (down, across, flips) in zip(crops, x.split(1), draws, strict=True):
            # Negative padding crops, so this shifts the image.
            moved = nn.functional.pad(image, [across, -across, down, -down], border)
            crop.copy_((moved.flip(3) if flips else moved)[0])
        return crops
    padded = nn.functional.pad(x, [margin] * 4, border)
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    columns = torch.where(is_flipped, columns.flip(1), columns)
    rows, columns = to_device(rows, x.device)[:, :, None], to_device(columns, x.device)[:, None, :]
    each = torch.arange(len(x), device=x.device)[:, None, None]
    return padded.permute(0, 2, 3, 1)[each, rows, columns].permute(0, 3, 1, 2)
