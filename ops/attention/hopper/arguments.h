#pragma once

#include "kiln/detail/host_device.h"
#include "kiln/detail/tensor_map.h"

// What the kernels of kernels.cuh are given. NVRTC reads this too.
namespace kiln::attention::hopper {

/// What a kernel sums. A block *owns* rows of some tensors, and the rows of two others *stream* past them:
///
///   role          owns          streams       gives
///   out           query         key, value    out, log_sum
///   dquery        query, dout   key, value    dquery, and `Arguments::of_queries`
///   dkey_dvalue   key, value    query, dout   dkey, dvalue
enum class Role : uint8_t { out, dquery, dkey_dvalue };

/// How a block is laid out. A *group* is four warps that run one matrix instruction together.
struct Tiling {
  static constexpr int group_rows = 64, group_threads = 128, box_columns = 64, line_bytes = 128;

  Role role;
  int size;    // of the heads, rounded up to 16
  int groups;  // each owns 64 rows
  int rows;    // of a streamed tile
  int stages;
  int blocks;  // that share a multiprocessor

  KILN_HOST_DEVICE constexpr int owned() const { return role == Role::out ? 1 : 2; }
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

struct Arguments {
  detail::TensorMap own[2], streamed[2], results[2];
  Strided log_sum, out, dout;
  OfQueries* of_queries;
  int own_length, streamed_length, value_size;
  int before, after;      // own row i meets the streamed ones from i - before to i + after
  unsigned heads, group;  // of query, and how many of them share one of key and value
  unsigned all_heads;     // of the whole batch
  unsigned band;          // the heads that are worked on side by side
  float scale, blind_result;
};

}  // namespace kiln::attention::hopper
