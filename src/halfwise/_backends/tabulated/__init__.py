"""Elementwise functions that are defined in float64, and looked up in tables for half inputs."""

from .definition import Definition, Formula, find, keep_for_traced_code
from .evaluate import check_gradient, check_input, scaled_derivatives, values
from .user import UserDefinition

__all__ = [
    "Definition",
    "Formula",
    "UserDefinition",
    "check_gradient",
    "check_input",
    "find",
    "keep_for_traced_code",
    "scaled_derivatives",
    "values",
]
