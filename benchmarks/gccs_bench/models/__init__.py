"""The networks that the commands can build."""

from ._networks import BUILT_IN, SmallNetwork, build_network

__all__ = ["BUILT_IN", "SmallNetwork", "build_network"]
