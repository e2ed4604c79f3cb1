"""Bilinear upsampling and average pooling in two dimensions, forward and backward.

Each is out = R · x · Cᵀ for every channel, where R and C are sparse matrices, and its backward is the same
with their transposes. So one kernel serves all.
"""
