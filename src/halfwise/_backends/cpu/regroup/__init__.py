"""Regroup in one threaded pass from all inputs to all outputs."""

from .launch import regroup

__all__ = ["regroup"]
