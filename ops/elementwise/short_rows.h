#pragma once

#include <algorithm>
#include <functional>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/elementwise_loop.h"

namespace kiln::detail {

/// How many elements the CPU's loops pass to a functor at once. Five buffers of f64 stay inside the L1 cache.
inline constexpr int64_t elementwise_block = 512;

/// `convert_row` with any strides.
template <class To, class From>
void convert_run(To* to, int64_t to_stride, const From* from, int64_t from_stride, int64_t count) {
  if constexpr (std::is_same_v<From, bool>) {  // a loop that loads bools does not vectorise
    convert_run(to, to_stride, reinterpret_cast<const uint8_t*>(from), from_stride, count);
  } else if (to_stride == 1 && from_stride == 1) {
    convert_row(to, from, count);
  } else if (to_stride == 1 && from_stride == 0) {
    std::fill_n(to, count, convert<To>(*from));
  } else if (to_stride == 1 && from_stride == 2) {  // one of each pair: a constant step vectorises
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[2 * i]);
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = convert<To>(from[i * from_stride]);
  }
}

/// As a `BlockFunction`, but it may hold data of its own.
using BlockBody = std::function<void(void* out, const void* const* in, int64_t count)>;

/// `run_blocks`, without its short cut for a small loop that needs no buffer. If `apply` only copies, it may be
/// skipped.
void run_in_buffers(const ElementwiseLoop& loop, const BlockBody& apply, bool only_copies = false);

/// Runs a loop whose innermost dimension is too short to be worth a block each time, and tells whether it was one.
bool run_short_rows(const ElementwiseLoop& loop, const BlockBody& apply);

}  // namespace kiln::detail
