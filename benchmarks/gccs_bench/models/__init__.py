"""The networks that the commands can build."""

from ._networks import BUILT_IN, SmallNetwork, build_network, same_name_in_torchvision, timm_config

__all__ = ["BUILT_IN", "SmallNetwork", "build_network", "same_name_in_torchvision", "timm_config"]
