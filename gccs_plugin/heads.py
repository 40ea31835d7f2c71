"""Finding the layers that produce a network's logits."""

import copy

from torch import fx, nn

from ._support.checks import HeadError, suggest
from ._support.networks import is_hugging_face, is_timm, is_torchvision, stock_networks

Layer = nn.Linear | nn.Conv2d

_SOFTMAXES = (nn.Softmax, nn.LogSoftmax)
_RESHAPING_MODULES = (nn.Identity, nn.Flatten, nn.Dropout, nn.AdaptiveAvgPool2d)
_RESHAPING_CALLS = {"flatten", "view", "reshape", "squeeze", "contiguous", "float", "mean"}


def hugging_face_model(module: nn.Module) -> nn.Module | None:
    """Return the Hugging Face model that `module` is or adapts, as a LoRA adapter does."""
    config = getattr(module, "config", None)
    inside = filter(is_hugging_face, stock_networks(module) if config is not None else [])
    return next((model for model in inside if model.config is config), None)


def remove_extra_outputs(network: nn.Module) -> None:
    """Drop auxiliary heads, so that there is one output and no parameter without a gradient."""
    for part in list(network.modules()):
        if not (is_timm(part) or is_torchvision(part)):
            continue
        if hasattr(part, "set_distilled_training"):
            part.set_distilled_training(False)  # type: ignore[operator]
        if hasattr(part, "aux_logits"):
            part.aux_logits = False  # type: ignore[assignment]
            for name in ("AuxLogits", "aux1", "aux2"):
                if hasattr(part, name):
                    setattr(part, name, None)


def find_head(network: nn.Module, name: str | None) -> list[Layer]:
    """Return the head's layers. Paired heads have several, and a headless timm model has none.

    An activation module after the head is removed from `network`.
    """
    layers = _output_layers(network)
    if name is not None:
        return _named_layers(network, name)
    if layers is None:
        raise HeadError(
            f"Cannot tell which layer of this {type(network).__name__} is the head. Pass "
            "head='<name>' to replace one, or feature_width=<n> if the network returns (N, n) "
            f"features and has no head. {_candidates(network)}",
            _candidates(network),
        )
    return layers


def _named_layers(network: nn.Module, name: str) -> list[Layer]:
    parts = dict(network.named_modules())
    if name not in parts:
        raise HeadError(
            f"head={name!r} is not a submodule. {suggest(name, _layer_names(network))}",
            _candidates(network),
        )
    layers = _output_layers(parts[name], allow_convolution=True)
    if not layers:
        raise HeadError(
            f"head={name!r} is a {type(parts[name]).__name__}, which does not end in a Linear or "
            f"Conv2d layer. Name one, or pass feature_width= to add a head. {_candidates(network)}",
            _candidates(network),
        )
    return layers


def _layer_names(network: nn.Module, kind: type | tuple[type, ...] = Layer.__args__) -> list[str]:
    return [name for name, part in network.named_modules() if isinstance(part, kind)]


def _candidates(network: nn.Module) -> str:
    names = _layer_names(network, nn.Linear) or _layer_names(network)
    if not names:
        return "It has no Linear or Conv2d layer."
    shown = ", ".join(map(repr, names[-12:]))
    return f"Candidates{' (the last 12)' if len(names) > 12 else ''}: {shown}."


def _output_layers(module: nn.Module, *, allow_convolution: bool = False) -> list[Layer] | None:
    """Return the layers whose output `module` returns, or None if that is not certain."""
    if isinstance(module, nn.Linear):
        return [module]
    if isinstance(module, nn.Conv2d):
        # In a network of unknown origin, a last convolution may as well produce features.
        return [module] if allow_convolution else None
    if is_timm(module):
        return _timm_layers(module)
    if inner := hugging_face_model(module):
        return _hugging_face_layers(inner)
    if is_torchvision(module, "SqueezeNet"):
        _replace_with_identity(module, "classifier.2")  # This ReLU would clip the logits.
        return _output_layers(module.get_submodule("classifier"), allow_convolution=True)
    if is_torchvision(module, "GoogLeNet", "Inception3"):
        return _output_layers(module.get_submodule("fc"))
    if not any(module.children()):
        return None
    return _traced_layers(module, allow_convolution=allow_convolution)


def _timm_layers(model: nn.Module) -> list[Layer] | None:
    classes = getattr(model, "num_classes", None)
    try:
        declared = model.get_classifier()  # type: ignore[operator]
    except AttributeError:  # Some families look inside a head that is only an Identity.
        return [] if classes == 0 else None
    heads = list(declared) if isinstance(declared, tuple | list | nn.ModuleList) else [declared]
    layers: list[Layer] = []
    for head in [*heads, getattr(model, "aux_head", None)]:  # VOLO adds that one to its output.
        if head is None or isinstance(head, nn.Identity):
            continue
        found = _output_layers(head, allow_convolution=True)
        if found is None:  # Then it is a block that holds a pair of heads, or none.
            inside = [part for part in head.modules() if isinstance(part, Layer)]
            if any(layer.weight.shape[0] != classes for layer in inside):
                return None
            found = inside
        layers += found
    return layers


def _hugging_face_layers(model: nn.Module) -> list[Layer] | None:
    """Return a Hugging Face model's classifiers. A distilled model averages two of them."""
    if hasattr(model, "timm_model"):
        return _timm_layers(model.get_submodule("timm_model"))
    heads = [part for name, part in model.named_children() if "classifier" in name]
    layers = [[part for part in head.modules() if isinstance(part, Layer)] for head in heads]
    if any(layers):
        return [inside[-1] for inside in layers if inside]
    linear = (part for part in model.children() if isinstance(part, nn.Linear))
    classes = getattr(model.config, "num_labels", None)
    return [layer for layer in linear if layer.out_features == classes] or None


class _ShallowTracer(fx.Tracer):
    """Traces a module's own `forward`, and treats each submodule as one operation."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _traced_layers(module: nn.Module, *, allow_convolution: bool) -> list[Layer] | None:
    """Find the head by following the output back through `forward`.

    The order of a module's attributes says nothing about the order in which they run.
    """
    # Tracing runs forward, which may store things on the module.
    scratch = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    try:
        nodes = list(_ShallowTracer().trace(scratch).nodes)
    except Exception:  # A user's forward can raise anything when it is given a proxy.
        layers = [part for part in module.modules() if isinstance(part, nn.Linear)]
        return [layers[0]] if len(layers) == 1 else None

    node = nodes[-1].args[0]
    while isinstance(node, fx.Node):
        operation = str(getattr(node.target, "__name__", node.target))
        if node.op == "call_module":
            part = module.get_submodule(operation)
            if sum(other.target == node.target for other in nodes) > 1:
                return None
            if isinstance(part, _SOFTMAXES):
                _replace_with_identity(module, operation)
            elif not isinstance(part, _RESHAPING_MODULES):
                return _output_layers(part, allow_convolution=allow_convolution)
        elif operation in ("softmax", "log_softmax"):
            raise ValueError(
                f"{type(module).__name__}.forward ends in {operation}, so its outputs can never "
                "reach the GCCS centres. Make it return the logits."
            )
        elif operation not in _RESHAPING_CALLS:
            return None
        node = node.args[0] if node.args else None
    return None


def _replace_with_identity(module: nn.Module, name: str) -> None:
    module.set_submodule(name, nn.Identity().train(module.get_submodule(name).training))
