"""Optimizers' steps on half weights, for `hw.optim` and for PyTorch's own optimizers under `enable()`."""
