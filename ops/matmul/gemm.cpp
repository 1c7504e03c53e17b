#include "matmul/gemm.h"

#include <string>

#include "kiln/kernel/layout.h"

namespace kiln::detail {
namespace {

struct Axis {
  int64_t size, stride;
};

/// Dimensions `first` up to `last` as one, if a single stride steps through them.
std::optional<Axis> merged(const Tensor& tensor, int first, int last) {
  Axis axis{1, 0};
  for (int dim = last - 1; dim >= first; --dim) {
    const int64_t size = tensor.shape()[dim];
    const int64_t stride = tensor.strides()[dim];
    if (size == 1) continue;
    if (axis.size == 1) axis.stride = stride;
    if (stride != axis.stride * axis.size) return {};
    axis.size *= size;
  }
  return axis;
}

int alignment_of(const Tensor& tensor) {
  int bytes = 16;
  while (!is_aligned(tensor, bytes)) bytes /= 2;
  return bytes;
}

/// The step along `outer`, if `inner` has no gaps and its runs do not overlap.
std::optional<int64_t> leading_of(Axis outer, Axis inner) {
  if (inner.size > 1 && inner.stride != 1) return {};
  if (outer.size == 1) return inner.size;
  if (outer.stride < inner.size) return {};
  return outer.stride;
}

/// The first `batch_rank` dimensions make the batch, the last one the columns, and the others the rows.
std::optional<MatrixLayout> layout_of(const Tensor& tensor, int batch_rank) {
  if (tensor.numel() == 0) return MatrixLayout{};
  const auto batch = merged(tensor, 0, batch_rank);
  const auto rows = merged(tensor, batch_rank, tensor.rank() - 1);
  if (!batch || !rows) return {};
  const Axis columns{tensor.shape()[-1], tensor.strides()[-1]};
  if (const auto leading = leading_of(*rows, columns)) {
    return MatrixLayout{*leading, batch->stride, false, alignment_of(tensor)};
  }
  if (const auto leading = leading_of(columns, *rows)) {
    return MatrixLayout{*leading, batch->stride, true, alignment_of(tensor)};
  }
  return {};
}

std::optional<Gemm> gemm_of_matmul(const Call& call) {
  const Tensor& out = call.output();
  const auto a = batch_layout(call.input(0));
  const auto b = batch_layout(call.input(1));
  const auto c = batch_layout(out);
  if (!a || !b || !c || c->transposed) return {};
  const int64_t batch = out.shape().slice(0, out.rank() - 2).numel();
  return Gemm{call.input(0).dtype(), batch, out.size(-2), out.size(-1), call.input(0).size(-1), *a, *b, *c};
}

std::optional<Gemm> gemm_of_linear(const Call& call) {
  const Tensor& out = call.output();
  const auto x = rows_layout(call.input(0));
  auto weight = rows_layout(call.input(1));
  const auto y = rows_layout(out);
  if (!x || !weight || !y || y->transposed) return {};
  if (call.has_input(2) && !call.input(2).is_contiguous()) return {};
  weight->transposed = !weight->transposed;
  const int64_t rows = out.shape().slice(0, out.rank() - 1).numel();
  const int bias_alignment = call.has_input(2) ? alignment_of(call.input(2)) : 0;
  return Gemm{out.dtype(), 1, rows, out.size(-1), call.input(0).size(-1), *x, *weight, *y, bias_alignment};
}

void add_kernels(const char* op, const GemmLibrary& library) {
  Kernel kernel{
      .name = std::string(library.name) + "_copying",
      .device = library.device,
      .scratch = [=](const Call& call) { return library.scratch(call, gemm_of(call).value()); },
      .run = [=](const Call& call) { library.run(call, gemm_of(call).value(), operands_of(call)); },
      .may_overlap = true,
      .has_epilogue = true,
  };
  add_kernel(op, kernel);

  kernel.name = library.name;
  kernel.priority = 10;
  kernel.strided = true;
  kernel.accepts = [](const Call& call) { return gemm_of(call).has_value(); };
  add_kernel(op, kernel);
}

}  // namespace

std::optional<MatrixLayout> batch_layout(const Tensor& tensor) { return layout_of(tensor, tensor.rank() - 2); }

std::optional<MatrixLayout> rows_layout(const Tensor& tensor) { return layout_of(tensor, 0); }

std::optional<Gemm> gemm_of(const Call& call) {
  return call.op().name() == "linear" ? gemm_of_linear(call) : gemm_of_matmul(call);
}

GemmOperands operands_of(const Call& call) {
  return {call.input(0).raw_data(), call.input(1).raw_data(), call.output().raw_data(),
          call.has_input(2) ? call.input(2).raw_data() : nullptr};
}

bool add_gemm_kernels(const GemmLibrary& library) {
  for (const char* op : product_ops) add_kernels(op, library);
  return true;
}

bool add_product_host(DeviceType device, EpilogueHost host) {
  add_epilogue_host("linear", device, host);
  host.side_sum = {.input = 0, .kept_dim = 0};
  add_epilogue_host("matmul", device, std::move(host));
  return true;
}

}  // namespace kiln::detail
