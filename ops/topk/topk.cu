#include <bit>
#include <utility>

#include "topk/rank.h"

// A merge sort that keeps only the best k of each run. Blocks sort stretches of a row in shared memory. Each further
// launch then merges eight runs into one, in which an element's place is the number of lesser ones among all eight.
// For a small k, the first stage only selects: a warp keeps a stretch's best so far, which few elements then beat.
namespace kiln::detail {
namespace {

constexpr int tile = 1024;
constexpr int sort_threads = tile / 2;
constexpr int merge_threads = 256;
constexpr int fan = 8;

/// A lane holds each of the best, and shuffles move at most 64 bits.
bool selects(const Call& call) {
  const int64_t k = call.attrs<TopkAttrs>().k;
  return k <= cuda::warp_size && call.input(0).size(-1) >= std::max<int64_t>(4 * k, 2 * cuda::warp_size) &&
         with_rank(call, [&]<class Rank>() { return sizeof(Rank) == 8; });
}

/// One stage's sorted runs, [rows, count, pitch]. Each is the best of `span` elements, or of what the row has left.
struct Runs {
  int64_t rows, row_length, k, span, count, pitch;
  cuda::Divider by_count, by_pitch;

  Runs(const Call& call, int64_t elements)
      : rows(call.input(0).numel() / call.input(0).size(-1)),
        row_length(call.input(0).size(-1)),
        k(call.attrs<TopkAttrs>().k),
        span(elements),
        count(ceil_div(row_length, span)),
        pitch(std::min(k, span)),
        by_count(count),
        by_pitch(pitch) {}

  /// A warp that selects takes as long a stretch as leaves 16 warps for each multiprocessor.
  static Runs first(const Call& call) {
    const Tensor& x = call.input(0);
    if (selects(call))
      return {call, std::clamp<int64_t>(x.numel() / (16 * cuda::multiprocessors(call)),
                                        std::min<int64_t>(tile, x.size(-1)), x.size(-1))};
    return {call, static_cast<int64_t>(std::bit_ceil(std::min<uint64_t>(x.size(-1), tile)))};
  }

  __host__ __device__ int64_t slots() const { return rows * count * pitch; }
  __device__ __forceinline__ int64_t length_of(int64_t run) const { return min(pitch, row_length - run * span); }

