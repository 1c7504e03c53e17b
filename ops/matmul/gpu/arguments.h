#pragma once

#include <cstdint>

#include "kiln/detail/host_device.h"

// What kiln's own CUDA kernels for products are given. NVRTC reads this too.
namespace kiln::detail::product {

/// Which way an operand's 16-byte loads run, if it allows any. A *line* is a row of a or a column of b, and a *term* is
/// a place along k.
enum class Loads : uint8_t { along_terms, along_lines, single };

struct Lines {
  const void* first;
  int count, line_stride, term_stride;
};

/// The places that a column of each gate takes where they are interleaved: see `EpilogueHost::plan_gated`.
KILN_HOST_DEVICE constexpr int gate_places(int gates) { return gates == 3 ? 4 : gates; }

/// Which of b's lines makes this one of `count` interleaved columns.
template <int Gates>
KILN_HOST_DEVICE int gated_line(unsigned column, unsigned count) {
  constexpr unsigned places = gate_places(Gates);
  return static_cast<int>(column % places % Gates * (count / places) + column / places);
}

/// c = a b + bias, where c is contiguous.
struct Arguments {
  Lines a, b;
  int terms;
  const void* bias;  // or null
  void* row_sums;    // of a, for a kernel that takes them

  // Where the terms are split among blocks.
  int splits, split_terms;
  float* parts;   // for each split, its share of c and then of the row sums
  int part_size;  // a multiple of 4
};

/// The side of the square of c that a block of `small::multiply` makes, and its threads.
inline constexpr int small_tile = 32, small_threads = 256;

/// How many of those blocks have registers enough on one multiprocessor.
KILN_HOST_DEVICE constexpr int small_blocks_at_once(Loads of_a, Loads of_b) {
  return of_a == Loads::single || of_b == Loads::single ? 1 : 2;
}

/// A block of `tiled::add_parts` has this many lanes for each of that many fours of neighbouring sums.
inline constexpr int adding_lanes = 16, added_fours = 16;

}  // namespace kiln::detail::product
