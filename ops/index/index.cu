#include "kiln/detail/early_launch.cuh"
#include "kiln/detail/kernel_tools.h"

#include "index/selection.h"

namespace kiln {
namespace {

using detail::Selection;

constexpr int block_size = 256;

/// A thread copies one word of the output. A row is only bytes here, so the dtype does not limit a word's width.
template <class Word>
__global__ void copy_rows_kernel(const Word* table, Word* out, Selection selection, int64_t words, int64_t row_words,
                                 cuda::Divider by_row, cuda::Divider by_count) {
  cuda::wait_for_earlier_kernels();
  for (int64_t i = cuda::thread_index(); i < words; i += cuda::thread_count()) {
    const auto [out_row, word] = by_row(i);
    const auto [outer, entry] = by_count(out_row);
    const int64_t row = selection.checked(entry);
    out[i] = row < selection.size ? table[(outer * selection.size + row) * row_words + word] : Word{};
  }
}

/// Copies in the widest words, of at most `Bytes`, that fit the rows.
template <size_t Bytes>
void copy_rows(const Call& call) {
  const Tensor &table = call.input(0), &out = call.output();
  const Selection selection(call);
  const size_t row_bytes = selection.inner * size_of(table.dtype());
  if constexpr (Bytes > 1) {
    if (row_bytes % Bytes != 0 || !is_aligned(table, Bytes) || !is_aligned(out, Bytes)) {
      return copy_rows<Bytes / 2>(call);
    }
  }
  using Word = cuda::Word<Bytes>;
  const auto words = static_cast<int64_t>(out.nbytes() / Bytes), row_words = static_cast<int64_t>(row_bytes / Bytes);
  cuda::launch_early(call, copy_rows_kernel<Word>, {cuda::blocks_for(words, block_size), block_size},
                     static_cast<const Word*>(table.raw_data()), static_cast<Word*>(out.raw_data()), selection, words,
                     row_words, cuda::Divider(row_words), cuda::Divider(selection.count));
}

const Kernel& index_select_cuda =
    add_kernel("index_select", {.name = "rows", .device = DeviceType::cuda, .run = copy_rows<16>, .may_overlap = true});
const Kernel& embedding_cuda =
    add_kernel("embedding", {.name = "rows", .device = DeviceType::cuda, .run = copy_rows<16>, .may_overlap = true});

}  // namespace
}  // namespace kiln
