"""Regroup in one launch: every output element is written by one thread, which gathers its terms."""

from .launch import regroup

__all__ = ["regroup"]
