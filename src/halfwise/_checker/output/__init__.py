"""Stage 5: a report as text, JSON or HTML."""
