#pragma once

#include <cstdint>

#include "kiln/detail/host_device.h"
#include "kiln/detail/tensor_map.h"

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
  void* row_sums;    // of a, for a kernel that takes them; or c's moments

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

/// The threads of a block of `add_parts`, and the loads that each has under way at once.
inline constexpr int adding_threads = 256, loads_per_lane = 8;

/// What pipelined_product.cuh is given.
struct PipelinedArguments {
  TensorMap a, b;
  Arguments product;
  int stages;
  unsigned band;  // tiles are counted down bands of this height, so that those that run at once share operands in L2
  bool keeps_b;   // a block's tiles share their columns, and each stage gets the same terms of b on every round
};

/// How a block of that kernel is laid out. A *group* is four warps that run one matrix instruction together.
struct Pipeline {
  static constexpr int group_threads = 128, group_rows = 64, most_stages = 8;
  static constexpr int depth = 64, line_bytes = 2 * depth;  // the terms of a stage, which fill a row of a box

  int groups, columns;  // of a tile
  bool a_along_lines, b_along_lines, is_split;
  int gates;
  bool takes_moments = false;  // of each column of c: see moments.cuh

  KILN_HOST_DEVICE constexpr int rows() const { return groups * group_rows; }
  /// The threads that give a finished tile to the store. Every thread of a block has as many registers as the sums
  /// need, so a wide tile leaves room for fewer.
  KILN_HOST_DEVICE constexpr int writers() const {
    return is_split ? 0 : 32 * (groups == 1 ? 7 : columns <= 128 ? 11 : columns <= 192 ? 7 : 3);
  }
  KILN_HOST_DEVICE constexpr int threads() const { return groups * group_threads + writers() + 32; }
  KILN_HOST_DEVICE constexpr int registers() const { return 65536 / threads() / 8 * 8; }

  KILN_HOST_DEVICE constexpr int stage_bytes() const { return (rows() + columns) * depth * 2; }
  /// Of a finished tile in shared memory, so that eight rows share no bank.
  KILN_HOST_DEVICE constexpr int pitch() const { return columns + 8; }
  /// What lies before the stages: the barriers, and the finished tile.
  KILN_HOST_DEVICE constexpr int front_bytes() const {
    return (512 + (is_split ? 0 : rows() * pitch() * 2) + 1023) / 1024 * 1024;
  }
};

/// How a block of holding_product.cuh is laid out. Its groups lie side by side and one above another.
struct Holding {
  static constexpr int front_bytes = 1024;  // for the barriers

  int down, across, group_columns;
  bool b_along_lines;
  /// 1 or 2. Two, one above the other, form a cluster that reads b only once: each copies half of every box into both.
  int blocks;

  KILN_HOST_DEVICE constexpr int rows() const { return down * Pipeline::group_rows; }
  KILN_HOST_DEVICE constexpr int columns() const { return across * group_columns; }
  KILN_HOST_DEVICE constexpr int box_columns() const { return b_along_lines ? Pipeline::depth : group_columns; }
  KILN_HOST_DEVICE constexpr int threads() const { return down * across * Pipeline::group_threads; }
  KILN_HOST_DEVICE constexpr int stage_bytes() const { return (rows() + columns()) * Pipeline::line_bytes; }
  KILN_HOST_DEVICE constexpr int pitch() const { return columns() + 8; }
  /// The finished tile, and the epilogue's table.
  KILN_HOST_DEVICE constexpr int held_bytes() const { return rows() * pitch() * 2 + threads() * 32; }
};

}  // namespace kiln::detail::product
