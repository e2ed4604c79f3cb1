"""Every private PyTorch name that halfwise uses, one file to a subject."""
