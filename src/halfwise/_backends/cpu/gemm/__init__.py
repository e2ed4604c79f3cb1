"""Half-precision matrix products: float32 sums over the whole of K, rounded once."""

from .launch import Plan, plan_product, product, route_of
from .route import Route
from .shapes import Form

__all__ = ["Form", "Plan", "Route", "plan_product", "product", "route_of"]
