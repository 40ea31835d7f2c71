"""Shifts, warps and mirrors, drawn on the host and applied on the images' device."""

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.devices import sent

# The range of each draw of a warp. A side is 2 long, so a shift is up to a tenth of it.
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


def augment(
    x: Tensor,
    kind: str,
    generator: torch.Generator | None = None,
    batch: int | None = None,
    part: slice = slice(None),
) -> Tensor:
    """`x` may be one `part` of a `batch`, and then gets what it would have got in the whole."""
    if kind == "none":
        return x
    mirrors, count = kind.endswith("-flip"), batch or len(x)
    if kind.startswith("warp"):
        return _warped(x, mirrors, generator, count, part)
    border = "reflect" if kind.startswith("reflect") else "constant"
    return _shifted(x, mirrors, border, generator, count, part)


def _warped(
    x: Tensor, mirrors: bool, generator: torch.Generator | None, count: int, part: slice
) -> Tensor:
    """Zoom, turn and shift each image a little, and vary its colours."""
    low, high = torch.tensor([*_RANGES.values(), *[(-_TINT, _TINT)] * x.shape[1]]).T
    draws = low.lerp(high, torch.rand(count, len(low), generator=generator))
    draws = sent(draws[part], x.device)
    view, log_aspect, angle, across, down, mirror = draws.T[:6]
    side = torch.where(mirror < 0, -1.0, 1.0) if mirrors else 1.0
    cos, sin, aspect = view * angle.cos(), view * angle.sin(), log_aspect.exp()
    matrix = torch.stack([side * cos * aspect, -sin, across, side * sin, cos / aspect, down], dim=1)
    grid = nn.functional.affine_grid(matrix.view(-1, 2, 3), list(x.shape), align_corners=False)
    x = nn.functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
    saturation, contrast, brightness, tint = draws[:, 6:, None, None].tensor_split([1, 2, 3], dim=1)
    x = x.mean(dim=1, keepdim=True).lerp(x, saturation)
    x = x.mean(dim=(1, 2, 3), keepdim=True).lerp(x, contrast)
    return (x + brightness + tint).clamp_(0, 1)


def _shifted(
    x: Tensor,
    mirrors: bool,
    border: str,
    generator: torch.Generator | None,
    count: int,
    part: slice,
) -> Tensor:
    """By up to an eighth of the side, in one gather."""
    height, width = x.shape[2:]
    margin = max(1, min(height, width) // 8)
    top, left = torch.randint(2 * margin + 1, (2, count, 1), generator=generator)
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    if mirrors:
        kept = torch.rand(count, 1, generator=generator) < 0.5
        columns = torch.where(kept, columns, columns.flip(1))
    rows, columns = sent(rows[part], x.device), sent(columns[part], x.device)
    padded = nn.functional.pad(x, [margin] * 4, border).permute(0, 2, 3, 1)
    each = torch.arange(len(x), device=x.device)
    return padded[each[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
