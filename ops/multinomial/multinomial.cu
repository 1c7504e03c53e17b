#include "multinomial/multinomial.h"

namespace kiln::detail {
namespace {

constexpr int most_threads = 1024;
constexpr int search_threads = 256;

/// A row is taken by `lanes` threads of a warp, or by a whole block. Long rows that are few get several blocks, along
/// y, which each survey all of the row and then write a part.
template <class T>
__global__ void __launch_bounds__(most_threads) score_kernel(Scorer<T> scorer, int64_t rows, unsigned lanes) {
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / lanes) + threadIdx.x / lanes, lane = threadIdx.x % lanes;
  const RowSummary own = row < rows ? scorer.survey(row, lane, lanes) : RowSummary{};
  const RowSummary summary =
      lanes > cuda::warp_size ? cuda::block_reduce(own) : cuda::warp_reduce(own, cuda::Plus{}, static_cast<int>(lanes));
  if (row < rows) scorer.write(row, blockIdx.y * lanes + lane, gridDim.y * lanes, summary);
}

void score_rows(const Call& call) {
  const int64_t classes = call.input(0).size(-1), rows = call.input(0).numel() / classes;
  const auto lanes =
      static_cast<unsigned>(std::bit_ceil<uint64_t>(std::min<int64_t>(ceil_div(classes, 4), most_threads)));
  const unsigned threads = lanes > cuda::warp_size ? lanes : search_threads;
  const int64_t parts = std::min(classes / (4 * most_threads), cuda::multiprocessors(call) / rows);
  const dim3 blocks(cuda::blocks_for(rows, threads / lanes), cuda::blocks_for(parts, 1));
  with_floating(call.input(0).dtype(), [&]<class T>() {
    cuda::launch(call, score_kernel<T>, {blocks, threads}, Scorer<T>(call), rows, lanes);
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
