"""The top-level functions. The build writes `functions` and `methods` here, from the headers of <kiln/ops.h>."""
