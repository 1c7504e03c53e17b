#pragma once

#include <algorithm>

#include "kiln/detail/cpu_rows.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/math.h"
#include "tiling.h"

/// The CPU's loops over a block of a formula's matrix. A block lies as memory does: in lines along the innermost axis,
/// which are rows unless the matrix is turned.
namespace kiln::detail {

struct Range {
  int64_t first = -1, count = 0;

  friend bool operator==(const Range&, const Range&) = default;
};

/// Calls `body(done, offset, length)` for each stretch of a range that lies in one innermost run.
template <class Body>
void for_each_stretch(const std::vector<Run>& runs, Range range, const Body& body) {
  if (runs.size() == 1) return body(0, range.first * runs[0].stride, range.count);
  int64_t place[max_rank] = {}, offset = 0;
  for (size_t i = 0; i < runs.size(); range.first /= runs[i++].size) {
    place[i] = range.first % runs[i].size;
    offset += place[i] * runs[i].stride;
  }
  for (int64_t done = 0; done < range.count;) {
    const int64_t length = std::min(range.count - done, runs[0].size - place[0]);
    body(done, offset, length);
    done += length;
    place[0] += length;
    offset += length * runs[0].stride;
    for (size_t i = 0; i + 1 < runs.size() && place[i] == runs[i].size; ++i) {
      offset += runs[i + 1].stride - place[i] * runs[i].stride;
      place[i] = 0;
      ++place[i + 1];
    }
  }
}

/// Elements in lines, with the steps from line to line and within one.
struct Lines {
  void* data;
  int64_t across, along;
};

/// Copies elements of this size.
void move_lines(size_t bytes, const Lines& to, const Lines& from, int64_t lines, int64_t length);

/// Reduces each line to one element, or else the lines to one. Both sides are contiguous, and of the compute dtype.
void reduce_lines(const Formula::Node& node, void* to, const void* from, int64_t lines, int64_t length, bool is_along);

/// Takes a block's results of a reduction into its totals, which are f64 or i64, or starts those from them.
void gather_totals(const Formula::Node& node, void* totals, const void* results, int64_t count, bool starts);

/// Divides a reduction's results, which are of the dtype `held`, and rounds them to `dtype`.
void finish_results(void* to, DType dtype, void* from, DType held, int64_t count, int64_t divisor = 1);

}  // namespace kiln::detail
