#include "placement.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kiln/detail/gpu.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/layout.h"
#include "kiln/ops/factory.h"
#include "src/tensor_lists.h"

namespace kiln::checking {
namespace {

/// Strides in which dimension 0 is the innermost, with `step` between its elements and `padding` after each run.
Strides reversed_strides(const Shape& shape, int64_t step, int64_t padding) {
  Strides strides = shape;
  for (int dim = 0; dim < shape.rank(); ++dim) {
    strides[dim] = step;
    step *= std::max<int64_t>(shape[dim], 1) + padding;
  }
  return strides;
}

Strides padded_strides(Shape shape) {
  constexpr int64_t alignment = 16;
  if (shape.rank() > 1) shape[-1] = (shape[-1] / alignment + 1) * alignment;
  return contiguous_strides(shape);
}

void copy_bits(const Layout& to, std::byte* to_base, const Layout& from, const std::byte* from_base) {
  const size_t element = size_of(to.dtype);
  if (to.shape.numel() > 0 && to.strides == from.strides && to.strides == contiguous_strides(to.shape)) {
    std::memcpy(to_base + to.offset * element, from_base + from.offset * element, to.shape.numel() * element);
    return;
  }
  Shape index = Shape::filled(to.shape.rank(), 0);
  int64_t there = to.offset, here = from.offset;
  for (int64_t left = to.shape.numel(); left > 0; --left) {
    std::memcpy(to_base + there * element, from_base + here * element, element);
    for (int dim = index.rank() - 1; dim >= 0; --dim) {
      const int64_t step = ++index[dim] < to.shape[dim] ? 1 : 1 - to.shape[dim];
      there += step * to.strides[dim];
      here += step * from.strides[dim];
      if (step == 1) break;
      index[dim] = 0;
    }
  }
}

}  // namespace

const char* name_of(Placement placement) {
  switch (placement) {
    case Placement::plain: return "plain";
    case Placement::offset: return "offset by one element";
    case Placement::strided: return "strided";
    case Placement::padded: return "sliced from longer rows";
    case Placement::transposed: return "transposed";
    default: return "expanded (every stride 0)";
  }
}

Layout layout_for(const Tensor& like, Placement placement, Device device) {
  const Shape& shape = like.shape();
  const auto with = [&](const Strides& strides, int64_t offset) {
    return Layout{shape, strides, shape.numel() > 0 ? offset : 0, like.dtype(), device};
  };
  switch (placement) {
    case Placement::plain: return with(strides_like(shape, like), 0);
    case Placement::offset: return with(strides_like(shape, like), 1);
    case Placement::strided: return with(reversed_strides(shape, 2, 1), 1);
    case Placement::padded: return with(padded_strides(shape), 0);
    case Placement::transposed: return with(reversed_strides(shape, 1, 0), 0);
    default: return with(Shape::filled(shape.rank(), 0), 0);
  }
}

size_t reach_of(const Layout& layout) {
  if (layout.shape.numel() == 0) return 0;
  const size_t size = size_of(layout.dtype);
  return layout.offset * size + std::max<size_t>(detail::span_bytes(layout), layout.shape.numel() * size);
}

void write_bits(const Layout& to, std::byte* base, const Tensor& values) {
  copy_bits(to, base, detail::impl_of(values), detail::storage_of(values).data());
}

Tensor read_bits(const Layout& from, const std::byte* base) {
  Tensor values = empty(from.shape, {from.dtype});
  copy_bits(detail::impl_of(values), detail::storage_of(values).data(), from, base);
  return values;
}

void upload(const detail::Storage& to, size_t start, const Bytes& bytes) {
  if (to.device().is_cuda())
    return detail::gpu::copy_to_device(to.data() + start, bytes.data(), bytes.size(), Stream::current(to.device()));
  std::ranges::copy(bytes, to.data() + start);
}

Bytes download(const detail::Storage& from, size_t start, size_t count) {
  const std::byte* const first = from.data() + start;
  if (from.device().is_cpu()) return {first, first + count};
  Bytes bytes(count);
  detail::gpu::copy_to_host(bytes.data(), first, count, Stream::current(from.device()));
  return bytes;
}

Tensor fetched(const Tensor& tensor) {
  if (tensor.numel() == 0) return empty(tensor.shape(), {tensor.dtype()});
  Layout layout = detail::impl_of(tensor);
  const size_t start = std::exchange(layout.offset, 0) * size_of(layout.dtype);
  return read_bits(layout, download(detail::storage_of(tensor), start, detail::span_bytes(layout)).data());
}

Tensor repeated(const Tensor& values) {
  Layout layout = detail::impl_of(values);
  layout.strides = Shape::filled(values.rank(), 0);
  return detail::make_tensor(layout, detail::impl_of(values).storage);
}

Tensor placed(const Tensor& values, Placement placement, Device device) {
  const Layout layout = layout_for(values, placement, device);
  const Tensor bytes = empty({static_cast<int64_t>(reach_of(layout))}, {DType::u8});
  std::byte* const base = detail::storage_of(bytes).data();
  std::fill_n(base, bytes.numel(), std::byte{0xFF});
  write_bits(layout, base, values);
  return detail::make_tensor(layout, detail::impl_of(bytes.to(device)).storage);
}

TensorList placed(const TensorList& inputs, Device device) {
  return mapped(inputs, [&](const Tensor& x) { return placed(x, Placement::plain, device); });
}

TensorList stand_ins(const TensorList& inputs, const Arrangement& arrangement, Device device) {
  TensorList tensors(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) continue;
    const Layout layout = layout_for(inputs[i], arrangement.of(i), device);
    tensors[i] = detail::make_tensor(layout, std::make_shared<detail::Storage>(device, reach_of(layout)));
  }
  return tensors;
}

}  // namespace kiln::checking
