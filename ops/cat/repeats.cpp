// Repeating and rolling, made of views, copies and `cat`, which a compiled step can fuse.
#include <algorithm>

#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

enum class Repeating : uint8_t { whole, each_entry };

/// A copy in which dimension `dim` is `count` times as long.
Tensor repeated_along(const Tensor& x, int dim, int64_t count, Repeating how) {
  Shape joined = x.shape();
  if (x.rank() == max_rank) {  // there is no room for one more dimension
    const AroundDim around = around_dim(joined, dim);
    const Tensor result = repeated_along(x.reshape({around.outer, around.size, around.inner}), 1, count, how);
    joined[dim] = result.size(1);
    return result.view(joined);
  }
  const int place = how == Repeating::whole ? dim : dim + 1;
  Shape spread = joined;
  spread.insert(place, count);
  const Tensor copies = x.unsqueeze(place).expand(spread).clone();
  joined[dim] *= count;
  return copies.view(joined);
}

/// For each entry of the result, the entry that it repeats.
Tensor entries_to_repeat(const Tensor& repeats, int64_t size, Device device) {
  const char* const name = "repeat_interleave";
  require_in(name, repeats.dtype() == DType::i64 || repeats.dtype() == DType::i32,
             "the counts must be i64 or i32, not ", repeats.dtype());
  require_in(name, repeats.rank() <= 1 && (repeats.numel() == 1 || repeats.numel() == size), "needs one count or ",
             size, " but got ", repeats.shape());
  detail::forbid_in_trace("repeat_interleave with a tensor of counts");
  std::vector<int64_t> entries;
  int64_t entry = 0;
  for (const int64_t count : repeats.expand({size}).to_vector<int64_t>()) {
    require_in(name, count >= 0 && count <= INT32_MAX, "cannot repeat entry ", entry, ' ', count, " times");
    entries.insert(entries.end(), count, entry++);
  }
  return tensor(entries, {std::ssize(entries)}, {.device = device});
}

Tensor rolled_along(const Tensor& x, int dim, int64_t shift) {
  const int64_t size = x.size(dim), wrapped = size == 0 ? 0 : (shift % size + size) % size;
  const TensorList parts = split_with_sizes(x, {size - wrapped, wrapped}, dim);
  return cat({parts[1], parts[0]}, dim);
}

}  // namespace

Tensor repeat(const Tensor& x, const Shape& repeats) {
  require_in("repeat", repeats.rank() >= x.rank() && std::ranges::all_of(repeats, [](int64_t n) { return n >= 0; }),
             "needs a count of 0 or more for each dimension of ", x.shape(), " but got ", repeats);
  Shape shape = x.shape();
  while (shape.rank() < repeats.rank()) shape.insert(0, 1);
  // A dimension of size 1 needs only to be expanded. Another gets one before it, for its copies, while there is room.
  Shape single = shape, spread = shape, joined = shape;
  std::vector<int> later;
  for (int dim = shape.rank() - 1; dim >= 0; --dim) {
    if (shape[dim] == 1) {
      spread[dim] = joined[dim] = repeats[dim];
    } else if (repeats[dim] != 1 && single.rank() == max_rank) {
      later.push_back(dim);
    } else if (repeats[dim] != 1) {
      single.insert(dim, 1);
      spread.insert(dim, repeats[dim]);
      joined[dim] = shape[dim] * std::min(repeats[dim], INT64_MAX / std::max<int64_t>(shape[dim], 1));
    }
  }
  Tensor result = x.view(single).expand(spread).clone().view(joined);
  for (const int dim : later) result = repeated_along(result, dim, repeats[dim], Repeating::whole);
  return result;
}

Tensor repeat_interleave(const Tensor& x, const Operand& repeats, std::optional<int64_t> dim) {
  const Tensor input = dim && x.rank() > 0 ? x : x.flatten();
  const int along = wrap_dim("repeat_interleave", dim.value_or(0), input.rank());
  if (repeats.is_tensor())
    return index_select(input, along, entries_to_repeat(repeats.tensor(), input.size(along), x.device()));
  const Scalar count = repeats.number();
  require_in("repeat_interleave", count.dtype() == DType::i64 && count.as<int64_t>() >= 0,
             "the count must be an integer, 0 or more, but is ", count.dtype(), ' ', count.as<double>());
  return repeated_along(input, along, count.as<int64_t>(), Repeating::each_entry);
}

Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims) {
  require_in("roll", shifts.rank() == std::max(dims.rank(), 1), "needs a shift for each of the dimensions ", dims,
             ", or one for none, but got ", shifts);
  if (dims.empty()) return rolled_along(x.flatten(), 0, shifts[0]).view(x.shape());
  require_in("roll", x.rank() > 0, "a tensor of rank 0 has no dimensions ", dims);
  Tensor result = x;
  for (int i = 0; i < dims.rank(); ++i) result = rolled_along(result, wrap_dim("roll", dims[i], x.rank()), shifts[i]);
  return result;
}

TensorList meshgrid(const TensorList& tensors, const MeshgridOptions& options) {
  require_in("meshgrid", !tensors.empty(), "needs at least one tensor");
  const bool exchanges = options.indexing == GridIndexing::xy && tensors.size() > 1;
  Shape shape;
  for (const Tensor& each : tensors) {
    require_in("meshgrid", each.rank() <= 1, "needs vectors but got ", each.shape());
    require_in("meshgrid", each.dtype() == tensors[0].dtype() && each.device() == tensors[0].device(),
               "needs one dtype and device but got ", tensors[0].dtype(), " on ", tensors[0].device(), " and ",
               each.dtype(), " on ", each.device());
    shape.push_back(each.numel());
  }
  if (exchanges) std::swap(shape[0], shape[1]);
  TensorList grids;
  for (int i = 0; i < shape.rank(); ++i) {
    Shape line = Shape::filled(shape.rank(), 1);
    line[exchanges && i < 2 ? 1 - i : i] = tensors[i].numel();
    grids.push_back(tensors[i].view(line).expand(shape));
  }
  return grids;
}

}  // namespace kiln
