#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "kiln/detail/storage.h"
#include "kiln/tensor.h"

/// The ways in which a check lays the same values out in memory.
namespace kiln::checking {

using detail::Layout;
using Bytes = std::vector<std::byte>;

enum class Placement {
  plain,       // no gaps, dimensions in the sample's order
  offset,      // the same, one element past an aligned address
  strided,     // every second element, with the dimensions reversed and padded, and offset too
  padded,      // aligned rows with gaps between them, as a slice of columns has
  transposed,  // no gaps, dimensions reversed
  expanded,    // every stride 0, as the gradient of a sum has
};

/// The placement of a call's inputs: of all, or of one among plain ones.
struct Arrangement {
  static constexpr int all = -1;

  Placement placement = Placement::plain;
  int input = all;

  Placement of(size_t i) const { return input == all || input == static_cast<int>(i) ? placement : Placement::plain; }
};

const char* name_of(Placement placement);
Layout layout_for(const Tensor& like, Placement placement, Device device);

/// The bytes that a tensor spans, or that a kernel would if it took the tensor for contiguous.
size_t reach_of(const Layout& layout);

/// Copy a CPU tensor into a layout in host memory, and a layout into a new contiguous tensor. No op runs, so every bit
/// survives.
void write_bits(const Layout& to, std::byte* base, const Tensor& values);
Tensor read_bits(const Layout& from, const std::byte* base);

/// Copy bytes to and from a storage on any device, on its current stream.
void upload(const detail::Storage& to, size_t start, const Bytes& bytes);
Bytes download(const detail::Storage& from, size_t start, size_t count);
/// A contiguous copy on the CPU, with the same bits.
Tensor fetched(const Tensor& tensor);

/// A view in which every element is the first of `values`.
Tensor repeated(const Tensor& values);

/// A copy of a CPU tensor on `device`. Any gaps hold NaN, or -1.
Tensor placed(const Tensor& values, Placement placement, Device device);
TensorList placed(const TensorList& inputs, Device device);  ///< Each is plain.

/// Tensors that are laid out as `placed` would, but have no memory, as in a trace.
TensorList stand_ins(const TensorList& inputs, const Arrangement& arrangement, Device device);

}  // namespace kiln::checking
