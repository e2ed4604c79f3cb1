"""A report as one HTML page, with no script and nothing to fetch."""

from .sections import document, fragment

__all__ = ["document", "fragment"]
