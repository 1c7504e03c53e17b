#include "multinomial/multinomial.h"

namespace kiln::detail {
namespace {

constexpr int most_threads = 1024;
constexpr int search_threads = 256;

/// A block takes a row.
template <class T>
__global__ void __launch_bounds__(most_threads) score_kernel(Scorer<T> scorer, int64_t rows) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x)
    scorer.write(row, threadIdx.x, blockDim.x, cuda::block_reduce(scorer.survey(row, threadIdx.x, blockDim.x)));
}

void score_rows(const Call& call) {
  const int64_t classes = call.input(0).size(-1), rows = call.input(0).numel() / classes;
  const auto threads =
      static_cast<unsigned>(std::min<int64_t>(ceil_div(classes, 2 * cuda::warp_size) * cuda::warp_size, most_threads));
  with_floating(call.input(0).dtype(), [&]<class T>() {
    cuda::launch(call, score_kernel<T>, {cuda::blocks_for(rows, 1), threads}, Scorer<T>(call), rows);
  });
}

__global__ void __launch_bounds__(search_threads) search_kernel(ShareSearch search, int64_t* out, int64_t count) {
  if (const int64_t i = cuda::thread_index(); i < count) out[i] = search(i);
}

void search_rows(const Call& call) {
  const int64_t count = call.output().numel();
  cuda::launch(call, search_kernel, {cuda::blocks_for(count, search_threads), search_threads}, ShareSearch(call),
               call.out<int64_t>(), count);
}

const Kernel& scores_cuda = add_kernel(
    "multinomial_scores", {.name = "rows", .device = DeviceType::cuda, .run = score_rows, .may_overlap = true});
const Kernel& search_cuda = add_kernel(
    "multinomial_search", {.name = "bisect", .device = DeviceType::cuda, .run = search_rows, .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