  /// Stores a rank if it is among those kept. The last stage, with one run a row, gives the indices.
  template <class Rank>
  __device__ __forceinline__ void put(Rank* ranks, int64_t* indices, int64_t row, int64_t run, int64_t place,
                                      Rank rank) const {
    if (place >= length_of(run)) return;
    const int64_t slot = (row * count + run) * pitch + place;
    if (count == 1) {
      indices[slot] = index_of(rank);
    } else {
      ranks[slot] = rank;
    }
  }
};

/// A bitonic sort of each span of the tile, which holds several rows if they are short. Gaps rank last. Two sorted runs
/// merge by comparing one with the other's mirror image, and then halves, quarters and so on. Only their best k count.
template <class Rank>
__global__ void __launch_bounds__(sort_threads)
    sort_kernel(LoopArray x, bool largest, Runs runs, Rank* out, int64_t* indices) {
  __shared__ Rank ranks[tile];
  const auto span = static_cast<unsigned>(runs.span);
  const auto run_of = [&](unsigned i) { return runs.by_count(int64_t{blockIdx.x} * (tile / span) + i / span); };
  for (unsigned i = threadIdx.x; i < tile; i += sort_threads) {
    const auto found = run_of(i);
    const int64_t row = found.quotient, index = found.remainder * span + i % span;
    ranks[i] = ~Rank{0};
    if (row >= runs.rows || index >= runs.row_length) continue;
    with_data(x,
              [&](auto* values) { ranks[i] = rank_of<Rank>(values[row * runs.row_length + index], index, largest); });
  }
  __syncthreads();
  const auto order = [&](bool is_needed, unsigned i, unsigned j) {
    if (is_needed && ranks[i] > ranks[j]) {
      const Rank greater = ranks[i];
      ranks[i] = ranks[j];
      ranks[j] = greater;
    }
    __syncthreads();
  };
  const unsigned most_kept = 1U << (32 - __clz(static_cast<int>(runs.pitch) - 1));
  for (unsigned half = 1; half < span; half *= 2) {
    const unsigned kept = min(half, most_kept), place = threadIdx.x & (half - 1), start = 2 * (threadIdx.x - place);
    order(place < kept, start + place, start + half + kept - 1 - place);
    for (unsigned distance = kept / 2; distance > 0; distance /= 2) {
      const unsigned i = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
      order(i - start < most_kept, i, i + distance);
    }
  }
  for (unsigned i = threadIdx.x; i < tile; i += sort_threads) {
    const auto [row, run] = run_of(i);
    if (row < runs.rows) runs.put(out, indices, row, run, i % span, ranks[i]);
  }
}

/// Lane i has the best but i. A rank that beats the last that counts takes its place, and the worse ones move up.
__global__ void __launch_bounds__(merge_threads)
    select_kernel(LoopArray x, bool largest, Runs runs, uint64_t* out, int64_t* indices) {
  constexpr int in_flight = 8;
  constexpr uint64_t gap = ~uint64_t{0};
  const auto found = runs.by_count(cuda::thread_index() / cuda::warp_size);
  const int64_t row = found.quotient, run = found.remainder, end = min((run + 1) * runs.span, runs.row_length);
  const auto lane = static_cast<int>(threadIdx.x % cuda::warp_size);
  if (row >= runs.rows) return;
  uint64_t own = gap, last = gap;
  for (int64_t first = run * runs.span; first < end; first += in_flight * cuda::warp_size) {
    uint64_t ranks[in_flight];
    with_data(x, [&](auto* values) {
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const int64_t index = first + i * cuda::warp_size + lane;
        const auto rank = rank_of<uint64_t>(values[row * runs.row_length + min(index, end - 1)], index, largest);
        ranks[i] = index < end ? rank : gap;
      }
    });
#pragma unroll
    for (uint64_t& offered : ranks) {
      while (const unsigned better = __ballot_sync(~0U, offered < last)) {
        const int giver = __ffs(static_cast<int>(better)) - 1;
        const uint64_t rank = __shfl_sync(~0U, offered, giver), before = __shfl_up_sync(~0U, own, 1);
        if (lane == giver) offered = gap;
        if (own > rank) own = lane > 0 && before > rank ? before : rank;
        last = __shfl_sync(~0U, own, static_cast<int>(runs.k) - 1);
      }
    }
  }
  runs.put(out, indices, row, run, lane, own);
}

template <class Rank>
__global__ void __launch_bounds__(merge_threads)
    merge_kernel(Runs from, const Rank* __restrict__ ranks, Runs to, Rank* out, int64_t* indices) {
  const int64_t slot = cuda::thread_index();
  if (slot >= from.slots()) return;
  const auto [rest, own_place] = from.by_pitch(slot);
  const auto [row, run] = from.by_count(rest);
  if (own_place >= from.length_of(run)) return;
  const Rank rank = ranks[slot];
  int64_t place = own_place;
  const int64_t first = run / fan * fan, last = min(first + fan, from.count);
  for (int64_t other = first; other < last && place < from.k; ++other) {
    if (other == run) continue;
    const Rank* others = ranks + (row * from.count + other) * from.pitch;
    int64_t low = 0;
    for (int64_t high = from.length_of(other); low < high;) {
      const int64_t middle = (low + high) / 2;
      if (others[middle] < rank) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place += low;
  }
  to.put(out, indices, row, run / fan, place, rank);
}

/// The stages take turns at two buffers of this many ranks.
int64_t buffer_slots(const Call& call) {
  int64_t slots = 0;
  for (Runs runs = Runs::first(call); runs.count > 1; runs = {call, runs.span * fan})
    slots = std::max(slots, runs.slots());
  return slots;
}

template <class Rank>
void sort_and_merge(const Call& call) {
  const Tensor& x = call.input(0);
  Rank *written = call.scratch<Rank>(), *spare = written + buffer_slots(call);
  auto* indices = call.out<int64_t>();
  Runs runs = Runs::first(call);
  const LoopArray values{x.raw_data(), x.dtype()};
  const bool largest = call.attrs<TopkAttrs>().largest;
  if (selects(call)) {
    const unsigned blocks = cuda::blocks_for(runs.rows * runs.count, merge_threads / cuda::warp_size);
    cuda::launch(call, select_kernel, {blocks, merge_threads}, values, largest, runs, call.scratch<uint64_t>(),
                 indices);
  } else {
    cuda::launch(call, sort_kernel<Rank>, {cuda::blocks_for(runs.rows * runs.count, tile / runs.span), sort_threads},
                 values, largest, runs, written, indices);
  }
  while (runs.count > 1) {
    const Runs merged(call, runs.span * fan);
    cuda::launch(call, merge_kernel<Rank>, {cuda::blocks_for(runs.slots(), merge_threads), merge_threads}, runs,
                 written, merged, spare, indices);
    std::swap(written, spare);
    runs = merged;
  }
}

size_t scratch_bytes(const Call& call) {
  return with_rank(call, [&]<class Rank>() { return 2 * buffer_slots(call) * sizeof(Rank); });
}

void run(const Call& call) {
  with_rank(call, [&]<class Rank>() { sort_and_merge<Rank>(call); });
}

const Kernel& topk_cuda = add_kernel(
    "topk_indices",
    {.name = "merge", .device = DeviceType::cuda, .scratch = scratch_bytes, .run = run, .may_overlap = true});

}  // namespace
}  // namespace kiln::detail
