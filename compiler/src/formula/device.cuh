#pragma once

#include "kiln/detail/early_launch.cuh"
#include "kiln/detail/elementwise_device.cuh"
#include "kiln/kernel/philox.h"

// What the source of a fused kernel is made of; only NVRTC compiles it. A thread takes `Width` neighbouring positions,
// and holds each node's values in a pack of the node's own dtype.
namespace kiln::detail::fused {

using cuda::Pack;
using cuda::wait_for_earlier_kernels;

/// How the positions of one thread lie in an array: side by side and aligned, all on one element, or anyhow.
enum class Access { packed, repeated, scattered };

template <class T>
__device__ __forceinline__ T* address(uint64_t word) {
  return static_cast<T*>(__cvta_global_to_generic(word));
}

template <class T>
__device__ __forceinline__ T number(uint64_t word) {
  return bit_cast<T>(static_cast<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>(word));
}

template <class T, int Width, Access How, class Index, class Walk>
__device__ __forceinline__ Pack<T, Width> read(uint64_t word, Index first, const Walk& offset_of) {
  const T* const data = address<T>(word);
  if constexpr (How == Access::packed) {
    return cuda::load<Width>(data + offset_of(first));
  } else if constexpr (How == Access::repeated) {
    return splat<Width>(data[offset_of(first)]);
  } else {
    Pack<T, Width> values;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) values[lane] = data[offset_of(first + lane)];
    return values;
  }
}

template <class Functor, class T, class Out, int Width, class... In>
__device__ __forceinline__ Pack<Out, Width> compute(const Pack<In, Width>&... operands) {
  Pack<T, Width> result;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) result[lane] = Functor::template apply<T>(convert<T>(operands[lane])...);
  return cuda::convert_pack<Out>(result);
}

/// Adding -0 changes no value. The compiler cannot know that the word holds it, so it cannot merge a product that ends
/// one op with a sum that begins the next, which would skip a rounding.
template <class T, int Width>
__device__ __forceinline__ Pack<T, Width> rounded(Pack<T, Width> values, uint64_t negative_zero) {
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) values[lane] += number<T>(negative_zero);
  return values;
}

/// The words are the draw's base, seed and number, then the threshold and the scale of ops/random/distributions.h.
template <class T, int Width>
__device__ __forceinline__ Pack<T, Width> drop(const Pack<T, Width>& values, const uint64_t* words, uint64_t first) {
  const Philox philox({words[1], words[2]}, reinterpret_cast<const int64_t*>(words[0]));
  Pack<Compute<T>, Width> result;
  Philox::Bits bits;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    if (lane % 4 == 0) bits = philox((first + lane) / 4);
    const uint32_t word = bits.word[Width % 4 == 0 ? lane % 4 : first % 4];  // the width is 1 otherwise
    const bool is_kept = word >> 1 >= static_cast<uint32_t>(words[3]);
    result[lane] = convert<Compute<T>>(values[lane]) * (is_kept ? number<Compute<T>>(words[4]) : 0);
  }
  return cuda::convert_pack<T>(result);
}

/// Runs one block of a formula, whose first word is its count. The first few threads also take what fills no pack.
template <class Formula, class Index, int Width, bool HasRest>
__device__ __forceinline__ void run_block(const uint64_t* words, unsigned block) {
  const Index thread = Index{block} * blockDim.x + threadIdx.x, count = static_cast<Index>(words[0]);
  if (thread < count / Width) Formula::template run<Width>(words, thread * Width);
  if constexpr (HasRest) {
    if (thread < count % Width) Formula::template run<1>(words, count / Width * Width + thread);
  }
}

/// Runs one block of a formula with a fold, whose first words are its count, its parts' size and their address. The
/// block owns a pack of the parts for each lane. Its warps take turns at the positions that go there, and then add up.
template <class Formula, class Index, int Width, class C, int Warps>
__device__ __forceinline__ void run_folding_block(const uint64_t* words, unsigned block) {
  constexpr int lanes = 32, owned = lanes * Width;
  const Index count = static_cast<Index>(words[0]), period = static_cast<Index>(words[1]), first = Index{block} * owned;
  const unsigned warp = threadIdx.x / lanes, place = threadIdx.x % lanes * Width;
  Pack<C, Width> sums = splat<Width>(C{0});
  for (uint64_t i = first + place + uint64_t{warp} * period; first + place < period && i < count; i += Warps * period) {
    const auto terms = Formula::template run<Width>(words, static_cast<Index>(i));
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) sums[lane] += convert<C>(terms[lane]);
  }
  __shared__ alignas(16) C of_warp[Warps][owned];
  cuda::store(&of_warp[warp][place], sums);
  __syncthreads();
  if (threadIdx.x >= owned || first + threadIdx.x >= period) return;
  C sum = 0;
#pragma unroll
  for (int other = 0; other < Warps; ++other) sum += of_warp[other][threadIdx.x];
  address<C>(words[2])[first + threadIdx.x] = sum;
}

/// Among several formulas, the one that a block works on.
struct Share {
  unsigned kind, first_word, block;
};

/// Word i holds formula i's first block in its low half, then 16 bits each for its kind and its first word.
__device__ __forceinline__ Share find_share(const uint64_t* words, int formulas) {
  int low = 0;
  for (int high = formulas; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (static_cast<uint32_t>(words[middle]) <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const uint64_t word = words[low];
  return {static_cast<uint16_t>(word >> 32), static_cast<uint16_t>(word >> 48),
          blockIdx.x - static_cast<uint32_t>(word)};
}

}  // namespace kiln::detail::fused
