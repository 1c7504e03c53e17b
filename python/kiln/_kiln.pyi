from ._tensor import Tensor
from ._types import DeviceLike, DTypeLike, Ints, device, dtype

# module.cpp

class Error(RuntimeError): ...
class OutOfMemory(Error): ...

def set_python_types(tensor: type, dtypes: tuple[dtype, ...], parse_dtype: type, device: type, /) -> None: ...

# tensor.cpp

class TensorBase: ...

# nn.cpp

# optim.cpp

# compile.cpp

# check.cpp

# io.cpp

# dlpack.cpp
