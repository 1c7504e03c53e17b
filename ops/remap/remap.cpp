#include "remap/remap.h"

#include <algorithm>
#include <cstring>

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

/// Writes cells `first` to `last` of the row `to`, from the row `from`, or with the fill value alone if that is null.
template <class Bytes>
void write_row(const AxisMap axis, Bytes bytes, uint64_t fill, const std::byte* from, std::byte* to, int64_t first,
               int64_t last) {
  const bool has_runs = !axis.reversed && axis.input_stride == bytes;
  for (int64_t i = first; i < last; ++i) {
    const int64_t entry = from == nullptr ? -1 : axis.source(i);
    if (entry < 0) {
      for (int64_t done = 0; done < bytes; done += 8)
        std::memcpy(to + i * bytes + done, &fill, std::min<int64_t>(bytes - done, 8));
    } else if (has_runs && entry == i - axis.shift) {
      const int64_t run = std::min(last - i, axis.input_size - entry);
      std::memcpy(to + i * bytes, from + entry * bytes, run * bytes);
      i += run - 1;
    } else {
      std::memcpy(to + i * bytes, from + entry * axis.input_stride, bytes);
    }
  }
}

/// Reverses rows whose cells have no gaps, and which follow one another at a fixed stride.
template <class Bytes>
void reverse_rows(Bytes bytes, int64_t length, int64_t rows, int64_t row_stride, const std::byte* from, std::byte* to) {
  for (int64_t row = 0; row < rows; ++row, from += row_stride, to += length * bytes) {
    KILN_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < length; ++i) std::memcpy(to + i * bytes, from + (length - 1 - i) * bytes, bytes);
  }
}

template <class Bytes>
void write_cells(const Remap& remap, Bytes bytes, int64_t begin, int64_t end) {
  const auto divide = [&](int axis, int64_t n) {
    const int64_t size = remap.axes[axis].size;
    return n < size ? std::pair(int64_t{0}, n) : std::pair(n / size, n % size);
  };
  const int64_t length = remap.axes[0].size;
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
    const AxisMap axis = remap.axes[0].after(move);
    const int64_t first = std::max<int64_t>(begin - cell, 0), last = std::min(end - cell, length);
    std::byte* const to = remap.output + cell * bytes;
    if (!axis.reversed || start < 0 || axis.input_stride != bytes || axis.input_size != length) {
      write_row(axis, bytes, remap.fill, start < 0 ? nullptr : remap.input + start, to, first, last);
      continue;
    }
    const AxisMap& next = remap.axes[1];
    const bool are_alike = last - first == length && is_unchanged(next) && remap.cells_per_image == 0;
    const int64_t rows = are_alike ? std::min(next.size - divide(1, row).second, (end - cell) / length) : 1;
    reverse_rows(bytes, last - first, rows, next.input_stride, remap.input + start + (length - last) * bytes,
                 to + first * bytes);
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
