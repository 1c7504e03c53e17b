"""A small tensor framework with autograd, for the CPU and CUDA, that follows PyTorch's names."""

from ._kiln import Error as Error
from ._kiln import OutOfMemory as OutOfMemory
from ._modes import *  # noqa: F403
from ._ops.arrange import *  # noqa: F403
from ._ops.elementwise import *  # noqa: F403
from ._ops.factory import *  # noqa: F403
from ._ops.layers import *  # noqa: F403
from ._ops.reduce import *  # noqa: F403
from ._runtime import *  # noqa: F403
from ._tensor import Tensor as Tensor
from ._types import device as device
from ._types import dtype as dtype

__version__ = "0.1.0"

float64 = double = dtype.float64
float32 = float = dtype.float32
float16 = half = dtype.float16
bfloat16 = dtype.bfloat16
int64 = long = dtype.int64
int32 = int = dtype.int32
uint8 = dtype.uint8
bool = dtype.bool
