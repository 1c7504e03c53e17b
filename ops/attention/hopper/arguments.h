#pragma once

#include "kiln/detail/host_device.h"
#include "kiln/detail/tensor_map.h"

// What the kernels of kernels.cuh are given. NVRTC reads this too.
namespace kiln::attention::hopper {

/// How a block is laid out. It *owns* some queries or some keys, and the others *stream* past it. A *group* is four
/// warps that run one matrix instruction together.
struct Tiling {
  static constexpr int group_rows = 64, group_threads = 128, box_columns = 64, line_bytes = 128;

  bool is_grad;
  int size;    // of the heads, rounded up to 16
  int groups;  // each owns 64 rows
  int rows;    // of a streamed tile
  int stages;
  int blocks;  // that share a multiprocessor

  KILN_HOST_DEVICE constexpr int owned() const { return is_grad ? 2 : 1; }
  KILN_HOST_DEVICE constexpr int boxes() const { return (size + box_columns - 1) / box_columns; }
  KILN_HOST_DEVICE constexpr int own_bytes() const { return owned() * boxes() * group_rows * line_bytes; }
  KILN_HOST_DEVICE constexpr int stage_bytes() const { return 2 * boxes() * rows * line_bytes; }
  KILN_HOST_DEVICE constexpr int shared_bytes() const {
    return groups * own_bytes() + stages * (stage_bytes() + 512) + 128;  // with `OfQueries` and the barriers
  }
};

/// A tensor of [batch, heads, length, size] that threads reach by themselves. Strides count elements.
struct Strided {
  void* data;
  int64_t strides[4];
};

/// What the gradient needs of 64 queries.
struct OfQueries {
  float log_sums[Tiling::group_rows], out_dots[Tiling::group_rows];  // the second is dout . out
};

/// The queries or the keys.
struct Side {
  detail::TensorMap tensors[2];  // query and dout, or key and value
  detail::TensorMap results[2];  // out or dquery; or dkey and dvalue
  int length;
  int before, after;  // its row i meets the other side's from i - before to i + after
};

struct Arguments {
  Side queries, keys;
  Strided log_sum, out, dout;
  OfQueries* of_queries;  // for each head and each 64 queries
  int value_size;
  unsigned heads, group;  // of query, and how many of them share one of key and value
  unsigned all_heads;     // of the whole batch
  unsigned band;          // the heads that are worked on side by side
  unsigned blocks_of_head;
  float scale, blind_result;
};

}  // namespace kiln::attention::hopper
