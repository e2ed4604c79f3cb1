"""Matrix products of half and 8-bit operands: float32 sums over the whole of K, rounded once."""

# ruff: noqa: F401
from .choice import Choice
from .launch import Plan, plan_product, product, route_of
from .route import Route, a_order, b_order, should_transpose, suits_onednn
from .scaled import scaled_product
from .shapes import Form
