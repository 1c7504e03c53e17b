#pragma once

#include <bit>

#include "index/selection.h"

/// An index of any rank is [lines, count, places], and points along `count` into a tensor [lines, size, places]. Each
/// of its entries thus names one of lines * size * places rows.
///
/// sort_index gives one i64 tensor. First come the keys, in rising order: each has a row in its upper bits and an
/// entry's number in the lower. An entry that is out of range counts as a row after the last. Then come the starts,
/// which say where the keys of each bucket of rows begin. A bucket is one row, unless the rows far outnumber the
/// entries, so the whole is in proportion to the index.
namespace kiln::detail {

struct SortedIndex {
  int64_t entries, rows, buckets;
  int entry_bits, bucket_bits = 0;
  const int64_t* keys = nullptr;

  SortedIndex(const Shape& index, int dim, int64_t size) : entries(index.numel()) {
    const AroundDim around = around_dim(index, dim);
    rows = around.outer * size * around.inner;
    entry_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(entries)));
    while (rows >> bucket_bits > 8 * entries + 64) ++bucket_bits;
    buckets = (rows >> bucket_bits) + 1;
  }

  /// Of sort_index's output.
  int64_t length() const { return entries + buckets + 1; }
  int row_bits() const { return static_cast<int>(std::bit_width(static_cast<uint64_t>(rows))); }

  KILN_HOST_DEVICE const int64_t* starts() const { return keys + entries; }
  KILN_HOST_DEVICE int64_t row_at(int64_t position) const { return keys[position] >> entry_bits; }
  KILN_HOST_DEVICE int64_t entry_at(int64_t position) const {
    return keys[position] & ((int64_t{1} << entry_bits) - 1);
  }

  /// The first position in [low, high) with this row or a later one, or else `high`.
  KILN_HOST_DEVICE int64_t bisect(int64_t row, int64_t low, int64_t high) const {
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (row_at(middle) < row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  /// Where the keys of a row begin, and so those of the row before it end. `row` may be `rows`.
  KILN_HOST_DEVICE int64_t start_of(int64_t row) const {
    const int64_t* bucket = starts() + (row >> bucket_bits);
    return (row >> bucket_bits << bucket_bits) == row ? bucket[0] : bisect(row, bucket[0], bucket[1]);
  }
};

/// Makes the keys in a call of sort_index.
struct IndexKeys {
  IndexReader index;
  AroundDim around;
  SortedIndex sorted;

  explicit IndexKeys(const Call& call)
      : index(call, 0, call.attrs<SelectAttrs>().size),
        around(around_dim(call.input(0).shape(), call.attrs<SelectAttrs>().dim)),
        sorted(call.input(0).shape(), call.attrs<SelectAttrs>().dim, index.size) {}

  KILN_HOST_DEVICE int64_t operator()(int64_t entry) const { return key_of(entry, index[entry]); }

  /// The same for an entry that has been read. There are fewer than 2^32 entries.
  KILN_HOST_DEVICE int64_t key_of(int64_t entry, int64_t row) const {
    if (row < 0 || row >= index.size) {
      row = sorted.rows;
    } else if (around.size != sorted.entries) {
      const auto own = static_cast<uint32_t>(entry), places = static_cast<uint32_t>(around.inner);
      row = (own / places / static_cast<uint32_t>(around.size) * index.size + row) * places + own % places;
    }
    return row << sorted.entry_bits | entry;
  }
};

}  // namespace kiln::detail
