#pragma once

#include <cstdint>
#include <type_traits>

#include "kiln/detail/loop_array.h"
#include "kiln/kernel/access.cuh"

// The bodies of the three elementwise kernels. Both nvcc and NVRTC compile this file and those that it includes, so
// they use no more of the standard library than ops/elementwise/nvrtc_std.cuh has.
namespace kiln::detail {

inline constexpr int elementwise_threads = 256;

/// An ElementwiseLoop as a kernel wants it: in steps of one or more elements, with its numbers in the compute type.
template <class T, int Arity>
struct DeviceLoop {
  int rank;
  int64_t steps;
  cuda::Divider sizes[max_loop_rank];
  LoopArray arrays[Arity + 1];  // the operands, then the output
  T numbers[Arity];

  /// Where step `step` lies in each array, in elements.
  __device__ __forceinline__ void locate(int64_t step, int64_t (&offsets)[Arity + 1]) const {
#pragma unroll
    for (int i = 0; i <= Arity; ++i) offsets[i] = 0;
#pragma unroll 1
    for (int dim = 0; dim < rank; ++dim) {
      const auto [rest, place] = dim + 1 < rank ? sizes[dim](step) : cuda::Divider::Result<int64_t>{0, step};
      step = rest;
#pragma unroll
      for (int i = 0; i <= Arity; ++i) offsets[i] += place * arrays[i].strides[dim];
    }
  }
};

template <int Width, class T>
__device__ __forceinline__ cuda::Pack<T, Width> splat(T value) {
  cuda::Pack<T, Width> pack;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) pack[lane] = value;
  return pack;
}

template <class Functor, class T, int Arity, class... Taken>
__device__ __forceinline__ T apply_to(const T (&operands)[Arity], Taken... taken) {
  if constexpr (sizeof...(Taken) == Arity) {
    return Functor::template apply<T>(taken...);
  } else {
    return apply_to<Functor>(operands, taken..., operands[sizeof...(Taken)]);
  }
}

/// Applies the functor to each lane of the operands' packs.
template <class Functor, class Out, class T, int Width, int Arity>
__device__ __forceinline__ cuda::Pack<Out, Width> apply_to_packs(const cuda::Pack<T, Width> (&packs)[Arity]) {
  cuda::Pack<T, Width> result;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    T operands[Arity];
#pragma unroll
    for (int i = 0; i < Arity; ++i) operands[i] = packs[i][lane];
    result[lane] = apply_to<Functor>(operands);
  }
  return cuda::convert_pack<Out>(result);
}

template <class T, int Arity>
struct FlatOperands {
  const void* in[Arity];  // null for a number
  T numbers[Arity];
  void* out;
  int64_t count;

  /// `Width` results from element `first` on. All loads are issued before the first is used.
  template <class Functor, class In, class Out, int Width>
  __device__ __forceinline__ void compute(int64_t first) const {
    cuda::Pack<In, Width> loaded[Arity];
#pragma unroll
    for (int i = 0; i < Arity; ++i) {
      if (in[i] != nullptr) loaded[i] = cuda::load<Width>(static_cast<const In*>(in[i]) + first);
    }
    cuda::Pack<T, Width> packs[Arity];
#pragma unroll
    for (int i = 0; i < Arity; ++i) {
      packs[i] = in[i] != nullptr ? cuda::convert_pack<T>(loaded[i]) : splat<Width>(numbers[i]);
    }
    cuda::store(static_cast<Out*>(out) + first, apply_to_packs<Functor, Out>(packs));
  }
};

/// The usual case, in which all tensors lie alike in memory: each thread moves 16 bytes of each, with no index
/// arithmetic. The first few threads also take the elements that fill no pack. The blocks start from the end, which is
/// what the kernel before has left in the cache, and finish where the next will start.
template <class Functor, class In, class Out, int Width, int Arity>
__device__ __forceinline__ void compute_flat(const FlatOperands<Compute<In>, Arity>& operands) {
  const int64_t thread = int64_t{gridDim.x - 1 - blockIdx.x} * blockDim.x + threadIdx.x, packs = operands.count / Width;
  if (thread < packs) operands.template compute<Functor, In, Out, Width>(thread * Width);
  if (thread < operands.count % Width) operands.template compute<Functor, In, Out, 1>(packs * Width + thread);
}

/// Broadcast or sliced tensors whose innermost dimension is still packed, or repeats one element: each thread finds
/// its place once, and moves 16 bytes.
template <class Functor, class In, class Out, int Width, int Arity>
__device__ __forceinline__ void compute_rows(const DeviceLoop<Compute<In>, Arity>& loop) {
  const int64_t step = cuda::thread_index();
  if (step >= loop.steps) return;
  int64_t offsets[Arity + 1];
  loop.locate(step, offsets);
  cuda::Pack<Compute<In>, Width> packs[Arity];
#pragma unroll
  for (int i = 0; i < Arity; ++i) {
    const In* const from = static_cast<const In*>(loop.arrays[i].data);
    if (loop.arrays[i].strides[0] != 0) {
      packs[i] = cuda::convert_pack<Compute<In>>(cuda::load<Width>(from + offsets[i]));
    } else {
      packs[i] = splat<Width>(from != nullptr ? convert<Compute<In>>(from[offsets[i]]) : loop.numbers[i]);
    }
  }
  cuda::store(static_cast<Out*>(loop.arrays[Arity].data) + offsets[Arity], apply_to_packs<Functor, Out>(packs));
}

/// Calls `body` with the array's data as a pointer to its element type.
template <class Body>
__device__ __forceinline__ void with_data(const LoopArray& array, const Body& body) {
  switch (array.dtype) {
    case DType::f64: return body(static_cast<double*>(array.data));
    case DType::f32: return body(static_cast<float*>(array.data));
    case DType::f16: return body(static_cast<Half*>(array.data));
    case DType::bf16: return body(static_cast<BFloat16*>(array.data));
    case DType::i64: return body(static_cast<int64_t*>(array.data));
    case DType::i32: return body(static_cast<int32_t*>(array.data));
    case DType::u8: return body(static_cast<uint8_t*>(array.data));
    case DType::boolean: return body(static_cast<bool*>(array.data));
  }
}

/// Any strides and any mix of dtypes, an element at a time. Neighbouring threads write neighbouring elements.
template <class Functor, class T, int Arity>
__device__ __forceinline__ void compute_general(const DeviceLoop<T, Arity>& loop) {
  const int64_t step = cuda::thread_index();
  if (step >= loop.steps) return;
  int64_t offsets[Arity + 1];
  loop.locate(step, offsets);
  T operands[Arity];
#pragma unroll
  for (int i = 0; i < Arity; ++i) {
    operands[i] = loop.numbers[i];
    if (loop.arrays[i].data != nullptr)
      with_data(loop.arrays[i], [&](auto* from) { operands[i] = convert<T>(from[offsets[i]]); });
  }
  const T result = apply_to<Functor>(operands);
  with_data(loop.arrays[Arity],
            [&](auto* to) { to[offsets[Arity]] = convert<std::remove_pointer_t<decltype(to)>>(result); });
}

}  // namespace kiln::detail
