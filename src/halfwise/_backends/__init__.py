"""The kernels behind each operator, one folder to a kind of device."""
