"""Kernels that work along one dimension of a tensor: softmax, cross entropy and reductions."""
