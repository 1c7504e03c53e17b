"""A small tensor framework with autograd, for the CPU and CUDA, that follows PyTorch's names."""

from ._kiln import Error as Error
from ._kiln import OutOfMemory as OutOfMemory
from ._tensor import Tensor as Tensor
from ._types import device as device
from ._types import dtype as dtype
