"""Stage 4: find `keep_fp32` patterns that cure an overflow."""
