// A thread draws one word. A warp takes the same word of neighbouring rows, so that its threads have equally much to
// do.
#include "attention/dropout_bits.h"
#include "kiln/detail/early_launch.cuh"
#include "random/distributions.h"

namespace kiln::attention {
namespace {

struct BitsExtent {
  int64_t total, queries, words;
  cuda::Divider by_queries, by_words;
};

__global__ void draw_bits(BitsWord* bits, BitsExtent extent, DropoutBitsAttrs attrs, detail::Drop<float> drop,
                          const int64_t* base) {
  cuda::wait_for_earlier_kernels();
  const Philox philox(attrs.dropout.state, base);
  for (int64_t index = cuda::thread_index(); index < extent.total; index += cuda::thread_count()) {
    const auto [column, query] = extent.by_queries(index);
    const auto [head, word] = extent.by_words(column);
    const int64_t row = head * extent.queries + query;
    const int count = attrs.drawn(query, word * word_bits);
    // A counter serves four weights, and a row may start in the middle of them.
    const auto first = static_cast<uint64_t>(row * attrs.keys + word * word_bits);
    const auto skipped = static_cast<int>(first % 4);
    uint64_t keeps = 0;
#pragma unroll 2
    for (int done = 0; count > 0 && done < skipped + count; done += 4) {
      const Philox::Bits drawn = philox((first + done) / 4);
      unsigned four = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) four |= drop.keeps(drawn.word[i]) ? 1U << i : 0U;
      keeps |= uint64_t{four} << done;
    }
    bits[row * extent.words + word] = static_cast<BitsWord>(keeps >> skipped & ((uint64_t{1} << count) - 1));
  }
}

void draw_bits_on_gpu(const Call& call) {
  constexpr int threads = 128;
  const Tensor& bits = call.input(0);
  const auto& attrs = call.attrs<DropoutBitsAttrs>();
  const int64_t queries = bits.size(2), words = bits.size(3);
  const BitsExtent extent{bits.numel(), queries, words, cuda::Divider(queries), cuda::Divider(words)};
  cuda::launch_early(call, draw_bits, {cuda::blocks_for(extent.total, threads), threads},
                     static_cast<BitsWord*>(bits.raw_data()), extent, attrs, detail::Drop<float>(attrs.dropout.p),
                     call.in<int64_t>(1));
}

const Kernel& dropout_bits_kernel = add_kernel(
    "dropout_bits", {.name = "philox", .device = DeviceType::cuda, .run = draw_bits_on_gpu, .may_overlap = true});

}  // namespace
}  // namespace kiln::attention
