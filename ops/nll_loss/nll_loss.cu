// The forward pass on a GPU. Each thread picks the log-probabilities of a few targets and sums them; then the threads
// of each block add their sums, and the last block to finish adds the blocks' (grid_sum.cuh), all in one launch.
#include "nll_loss/grid_sum.cuh"
#include "nll_loss/nll_loss.h"

namespace kiln::nll {
namespace {

using namespace cuda;

constexpr int targets_in_flight = 4;
constexpr int max_threads = 512;

/// Looks through this thread's targets again, which keeps the rare case out of the main loop. One of them must be bad.
__device__ void report_first_bad_target(const Targets& targets, const IndexError& error) {
  int64_t position = thread_index();
  while (!targets.is_bad(targets.values[position])) position += thread_count();
  error.report(targets.values[position], position, targets.classes);
}

/// Memory is read in sectors of 32 bytes, and nothing else will want the rest of this one. So the load marks it as the
/// first to leave the caches.
template <class T>
__device__ __forceinline__ T load_once(const T* from) {
  return detail::bit_cast<T>(__ldcs(reinterpret_cast<const Word<sizeof(T)>*>(from)));
}

/// A thread loads a batch of targets, then all that they pick, so it waits for memory only twice. `Index` has 32 bits
/// where that is enough: on a small input one multiprocessor issues every instruction, and they count.
template <class T, class Index>
__global__ void __launch_bounds__(max_threads, 2)
    gather_losses(const T* __restrict__ log_probs, const T* __restrict__ weights, Targets targets, Divider by_inner,
                  Results<T> results, Sums<Compute<T>>* partial, unsigned* ticket, IndexError error) {
  using C = Compute<T>;
  const auto count = static_cast<Index>(targets.count);
  const auto classes = static_cast<Index>(targets.classes);
  const auto inner = static_cast<Index>(targets.inner);
  const auto step = static_cast<Index>(thread_count());
  Sums<C> sums{};
  bool saw_bad_target = false;
  for (auto first = static_cast<Index>(thread_index()); first < count; first += targets_in_flight * step) {
    int64_t target[targets_in_flight];
#pragma unroll
    for (int j = 0; j < targets_in_flight; ++j) {
      const Index position = first + j * step;
      target[j] = position < count ? __ldg(targets.values + position) : targets.ignore_index;
    }
    T picked[targets_in_flight];
    T weight[targets_in_flight];
#pragma unroll
    for (int j = 0; j < targets_in_flight; ++j) {
      const bool counts = targets.counts(target[j]);
      const auto [sample, place] = by_inner(first + j * step);
      const auto chosen = static_cast<Index>(target[j]);
      picked[j] = counts ? load_once(log_probs + ((sample * classes + chosen) * inner + place)) : T{};
      weight[j] = counts && weights != nullptr ? weights[chosen] : convert<T>(counts ? 1.0F : 0.0F);
      saw_bad_target |= targets.is_bad(target[j]);
    }
#pragma unroll
    for (int j = 0; j < targets_in_flight; ++j) {
      const Index position = first + j * step;
      const C loss = weighted_loss(convert<C>(weight[j]), convert<C>(picked[j]));
      sums = sums + Sums<C>{loss, convert<C>(weight[j])};
      if (results.reduction == Reduction::none && position < count) results.set_loss(position, loss);
    }
  }
  if (saw_bad_target) report_first_bad_target(targets, error);

  finish_with_grid_sum(results, results.reduction, sums, partial, ticket);
}

/// Adding up several blocks costs three more trips to memory, which takes longer than one block does for a few thousand
/// targets. Beyond that, small blocks spread them over all multiprocessors, up to as many as keep memory busy.
/// That takes more of them with so few classes that neighbouring threads' loads fetch the same sector.
LaunchShape launch_shape(const Call& call) {
  constexpr int threads = 128;
  const int64_t count = call.input(1).numel();
  const bool shares_sectors = static_cast<int64_t>(call.input(0).nbytes()) < 32 * count;
  const int blocks_per_multiprocessor = shares_sectors ? 12 : 6;
  if (count <= targets_in_flight * max_threads)
    return {1, blocks_for(count, targets_in_flight * warp_size) * warp_size};
  return {std::min<unsigned>(blocks_for(count, threads), multiprocessors(call) * blocks_per_multiprocessor), threads};
}

size_t scratch(const Call& call) {
  const unsigned blocks = launch_shape(call).blocks.x;
  return blocks > 1 ? blocks * sizeof(Sums<double>) : 0;
}

void run(const Call& call) {
  const Targets targets(call, call.input(0).shape(), call.attrs<Attributes>());
  const bool is_small = std::max(call.input(0).numel(), targets.count) <= INT32_MAX;
  with_floating(call.input(0).dtype(), [&]<class T>() {
    launch(call, is_small ? gather_losses<T, uint32_t> : gather_losses<T, int64_t>, launch_shape(call), call.in<T>(0),
           call.in<T>(2), targets, Divider(targets.inner), Results<T>(call), call.scratch<Sums<Compute<T>>>(),
           call.tickets(), IndexError(call, "target"));
  });
}

const Kernel& gather_kernel = add_kernel(
    "nll_loss", {.name = "gather", .device = DeviceType::cuda, .scratch = scratch, .run = run, .may_overlap = true});

}  // namespace
}  // namespace kiln::nll
