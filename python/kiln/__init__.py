"""A small tensor framework with autograd, for the CPU and CUDA, that follows PyTorch's names."""

# NumPy comes first, because in a conda environment it loads that environment's C++ library. The extension would load
# the system's older one, after which PyTorch could not be imported.
import numpy as _numpy  # noqa: F401

from . import autograd as autograd
from . import distributions as distributions
from . import io as io
from . import nn as nn
from . import optim as optim
from ._checkpoint import Checkpoint as Checkpoint
from ._checkpoint import load_weights as load_weights
from ._checks import CheckFunctionReport as CheckFunctionReport
from ._checks import Sample as Sample
from ._checks import check_function as check_function
from ._checks import check_op as check_op
from ._compile import Compiled as Compiled
from ._compile import compile as compile
from ._cuda_kernel import CudaKernel as CudaKernel
from ._derivatives import batch_jacobian as batch_jacobian
from ._derivatives import hessian as hessian
from ._derivatives import jacobian as jacobian
from ._derivatives import jvp as jvp
from ._derivatives import vjp as vjp
from ._dlpack import from_dlpack as from_dlpack
from ._dlpack import from_numpy as from_numpy
from ._gradcheck import gradcheck as gradcheck
from ._gradcheck import gradgradcheck as gradgradcheck
from ._kiln import Error as Error
from ._kiln import OutOfMemory as OutOfMemory
from ._modes import *  # noqa: F403
from ._onnx import export_onnx as export_onnx
from ._ops.functions import *  # noqa: F403
from ._registry import Op as Op
from ._registry import all_ops as all_ops
from ._registry import load_library as load_library
from ._runtime import *  # noqa: F403
from ._tensor import HookHandle as HookHandle
from ._tensor import Tensor as Tensor
from ._types import device as device
from ._types import dtype as dtype
from ._watching import LinePlot as LinePlot
from ._watching import ProgressBar as ProgressBar
from ._watching import SummaryWriter as SummaryWriter
from ._watching import save_svg as save_svg
from ._watching import to_svg as to_svg

__version__ = "0.2.0"

float64 = double = dtype.float64
float32 = float = dtype.float32
float16 = half = dtype.float16
bfloat16 = dtype.bfloat16
int64 = long = dtype.int64
int32 = int = dtype.int32
uint8 = dtype.uint8
bool = dtype.bool
