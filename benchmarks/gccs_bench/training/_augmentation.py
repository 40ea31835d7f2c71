"""Shifts and mirrors, drawn on the host and applied on the images' device."""

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.devices import sent


def augment(
    x: Tensor,
    kind: str,
    generator: torch.Generator | None = None,
    batch: int | None = None,
    part: slice = slice(None),
) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half, in one gather.

    `x` may be one `part` of a `batch`, and then gets what it would have got in the whole.
    """
    if kind == "none":
        return x
    count, (height, width) = batch or len(x), x.shape[2:]
    margin = max(1, min(height, width) // 8)
    top, left = torch.randint(2 * margin + 1, (2, count, 1), generator=generator)
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    if kind == "crop-flip":
        kept = torch.rand(count, 1, generator=generator) < 0.5
        columns = torch.where(kept, columns, columns.flip(1))
    rows, columns = sent(rows[part], x.device), sent(columns[part], x.device)
    padded = nn.functional.pad(x, [margin] * 4).permute(0, 2, 3, 1)
    each = torch.arange(len(x), device=x.device)
    return padded[each[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
