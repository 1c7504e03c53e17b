// The op that groups the entries of an index by the rows that they name. It stands apart from the sums that need it, so
// that a compiled step sorts each index once, and early.
#include <algorithm>
#include <numeric>

#include "index/sorted_index.h"
#include "kiln/ops/random.h"

namespace kiln::detail {
namespace {

void infer_sort_index(Call& call) {
  const Tensor& index = call.input(0);
  const auto& attrs = call.attrs<SelectAttrs>();
  require(attrs.dim >= 0 && attrs.dim < index.rank(), "dimension ", attrs.dim, " is out of range for ", index.shape());
  require_index_dtype(index);
  const SortedIndex sorted(index.shape(), attrs.dim, attrs.size);
  require(sorted.entries < UINT32_MAX && sorted.row_bits() + sorted.entry_bits < 64, sorted.entries, " entries into ",
          sorted.rows, " rows are too many");
  call.add_output({sorted.length()}, DType::i64);
}

/// A counting sort by bucket, which keeps the entries' order. Buckets of several rows are then sorted within.
void sort_by_counting(const Call& call) {
  const IndexKeys key_of(call);
  const int64_t entries = key_of.sorted.entries, buckets = key_of.sorted.buckets;
  const int bits = key_of.sorted.entry_bits + key_of.sorted.bucket_bits;
  auto *keys = call.out<int64_t>(), *starts = keys + entries;
  std::fill_n(starts, buckets + 1, 0);
  for (int64_t entry = 0; entry < entries; ++entry) ++starts[key_of(entry) >> bits];
  std::partial_sum(starts, starts + buckets + 1, starts);
  for (int64_t entry = entries - 1; entry >= 0; --entry) {
    const int64_t key = key_of(entry);
    keys[--starts[key >> bits]] = key;
  }
  for (int64_t bucket = 0; key_of.sorted.bucket_bits > 0 && bucket < buckets; ++bucket) {
    if (starts[bucket + 1] - starts[bucket] > 1) std::sort(keys + starts[bucket], keys + starts[bucket + 1]);
  }
}

std::vector<Sample> sort_index_samples() {
  const auto sample = [](const Shape& shape, int dim, int64_t size, DType dtype) {
    return Sample{{randint(-1, size + 1, shape, {dtype})}, SelectAttrs{dim, size}};
  };
  return {sample({9}, 0, 4, DType::i64), sample({5003}, 0, 700, DType::i32), sample({300}, 0, 100000, DType::i64),
          sample({2, 5, 3}, 1, 4, DType::i64), sample({0}, 0, 3, DType::i64)};
}

const Op& sort_index_op = define_op({
    .name = "sort_index",
    .infer = infer_sort_index,
    .kernels = {{.name = "counting", .run = sort_by_counting, .may_fuse = true}},
    .samples = sort_index_samples,
});

}  // namespace
}  // namespace kiln::detail
