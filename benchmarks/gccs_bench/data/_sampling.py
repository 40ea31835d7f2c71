"""Which test images are attacked."""

from ..measures import WarningRecord
from ._dataset import Split


def attacked_sample(images: Split, count: int | None, sample: str) -> Split:
    """Choose the images to attack. A smaller sample is always the start of a larger one."""
    return images[:count] if sample == "first" else images.sample(count)


def sample_warnings(images: Split, count: int, sample: str) -> list[WarningRecord]:
    labels = images.labels
    if sample != "first" or count >= len(labels):
        return []
    classes = len(labels.unique())
    if classes == 1 or len(labels.unique_consecutive()) > classes:
        return []
    detail = (
        f"the test images are sorted by class, so the first {count:,} have "
        f"{len(labels[:count].unique())} of the {classes} classes. Use --sample random."
    )
    return [WarningRecord("sorted sample", detail)]
