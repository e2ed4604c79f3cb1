"""A report as one HTML page, with no script and nothing to fetch."""

from .sections import document, fragment, is_document

__all__ = ["document", "fragment", "is_document"]
