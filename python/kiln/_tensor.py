"""The class Tensor."""

from . import _kiln, _types


class Tensor(_kiln.TensorBase):
    """An array on a device, whose history the tape can record."""


_kiln.set_python_types(Tensor, tuple(_types.dtype), _types.dtype, _types.device)
