#pragma once

#include <optional>
#include <vector>

#include "kiln/ops/operand.h"

namespace kiln {

/// Joins tensors along `dim`, in their common dtype.
Tensor cat(const TensorList& tensors, int64_t dim = 0);

/// Joins tensors of one shape along a new dimension.
Tensor stack(const TensorList& tensors, int64_t dim = 0);

/// Views of `size` entries along `dim`, of which the last may be shorter.
TensorList split(const Tensor& x, int64_t size, int64_t dim = 0);
/// Views of these sizes, which add up to that of `dim`.
TensorList split_with_sizes(const Tensor& x, const std::vector<int64_t>& split_sizes, int64_t dim = 0);
/// At most `chunks` views of one size along `dim`, of which the last may be shorter.
TensorList chunk(const Tensor& x, int64_t chunks, int64_t dim = 0);
/// A view of each entry along `dim`, without that dimension. Their gradients are joined in one pass.
TensorList unbind(const Tensor& x, int64_t dim = 0);

/// What `pad` adds: one value, a mirror image that leaves out the edge, the edge again, or the other end.
enum class PadMode : uint8_t { constant, reflect, replicate, circular };

/// Options of `pad`.
struct PadOptions {
  PadMode mode = PadMode::constant;
  Scalar value = 0;
};

/// Adds `amounts[0]` entries before the last dimension and `amounts[1]` after it, then likewise for the dimension
/// before that, and so on. A negative amount cuts.
Tensor pad(const Tensor& input, const std::vector<int64_t>& amounts, const PadOptions& options = {});

/// A copy with these dimensions reversed.
Tensor flip(const Tensor& x, const Dims& dims);

/// A copy whose entries have moved `shifts` places up along `dims`, and come round at the other end. Without
/// dimensions, the elements move in row-major order.
Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims = {});

/// Copies of `x` side by side, so many along each dimension. More numbers than dimensions add leading ones.
Tensor repeat(const Tensor& x, const Shape& repeats);
/// Each entry along `dim`, or of the flattened tensor, several times in a row. `repeats` is one count, or an integer
/// tensor with a count for each entry, which is read on the host.
Tensor repeat_interleave(const Tensor& x, const Operand& repeats, std::optional<int64_t> dim = {});

/// Of a vector, a square matrix that has it on a diagonal: 0 is the main one, 1 the next above. Of a matrix, a copy
/// of that diagonal.
Tensor diag(const Tensor& x, int64_t diagonal = 0);

/// The order of a grid's first two dimensions: that of the vectors, or exchanged, as in a plot.
enum class GridIndexing : uint8_t { ij, xy };

/// Options of `meshgrid`.
struct MeshgridOptions {
  GridIndexing indexing = GridIndexing::ij;
};

/// Views of vectors as the coordinates of a grid, which has a dimension for each.
TensorList meshgrid(const TensorList& tensors, const MeshgridOptions& options = {});

/// Images [N, C, H, W] with each pixel's channels next to one another in memory; `input` itself if they already are.
Tensor to_channels_last(const Tensor& input);

}  // namespace kiln
