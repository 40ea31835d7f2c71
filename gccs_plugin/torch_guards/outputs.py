"""Finding the logits in whatever a model returns."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..arguments.checks import describe

_USUAL_KEYS = ("logits", "logit", "out", "output", "scores")


def logits_in(output: object, model: nn.Module) -> Tensor:
    """Return the logits from a tensor, an object with `.logits`, a dict or a tuple."""
    if isinstance(output, Tensor):
        return output
    if isinstance(named := getattr(output, "logits", None), Tensor):
        return named
    found = describe(output)
    if isinstance(output, Mapping):
        if key := next((key for key in _USUAL_KEYS if key in output), None):
            return logits_in(output[key], model)
        output, found = list(output.values()), f"a dict with the keys {list(output)}"
    if isinstance(output, tuple | list):
        tensors = [part for part in output if isinstance(part, Tensor) and part.is_floating_point()]
        rows = [part for part in tensors if part.ndim == 2] or [t for t in tensors if t.ndim == 1]
        if rows and (chosen := _likeliest(rows, model)) is not None:
            return chosen
        found += f" that holds {' and '.join(map(describe, output))}"
    raise ValueError(
        f"Cannot tell where the logits are: the model returned {found}. Return them alone, or "
        "under the name 'logits'."
    )


def _likeliest(candidates: list[Tensor], model: nn.Module) -> Tensor | None:
    """Choose the logits among several tensors, or return None if that is unclear.

    Logits usually come first, and are narrower than features. Where those two signs disagree, the
    width of the last layer decides.
    """
    first, narrowest = candidates[0], min(candidates, key=lambda part: part.shape[1:])
    if first is narrowest:
        return first
    widths = [part.out_features for part in model.modules() if isinstance(part, nn.Linear)]
    return next((part for part in (first, narrowest) if [part.shape[1]] == widths[-1:]), None)
