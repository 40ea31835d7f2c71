"""What a model's outputs show besides accuracy: their distribution, and samples."""

import base64
import io

import torch
from torch import Tensor, nn

from gccs_plugin import Simplex
from gccs_plugin.threat_models.margins import competing_outputs

from ..data import ImagesInMemory, Split, outputs
from ._records import GaussianFit, OutputSummary, Samples

_BINS, _CLASSES_DRAWN, _SAMPLES, _SAMPLE_SIDE = 40, 10, 8, 48


def describe_outputs(z: Tensor, y: Tensor, simplex: Simplex | None) -> OutputSummary:
    """Summarise a model's outputs by their histograms and the separability of the classes.

    With a `simplex`, it also measures how far they are from their target Gaussians.
    """
    z = z.double()
    groups = {int(label): z[y == label] for label in y.unique()}
    # Adding one number to all of an image's outputs changes no decision, so leave that out.
    level = [rows - rows.mean(dim=1, keepdim=True) for rows in groups.values()]
    within = sum(float((rows - rows.mean(dim=0)).square().sum()) for rows in level)
    total = float((torch.cat(level) - torch.cat(level).mean(dim=0)).square().sum())
    separability = round((total - within) / within, 3) if within else None

    own = z.gather(1, y[:, None]).squeeze(1)
    competitor = competing_outputs(z, y).amax(dim=1)
    low, high = (round(float(bound), 3) for bound in torch.cat([own, competitor]).aminmax())
    high = max(high, low + 1e-3)
    histograms = {
        name: {
            str(label): values[y == label].clamp(low, high).histc(_BINS, low, high).int().tolist()
            for label in list(groups)[:_CLASSES_DRAWN]
        }
        for name, values in (("own", own), ("rival", competitor))
    }
    fits = _gaussian_fits(groups, simplex) if simplex else []
    gaussian = GaussianFit(*torch.tensor(fits).mean(dim=0).tolist()) if fits else None
    return OutputSummary(separability, (low, high), histograms, gaussian)


def _gaussian_fits(groups: dict[int, Tensor], simplex: Simplex) -> list[list[float]]:
    """Return each class's mean offset and spread, in target deviations, and its kurtosis."""
    fits = []
    for label, rows in groups.items():
        centred = rows - rows.mean(dim=0)
        variances = centred.square().mean(dim=0)
        if len(rows) >= 4 and (variances > 0).all():
            offset = (rows.mean(dim=0) - simplex.centres(torch.tensor(label))).norm()
            spread = variances.mean().sqrt()
            kurtosis = (centred**4 / variances**2).mean()
            fit = offset / simplex.target_std, spread / simplex.target_std, kurtosis
            fits.append([float(value) for value in fit])
    return fits


def samples(model: nn.Module, x: Tensor, adversarial: Tensor, y: Tensor) -> Samples:
    shown = Split.whole(ImagesInMemory(adversarial), y)[:_SAMPLES]
    predictions = outputs(model, shown).argmax(dim=1)
    return Samples(_strip(x), _strip(adversarial), shown.labels.tolist(), predictions.tolist())


def _strip(images: Tensor) -> str:
    """Return the first few images side by side, as a PNG in base64."""
    # It takes a second to import, and `gccs report` does not need it.
    from torchvision.transforms.functional import resize, to_pil_image

    shown = images[:_SAMPLES]
    if max(shown.shape[2:]) > _SAMPLE_SIDE:
        shown = resize(shown, [_SAMPLE_SIDE, _SAMPLE_SIDE])
    file = io.BytesIO()
    to_pil_image((torch.cat(list(shown), dim=2) * 255).round().byte()).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
