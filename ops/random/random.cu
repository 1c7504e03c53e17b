#include "kiln/detail/kernel_tools.h"

#include "random/distributions.h"

namespace kiln {
namespace {

using detail::ShuffleRound;

constexpr int block_size = 256;

/// A thread writes the values of one counter, in one access unless they are the last few or `out` is not aligned.
template <class Distribution, class T = typename Distribution::Value>
__global__ void fill_kernel(T* out, int64_t total, bool aligned, Distribution distribution, RandomState state,
                            const int64_t* base) {
  constexpr int count = Distribution::count;
  const Philox philox(state, base);
  for (int64_t counter = cuda::thread_index(); counter * count < total; counter += cuda::thread_count()) {
    cuda::Pack<T, count> pack;
    distribution({philox(counter), philox, static_cast<uint64_t>(counter)}, pack.values);
    const int64_t first = counter * count;
    if (aligned && first + count <= total) {
      cuda::store(out + first, pack);
      continue;
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (first + i < total) out[first + i] = pack[i];
    }
  }
}

template <class Distribution>
void fill(const Call& call, RandomState state, const Distribution& distribution) {
  const Tensor& out = call.input(0);
  cuda::launch(call, fill_kernel<Distribution>,
               {cuda::blocks_for(out.numel(), block_size * Distribution::count), block_size},
               out.data<typename Distribution::Value>(), out.numel(), is_aligned(out, 16), distribution, state,
               call.in<int64_t>(1));
}

template <template <class> class Distribution>
void fill_floating(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() { fill(call, call.attrs<RandomState>(), Distribution<T>{}); });
}

void fill_integers(const Call& call) {
  const auto& attrs = call.attrs<detail::RandintAttrs>();
  with_dtype(call.input(0).dtype(), [&]<class T>() {
    fill(call, attrs.state, detail::UniformInteger<T>{attrs.low, attrs.range});
  });
}

/// Each block derives the rounds' keys again, and each thread follows one place through them.
template <class T>
__global__ void shuffle_kernel(T* out, int64_t n, RandomState state, const int64_t* base) {
  static_assert(ShuffleRound::count <= block_size);
  __shared__ ShuffleRound rounds[ShuffleRound::count];
  if (threadIdx.x < ShuffleRound::count) rounds[threadIdx.x] = ShuffleRound(Philox(state, base), threadIdx.x, n);
  __syncthreads();
  for (int64_t i = cuda::thread_index(); i < n; i += cuda::thread_count()) {
    int64_t place = i;
#pragma unroll 4
    for (int round = 0; round < ShuffleRound::count; ++round) place = rounds[round](place, n);
    out[i] = convert<T>(place);
  }
}

void shuffle(const Call& call) {
  const Tensor& out = call.input(0);
  with_dtype(out.dtype(), [&]<class T>() {
    cuda::launch(call, shuffle_kernel<T>, {cuda::blocks_for(out.numel(), block_size), block_size}, out.data<T>(),
                 out.numel(), call.attrs<RandomState>(), call.in<int64_t>(1));
  });
}

const Kernel& rand_cuda = add_kernel(
    "rand", {.name = "philox", .device = DeviceType::cuda, .run = fill_floating<detail::Uniform>, .may_overlap = true});
const Kernel& randn_cuda = add_kernel(
    "randn", {.name = "philox", .device = DeviceType::cuda, .run = fill_floating<detail::Normal>, .may_overlap = true});
const Kernel& randint_cuda =
    add_kernel("randint", {.name = "philox", .device = DeviceType::cuda, .run = fill_integers, .may_overlap = true});
const Kernel& randperm_cuda =
    add_kernel("randperm", {.name = "swap_or_not", .device = DeviceType::cuda, .run = shuffle, .may_overlap = true});

}  // namespace
}  // namespace kiln
