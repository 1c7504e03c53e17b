#pragma once

#include "copy/async_copy.cuh"
#include "kiln/detail/early_launch.cuh"
#include "kiln/kernel/math.h"
#include "matmul/gpu/matrix_units.cuh"

// Convolution of channels-last f32 images on the tensor cores, the units that multiply small matrices in one
// instruction (`mma`), for filters small enough to stay in registers.
//
//   strips.h         how the images are shared out
//   mma.cu           which calls these kernels take
//   correlate.cuh    the forward pass and the input gradient, which correlate.cu launches
//   weight_grad.cu   the weight gradient
namespace kiln::detail::conv::mma {

inline constexpr int filter_side = 3;  // the largest
inline constexpr int strip_width = 8;
inline constexpr int halo = filter_side - 1;
inline constexpr int staged_width = strip_width + halo;
/// The rows between two barriers. A warp has as many rows in hand as the filter, so their registers rotate once.
inline constexpr int step_rows = filter_side;

inline constexpr int team_warps = 4;
inline constexpr int team_threads = 32 * team_warps;
inline constexpr int teams_per_multiprocessor = 2;  // all that the registers allow
/// A warp's part of the filter, or of its gradient: 144 registers.
inline constexpr int warp_outputs = 16, warp_inputs = 32;
inline constexpr int max_inputs = team_warps * warp_inputs;

/// Four neighbouring threads move a pixel, 16 bytes each at a time.
inline constexpr int quad = 4, quad_floats = 16;
/// A stage has a pixel for every quad, so that staging has no branch and can hide among the products.
inline constexpr int stage_pixels = team_threads / quad;

using Four = cuda::Pack<float, 4>;

__device__ __forceinline__ void add_to(Four& sums, const Four& terms) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += terms[i];
}

/// A store to global memory without a branch.
__device__ __forceinline__ void store_if(bool wanted, float* to, const Four& values) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{wanted}),
               "l"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
}

/// Images in memory, and the padding before them.
struct Plane {
  int height, width, channels, top, left;
};

struct Pixel {
  int offset;
  bool exists;
};

/// The tall image of strips.h, as a kernel takes it.
struct Strips {
  cuda::Divider row_period, column_period;
  unsigned batch;
  bool cross;
  int steps;

  __device__ __forceinline__ int own_rows() const { return steps * step_rows - halo; }

  /// The plane's pixel at this place of the tall image, if it is `wanted` and is not padding.
  __device__ __forceinline__ Pixel find(const Plane& plane, unsigned row, unsigned column, bool wanted) const {
    const auto [strip, strip_row] = row_period(row);
    const auto [image, image_column] = column_period(strip * strip_width + (cross ? column : 0));
    const unsigned y = strip_row - plane.top, x = image_column + (cross ? 0 : column) - plane.left;
    const bool exists = wanted & (image < batch) & (y < unsigned(plane.height)) & (x < unsigned(plane.width));
    return {exists ? static_cast<int>(((image * plane.height + y) * plane.width + x) * plane.channels) : 0, exists};
  }
};

/// The pixel that a thread's quad moves, among a step's rows of `Width` pixels. The last quads' are spare.
template <int Width>
struct QuadPlace {
  int pixel, row, column, channel;

  __device__ __forceinline__ explicit QuadPlace(int thread)
      : pixel(thread / quad), row(pixel / Width), column(pixel % Width), channel(thread % quad * 4) {}
  __device__ __forceinline__ bool has_pixel() const { return row < step_rows; }
};

/// Starts to copy this thread's part of `Channels` channels of a pixel, from `channel` on, with zeros for those that
/// do not exist.
template <int Channels>
__device__ __forceinline__ void stage_pixel(float* to, const float* images, Pixel pixel, int channel, int channels) {
  const float* from = images + pixel.offset + channel;
#pragma unroll
  for (int i = 0; i < Channels; i += quad_floats)
    copy_async<4>(to + i, from + i, pixel.exists & (channel + i < channels));
}

__device__ __forceinline__ float round_to_tf32(float value) { return __uint_as_float(product::round_to_tf32(value)); }

/// Adds a 16 x 8 by 8 x 8 product. Lane 4g + t holds a at (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4), b at (t,
/// g) and (t + 4, g), and the sums at (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
__device__ __forceinline__ void multiply_add(Four& sums, const Four& a, float b0, float b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
#endif
}

/// The same for operands that are not rounded yet. Without `tf32` it also adds the products with what rounding loses,
/// which gives about the precision of f32. Only forced calls come here, so it is kept out of line.
inline __device__ __noinline__ Four plus_product(Four sums, Four a, float b0, float b1, bool tf32) {
  const auto finite = [](float value) { return fabsf(value) < math::infinity<float>() ? value : 0.0F; };
  const auto lost = [&](float value) { return finite(value - round_to_tf32(value)); };
  Four rounded, a_finite, a_lost, product{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rounded[i] = round_to_tf32(a[i]);
    a_finite[i] = finite(rounded[i]);
    a_lost[i] = round_to_tf32(lost(a[i]));
  }
  if (!tf32) {
    multiply_add(product, a_lost, finite(round_to_tf32(b0)), finite(round_to_tf32(b1)));
    multiply_add(product, a_finite, round_to_tf32(lost(b0)), round_to_tf32(lost(b1)));
  }
  multiply_add(product, rounded, round_to_tf32(b0), round_to_tf32(b1));
  add_to(sums, product);
  return sums;
}

/// The arithmetic of a kernel. A `Fast` one rounds each operand once, as it reads it.
template <bool Fast>
struct Arithmetic {
  bool tf32;

  __device__ __forceinline__ static float operand(float value) { return Fast ? round_to_tf32(value) : value; }

  __device__ __forceinline__ void add_product(Four& sums, const Four& a, float b0, float b1) const {
    if constexpr (Fast) {
      multiply_add(sums, a, b0, b1);
    } else {
      sums = plus_product(sums, a, b0, b1, tf32);
    }
  }
};

}  // namespace kiln::detail::conv::mma
