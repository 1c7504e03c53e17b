#pragma once

#include "attention/hopper/stream.cuh"

// Attention in 16 bits for compute capability 9.0, with no mask, bias or dropout. Only NVRTC compiles it.
//
// The maths is that of mma_forward.cu and mma_backward.cu. A group waits for each of its products, and meanwhile the
// other groups of the multiprocessor take their exponentials.
namespace kiln::attention::hopper {

inline constexpr float log2_e = 1.44269504F;

__device__ __forceinline__ float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

/// Four neighbouring lanes share a row.
__device__ __forceinline__ float row_sum(float own) {
  own += __shfl_xor_sync(~0U, own, 1);
  return own + __shfl_xor_sync(~0U, own, 2);
}
__device__ __forceinline__ float row_max(float own) {
  own = fmaxf(own, __shfl_xor_sync(~0U, own, 1));
  return fmaxf(own, __shfl_xor_sync(~0U, own, 2));
}

/// Each row keeps its largest dot product so far, and fades its sums whenever that rises. The scale is positive.
template <class T, Tiling P>
__device__ __forceinline__ void sum_out(const Arguments& given) {
  using S = Stream<T, P, false>;
  const Share share(given);
  // Under a causal mask late queries have most to do, so they start first.
  const S stream(given, share, (given.blocks_of_head - 1 - share.block) * P.groups * Tiling::group_rows);
  const float rate = given.scale * log2_e, lowest = -__int_as_float(0x7F800000);
  typename S::Rows out{};
  float top[2] = {lowest, lowest}, total[2] = {};
  const auto weigh = [&](typename S::Dots& dots, int start, float(&fade)[2]) {
    stream.hide(dots, start);
    float shift[2] = {top[0], top[1]};
#pragma unroll
    for (int i = 0; i < P.rows / 2; ++i) shift[S::half_of(i)] = fmaxf(shift[S::half_of(i)], dots.at[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float highest = row_max(shift[half]);
      shift[half] = highest == lowest ? 0.0F : highest;
      fade[half] = power_of_two((top[half] - shift[half]) * rate);
      top[half] = highest;
      total[half] *= fade[half];
    }
#pragma unroll
    for (int i = 0; i < P.rows / 2; ++i)
      total[S::half_of(i)] += dots.at[i] = power_of_two((dots.at[i] - shift[S::half_of(i)]) * rate);
  };
  stream.for_each_tile([&](int stage, int start) {
    typename S::Dots dots;
    stream.find_dots(dots, 0, stage);
    wait_for_products<0>();
    dots.settle();
    float fade[2];
    weigh(dots, start, fade);
#pragma unroll
    for (int i = 0; i < P.size / 2; ++i) out.at[i] *= fade[S::half_of(i)];
    stream.add_weighted(out, S::rounded(dots), 1, stage);
    wait_for_products<0>();
    out.settle();
  });

  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = row_sum(total[half]);
    factors[half] = sum == 0 ? given.blind_result : __frcp_rn(sum);
    if (threadIdx.x % 4 != 0 || stream.row(half) >= given.queries.length) continue;
    float* const log_sum = row_in<float>(given.log_sum, share.batch, share.head, stream.row(half));
    log_sum[0] = sum == 0 ? given.blind_result : __fmul_rn(top[half], given.scale) + __logf(sum);
    log_sum[given.log_sum.strides[3]] = 0;
  }
  stream.write(0, out, factors[0], factors[1]);
}

/// The score is rounded by itself. Fused with the subtraction, a huge one would not cancel against its `log_sum`.
__device__ __forceinline__ float weight_of(float dot, float scale, float log_sum) {
  return power_of_two((__fmul_rn(dot, scale) - log_sum) * log2_e);
}

/// The first of the gradient's two kernels. A block fills one `OfQueries`, with four threads for each query.
template <class T, Tiling P>
__device__ __forceinline__ void prepare_queries(const Arguments& given) {
  const unsigned tiles = (given.queries.length + Tiling::group_rows - 1) / Tiling::group_rows;
  const unsigned block = gridDim.x - 1 - blockIdx.x;  // so that the first heads are in the L2 cache afterwards
  const unsigned batch = block / tiles / given.heads, head = block / tiles % given.heads;
  const int own = threadIdx.x / 4, row = block % tiles * Tiling::group_rows + own;
  const bool exists = row < given.queries.length;
  cuda::wait_for_earlier_kernels();
  const float log_sum = exists ? *row_in<float>(given.log_sum, batch, head, row) : 0;
  cuda::Pack<uint4, 2 * P.boxes()> outs = {}, douts = {};
#pragma unroll
  for (int i = 0; i < 2 * P.boxes(); ++i) {
    const int column = 32 * i + threadIdx.x % 4 * 8;
    if (!exists || column >= given.value_size) continue;
    outs[i] = *reinterpret_cast<const uint4*>(row_in<T>(given.out, batch, head, row) + column);
    douts[i] = *reinterpret_cast<const uint4*>(row_in<T>(given.dout, batch, head, row) + column);
  }
  using Values = cuda::Pack<T, 16 * P.boxes()>;
  const Values out = detail::bit_cast<Values>(outs), dout = detail::bit_cast<Values>(douts);
  float dot = 0;
#pragma unroll
  for (int i = 0; i < 16 * P.boxes(); ++i) dot += convert<float>(out[i]) * convert<float>(dout[i]);
  dot = row_sum(dot);
  if (threadIdx.x % 4 != 0) return;
  given.of_queries[block].log_sums[own] = log_sum;
  given.of_queries[block].out_dots[own] = dot;
}

template <class T, Tiling P>
__device__ __forceinline__ void sum_dquery(const Arguments& given, const Share& share, int first) {
  using S = Stream<T, P, false>;
  const S stream(given, share, first);
  const OfQueries& known = stream.of_queries_at(first);
  const float log_sums[] = {known.log_sums[stream.row(0) - first], known.log_sums[stream.row(1) - first]};
  const float out_dots[] = {known.out_dots[stream.row(0) - first], known.out_dots[stream.row(1) - first]};
  typename S::Rows dquery{};
  stream.for_each_tile([&](int stage, int start) {
    typename S::Dots weights, slopes;
    stream.find_dots(weights, 0, stage);
    stream.find_dots(slopes, 1, stage);
    wait_for_products<1>();
    weights.settle();
    stream.hide(weights, start);
#pragma unroll
    for (int i = 0; i < P.rows / 2; ++i) weights.at[i] = weight_of(weights.at[i], given.scale, log_sums[S::half_of(i)]);
    weights.settle();
    wait_for_products<0>();
    slopes.settle();
#pragma unroll
    for (int i = 0; i < P.rows / 2; ++i) slopes.at[i] = weights.at[i] * (slopes.at[i] - out_dots[S::half_of(i)]);
    stream.add_weighted(dquery, S::rounded(slopes), 0, stage);
    wait_for_products<0>();
    dquery.settle();
  });
  stream.write(0, dquery, given.scale, given.scale);
}

/// Here the dots have a row for each key, so that they are left operands as they come.
template <class T, Tiling P>
__device__ __forceinline__ void sum_dkey_dvalue(const Arguments& given, const Share& share, int first) {
  using S = Stream<T, P, true>;
  const S stream(given, share, first);
  typename S::Rows dkey{}, dvalue{};
  stream.for_each_tile([&](int stage, int start) {
    const OfQueries& known = S::of_queries_in(stage);
    const auto of_column = [](const float* numbers, int i) {
      return cuda::load<2>(numbers + i / 4 * 8 + threadIdx.x % 4 * 2)[i % 2];
    };
    typename S::Dots weights, slopes;
    stream.find_dots(weights, 0, stage);
    stream.find_dots(slopes, 1, stage);
    wait_for_products<1>();
    weights.settle();
    stream.hide(weights, start);
#pragma unroll
    for (int i = 0; i < P.rows / 2; ++i)
      weights.at[i] = weight_of(weights.at[i], given.scale, of_column(known.log_sums, i));
    stream.add_weighted(dvalue, S::rounded(weights), 1, stage);
    wait_for_products<1>();
    slopes.settle();
#pragma unroll
    for (int i = 0; i < P.rows / 2; ++i) slopes.at[i] = weights.at[i] * (slopes.at[i] - of_column(known.out_dots, i));
    stream.add_weighted(dkey, S::rounded(slopes), 0, stage);
    wait_for_products<0>();
    dkey.settle(), dvalue.settle();
  });
  stream.write(0, dkey, given.scale, given.scale);
  stream.write(1, dvalue, 1, 1);
}

/// A head's blocks own keys and queries by turns. Early keys and late queries start first.
template <class T, Tiling P>
__device__ __forceinline__ void sum_gradients(const Arguments& given) {
  static_assert(P.groups == 1 && P.rows == Tiling::group_rows);
  const Share share(given);
  const int key = share.block / 2 * P.rows, query = (given.blocks_of_head - 1 - share.block) / 2 * P.rows;
  if (share.block % 2 == 0 && key < given.keys.length) sum_dkey_dvalue<T, P>(given, share, key);
  if (share.block % 2 == 1 && query < given.queries.length) sum_dquery<T, P>(given, share, query);
}

}  // namespace kiln::attention::hopper
