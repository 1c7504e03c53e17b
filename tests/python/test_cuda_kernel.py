"""CUDA kernels from their source. tests/ops/cuda_kernel_test.cpp has the cases that do not depend on the language."""

import kiln
import numpy as np
import pytest

SOURCE = """
#include <cuda_bf16.h>
template <class T>
__global__ void scale(const T* x, const T* factors, T* y, float by, int n) {
  const int i = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) y[i] = float(x[i]) * by * (factors ? float(factors[i]) : 1);
}
"""


@pytest.fixture(scope="module")
def scale():
    try:
        return kiln.CudaKernel(SOURCE, "scale<__nv_bfloat16>")
    except kiln.Error as error:
        if "cannot be opened" not in str(error):
            raise
        pytest.skip("needs NVRTC")


def test_a_file_compiles_with_options(scale, tmp_path):
    path = tmp_path / "fill.cu"
    path.write_text("__global__ void fill(REAL* x) {\n  *x = 1;\n}\n")
    assert kiln.CudaKernel.from_file(path, "fill", ["-DREAL=double"]).signature == "fill(double*)"
    with pytest.raises(kiln.Error, match=r'fill\.cu\(1\): error: .*"REAL"'):
        kiln.CudaKernel.from_file(path, "fill")
    with pytest.raises(TypeError, match="use from_file"):
        kiln.CudaKernel(path, "fill")


def test_the_arguments_are_checked(scale):
    x = kiln.zeros(4, dtype=kiln.bfloat16)
    for args, launch, error, message in [
        ((x, None, x.float(), 1, 4), {}, kiln.Error, "parameter 2 is `__nv_bfloat16.`, but its tensor is f32"),
        ((x, None, x, None, 4), {}, kiln.Error, "parameter 3 is `float`, which takes a number"),
        ((x.numpy(), None, x, 1, 4), {}, TypeError, "argument 0 cannot be a ndarray"),
        ((x, None, x, 1, 4), {"grid": 4 / 2}, TypeError, "grid must be one to three integers"),
        ((x, None, x, 1, 4), {"block": (1, 1, 65)}, kiln.Error, "the block is 65 along z"),
        ((x, None, x, np.float32(1), np.int64(4)), {}, kiln.Error, "must be on a GPU"),
    ]:
        with pytest.raises(error, match=message):
            scale(*args, **({"grid": 1, "block": 4} | launch))


@pytest.mark.skipif(kiln.cuda_device_count() == 0, reason="needs a GPU")
def test_it_runs_on_the_tape_and_in_a_compiled_step(scale):
    class Double(kiln.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = kiln.empty_like(x)
            scale(x, None, y, 2, x.numel(), grid=(2, 3), block=32)
            return y

        @staticmethod
        def backward(ctx, grad):
            return Double.apply(grad)

    def second_derivative(x):
        x = x.detach().requires_grad_()
        (first,) = kiln.grad((Double.apply(x.T) * x.T).sum(), x, create_graph=True)
        return first.detach(), kiln.grad(first.sum(), x)[0]

    compiled = kiln.compile(second_derivative)
    for step in (second_derivative, compiled, compiled, compiled):
        x = kiln.randn(10, 15, dtype=kiln.bfloat16, device="cuda")
        first, second = step(x)
        assert first.equal(4 * x)
        assert second.equal(kiln.full_like(x, 4))
