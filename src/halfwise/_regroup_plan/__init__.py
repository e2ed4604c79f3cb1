"""Which columns go where in a regroup. A plan knows nothing of tensors, dtypes or devices."""
