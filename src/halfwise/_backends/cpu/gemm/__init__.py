"""Half-precision matrix products: float32 sums over the whole of K, rounded once."""

# ruff: noqa: F401
from .choice import Choice, choose_once
from .launch import Plan, plan_product, product, route_of
from .route import Route, should_transpose, suits_onednn
from .shapes import Form
