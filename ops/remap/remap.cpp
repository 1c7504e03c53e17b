#include "remap/remap.h"

#include <algorithm>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/independent_iterations.h"
#include "kiln/detail/tensor_access.h"

namespace kiln::detail {
namespace {

bool is_unchanged(const AxisMap& axis) {
  return axis.shift == 0 && axis.size == axis.input_size && !axis.reversed && axis.follows == AxisMap::Follows::nothing;
}

uint64_t repeated_bits(Scalar value, DType dtype) {
  return with_dtype(dtype, [&]<class T>() {
    std::array<T, sizeof(uint64_t) / sizeof(T)> copies;
    copies.fill(value.as<T>());
    return detail::bit_cast<uint64_t>(copies);
  });
}

Remap plan(const Tensor& input, const Tensor& output, const AxisMaps& axes) {
  const auto element = static_cast<int64_t>(size_of(input.dtype()));
  Remap remap{};
  remap.input = static_cast<const std::byte*>(input.raw_data());
  remap.output = static_cast<std::byte*>(output.raw_data());
  remap.cell_bytes = element;
  const Shape order = memory_order(output);
  for (int place = order.rank() - 1; place >= 0; --place) {
    const int64_t dim = order[place];
    AxisMap axis = axes[dim];
    axis.size = output.shape()[dim];
    axis.input_size = input.shape()[dim];
    axis.input_stride = input.strides()[dim] * element;
    AxisMap* const inner = remap.rank > 0 ? &remap.axes[remap.rank - 1] : nullptr;
    if (is_unchanged(axis) && axis.size == 1) continue;
    if (is_unchanged(axis) && inner == nullptr && axis.input_stride == remap.cell_bytes) {
      remap.cell_bytes *= axis.size;
    } else if (is_unchanged(axis) && inner != nullptr && is_unchanged(*inner) &&
               axis.input_stride == inner->input_stride * inner->size) {
      inner->input_size = inner->size *= axis.size;
    } else {
      remap.axes[remap.rank++] = axis;
    }
  }
  remap.rank = std::max(remap.rank, 1);
  remap.cells = output.numel() * element / remap.cell_bytes;
  return remap;
}

/// Rows that are made alike, from rows that lie evenly spaced, or from the fill value alone if `from` is null.
struct AlikeRows {
  const std::byte* from;
  std::byte* to;
  int64_t count, from_stride, to_stride;

  template <class Bytes>
  void move(int64_t to_offset, int64_t from_offset, Bytes bytes) const {
    for (int64_t row = 0; row < count; ++row)
      copy_row(to + row * to_stride + to_offset, from + row * from_stride + from_offset, bytes);
  }

  /// Moves `cells` cells that lie `step` apart in the input.
  template <class Bytes>
  [[gnu::always_inline]] void move_run(int64_t to_offset, int64_t from_offset, Bytes bytes, int64_t cells,
                                       int64_t step) const {
    for (int64_t row = 0; row < count; ++row) {
      std::byte* const out = to + row * to_stride + to_offset;
      const std::byte* const in = from + row * from_stride + from_offset;
      KILN_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < cells; ++i) copy_row(out + i * bytes, in + i * step, bytes);
    }
  }
};

/// How many entries of the output, from `place` on, show neighbouring entries of the input in turn; at least 1.
int64_t successive_entries(const AxisMap& axis, int64_t place) {
  const int64_t passed = axis.reversed ? place : place - axis.shift;
  return passed < 0 || passed >= axis.input_size ? 1 : std::min(axis.size - place, axis.input_size - passed);
}

/// Writes cells `first` to `last` of each row. Where a cell comes from is worked out once for all the rows.
template <class Bytes>
[[gnu::flatten]] void write_rows(const AxisMap axis, Bytes bytes, uint64_t fill, const AlikeRows rows, int64_t first,
                                 int64_t last) {
  for (int64_t i = first; i < last;) {
    const int64_t entry = rows.from == nullptr ? -1 : axis.source(i);
    const int64_t run = entry < 0 ? 1 : std::min(last - i, successive_entries(axis, i));
    const int64_t to = i * bytes, from = entry * axis.input_stride,
                  step = axis.reversed ? -axis.input_stride : axis.input_stride;
    if (entry < 0) {
      const AlikeRows filled{reinterpret_cast<const std::byte*>(&fill), rows.to, rows.count, 0, rows.to_stride};
      for (int64_t done = 0; done < bytes; done += 8) filled.move(to + done, 0, std::min<int64_t>(bytes - done, 8));
    } else if (step == bytes) {
      rows.move(to, from, run * bytes);
    } else if (run < 8) {
      for (int64_t j = 0; j < run; ++j) rows.move(to + j * bytes, from + j * step, bytes);
    } else {  // a constant step lets a reversal vectorise
      step == -bytes ? rows.move_run(to, from, bytes, run, -bytes) : rows.move_run(to, from, bytes, run, step);
    }
    i += run;
  }
}

template <class Bytes>
void write_cells(const Remap& remap, Bytes bytes, int64_t begin, int64_t end) {
  const auto divide = [&](int axis, int64_t n) {
    const int64_t size = remap.axes[axis].size;
    return n < size ? std::pair(int64_t{0}, n) : std::pair(n / size, n % size);
  };
  const int64_t length = remap.axes[0].size, cells_in_cache = 8192 / bytes;
  Move move;
  int64_t next_image_at = remap.cells_per_image > 0 ? 0 : remap.cells;
  for (int64_t row = begin / length; row * length < end; ++row) {
    const int64_t cell = row * length;
    if (cell >= next_image_at) {
      const int64_t image = cell / remap.cells_per_image;
      move = remap.chance(image);
      next_image_at = (image + 1) * remap.cells_per_image;
    }
    const int64_t start = remap.input != nullptr ? remap.start_of(row, move, divide) : -1;  // it may be empty
    const int64_t first = std::max<int64_t>(begin - cell, 0), last = std::min(end - cell, length);
    const AxisMap next = remap.axes[1].after(move);
    const int64_t alike = last - first == length ? successive_entries(next, divide(1, row).second) : 1;
    const int64_t room = std::min({end - cell, next_image_at - cell, cells_in_cache});
    const int64_t rows = alike > 1 && room > length ? std::min(alike, room / length) : 1;
    write_rows(remap.axes[0].after(move), bytes, remap.fill,
               {start < 0 ? nullptr : remap.input + start, remap.output + cell * bytes, rows,
                next.reversed ? -next.input_stride : next.input_stride, length * bytes},
               first, last);
    row += rows - 1;
  }
}

}  // namespace

void run_remap(const Call& call, const AxisMaps& axes, Scalar fill, const std::optional<Chance>& chance) {
  const Tensor& output = call.output();
  Remap remap = plan(call.input(0), output, axes);
  remap.fill = repeated_bits(fill, output.dtype());
  if (chance) {
    remap.chance = *chance;
    remap.cells_per_image = remap.cells / output.size(0);
  }
#ifdef KILN_WITH_CUDA
  if (call.device().is_cuda()) return run_remap_on_cuda(call, remap);
#endif
  parallel_for(remap.cells, grain_for(1 + remap.cell_bytes / 8), [&](int64_t begin, int64_t end) {
    with_bits(output.dtype(), [&]<class Bits>() {
      // With a constant size, copying a single element is one move rather than a call.
      constexpr std::integral_constant<int64_t, sizeof(Bits)> element;
      remap.cell_bytes == element ? write_cells(remap, element, begin, end)
                                  : write_cells(remap, remap.cell_bytes, begin, end);
    });
  });
}

}  // namespace kiln::detail
