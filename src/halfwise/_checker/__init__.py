"""`check()`: whether code survives reduced precision, and where it breaks."""

from .api import check
from .findings import Finding
from .report import CheckError, Report
from .thresholds import Thresholds

__all__ = ["CheckError", "Finding", "Report", "Thresholds", "check"]
