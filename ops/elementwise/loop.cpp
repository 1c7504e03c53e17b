#include <algorithm>

#include "kiln/detail/elementwise_loop.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/dtypes.h"

namespace kiln::detail {
namespace {

/// The stride of `tensor` along dimension `dim`, counted from the end, of a shape that it broadcasts to.
int64_t broadcast_stride(const Tensor& tensor, int64_t dim) {
  return !tensor.defined() || -dim > tensor.rank() || tensor.shape()[dim] == 1 ? 0 : tensor.strides()[dim];
}

bool is_packed(const ElementwiseLoop& loop, const ElementwiseLoop::Array& array, int width) {
  const auto whole_packs = [&](int64_t stride) { return stride % width == 0; };
  return array.strides[0] == 1 && reinterpret_cast<uintptr_t>(array.data) % (width * size_of(array.dtype)) == 0 &&
         std::all_of(array.strides + 1, array.strides + loop.rank, whole_packs);
}

/// It skips the checks of `raw_data`, which only a tensor without memory can fail in a kernel.
void point_at(LoopArray& array, const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  std::byte* const start = impl.storage->data();
  array.dtype = impl.dtype;
  array.data = start != nullptr ? start + impl.offset * size_of(impl.dtype) : tensor.raw_data();
}

/// Whether each tensor's elements are one run, in the order of the output's.
bool is_flat(const Tensor& out, const TensorList& tensors) {
  const auto follows = [&](const Tensor& in) {
    return !in.defined() || (in.shape() == out.shape() && in.strides() == out.strides());
  };
  return out.is_contiguous() && std::ranges::all_of(tensors, follows);
}

/// Sorts the dimensions and merges those that it can. It adds none for one element.
[[gnu::noinline]] void add_dimensions(ElementwiseLoop& loop, const Tensor& out, const TensorList& tensors) {
  const Shape order = memory_order(out);
  for (int place = order.rank() - 1; place >= 0; --place) {
    const int64_t dim = order[place] - order.rank(), size = out.shape()[dim];
    if (size == 1) continue;
    const int last = loop.rank - 1;
    bool continues = last >= 0 && out.strides()[dim] == loop.out.strides[last] * loop.sizes[last];
    for (int i = 0; continues && i < loop.arity; ++i) {
      continues = broadcast_stride(tensors[i], dim) == loop.in[i].strides[last] * loop.sizes[last];
    }
    if (continues) {
      loop.sizes[last] *= size;
      continue;
    }
    loop.sizes[loop.rank] = size;
    loop.out.strides[loop.rank] = out.strides()[dim];
    for (int i = 0; i < loop.arity; ++i) loop.in[i].strides[loop.rank] = broadcast_stride(tensors[i], dim);
    ++loop.rank;
  }
}

}  // namespace

ElementwiseLoop make_loop(const Tensor& out, const TensorList& tensors, const Scalar* numbers, DType compute) {
  ElementwiseLoop loop;
  loop.arity = static_cast<int>(tensors.size());
  loop.count = out.numel();
  loop.compute = compute;
  point_at(loop.out, out);
  for (int i = 0; i < loop.arity; ++i) {
    if (tensors[i].defined()) {
      point_at(loop.in[i], tensors[i]);
    } else {
      loop.numbers[i] = numbers[i];
    }
  }
  if (!is_flat(out, tensors)) add_dimensions(loop, out, tensors);
  if (loop.rank == 0) {
    loop.rank = 1;
    loop.sizes[0] = loop.count;
    loop.out.strides[0] = 1;
    for (int i = 0; i < loop.arity; ++i) loop.in[i].strides[0] = loop.in[i].data != nullptr ? 1 : 0;
  }
  return loop;
}

Packing packing_of(const ElementwiseLoop& loop, DType in, DType out, int width) {
  if (loop.compute != compute_dtype(in) || loop.out.dtype != out || !is_packed(loop, loop.out, width))
    return Packing::none;
  bool flat = loop.rank == 1;
  for (int i = 0; i < loop.arity; ++i) {
    const ElementwiseLoop::Array& array = loop.in[i];
    if (array.data == nullptr) continue;
    if (array.dtype != in || (array.strides[0] != 0 && !is_packed(loop, array, width))) return Packing::none;
    flat = flat && array.strides[0] == 1;
  }
  return flat ? Packing::flat : loop.sizes[0] % width == 0 ? Packing::rows : Packing::none;
}

}  // namespace kiln::detail
