"""One module to an operator."""
