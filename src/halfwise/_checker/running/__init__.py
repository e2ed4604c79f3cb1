"""Stage 1: run the target under a dispatch mode, on copies of the user's tensors."""
