"""The networks that the commands can build."""

from ._networks import SmallNetwork, build_network

__all__ = ["SmallNetwork", "build_network"]
