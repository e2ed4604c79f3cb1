"""Plain PyTorch, for every device and dtype that has no kernel of ours."""
