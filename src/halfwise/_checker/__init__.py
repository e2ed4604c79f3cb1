"""`check()`: whether code survives reduced precision, and where it breaks."""

from .api import check
from .findings import Finding
from .output import json_format, page, text
from .report import CheckError, Formats, Report
from .thresholds import Thresholds

Report._formats = Formats(text.render, json_format.dumps, json_format.loads, page.document, page.fragment)

__all__ = ["CheckError", "Finding", "Report", "Thresholds", "check"]
