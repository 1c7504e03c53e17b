"""The top-level functions: PyTorch's names and defaults around the functions of <kiln/ops.h>."""
