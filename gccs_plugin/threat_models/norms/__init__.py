"""The norms that limit an attacker. The audit, the table and the checks know no other list."""

from ._dense import L2, Linf
from ._norm import NORMS, Ball, Norm
from ._sparse import L0, L1

__all__ = ["L0", "L1", "L2", "NORMS", "Ball", "Linf", "Norm"]
