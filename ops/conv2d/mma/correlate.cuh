#pragma once

#include "conv2d/mma/mma.cuh"

// The forward pass, and the input gradient as a correlation with the mirrored filter.
//
// A block is one team. Each warp keeps 16 output by 32 input channels of the filter in registers, and walks down the
// team's run. A row that it reads from shared memory serves all three rows of the filter, and so three rows of output:
// 6 loads feed 36 products. `Splits` warps share the input channels of the same outputs. Finished rows pass through
// shared memory, where those warps' sums meet, and leave during the next step.
namespace kiln::detail::conv::mma {

/// The steps whose rows a team holds in shared memory: one in use, and the rest on their way.
inline constexpr int stages = 4;

/// Which channels of the filter are neighbours in memory, and aligned for wide loads.
enum class Neighbours : uint8_t { inputs, outputs, neither };

struct Filter {
  const float* data;
  int rows, columns;
  int output_stride, input_stride, row_stride, column_stride;
  Neighbours neighbours;
};

struct StripProblem {
  Strips strips;
  Plane in, out;
  Filter filter;
  const float *images, *bias;
  bool tf32;
};

/// A tap of a warp's filter. Lane 4g + t has outputs 2g and 2g + 1, and of each 16 inputs the four from 4t on, so that
/// one 16-byte load of a pixel feeds two products.
struct Tap {
  static constexpr int products = warp_inputs / 8;
  Four a[products];

  /// The weight from the lane's input i, of 8, to its output o, of 2.
  __device__ __forceinline__ float& at(int o, int i) { return a[i / 2][i % 2 * 2 + o]; }
  __device__ __forceinline__ static int channel_of(int i) { return i / 4 * quad_floats + i % 4; }
};

using Taps = Tap[filter_side][filter_side];

/// Channel 0 stands in for those past the last: such inputs are zeros, and such outputs are not written.
template <Neighbours Wide, bool Fast>
__device__ __forceinline__ void load_taps(Taps& taps, const StripProblem& p, int output, int input) {
  constexpr int along_inputs = Wide == Neighbours::inputs ? 4 : 1, along_outputs = Wide == Neighbours::outputs ? 2 : 1;
  constexpr int width = along_inputs * along_outputs;
  const Filter& f = p.filter;
#pragma unroll
  for (int o = 0; o < 2; o += along_outputs) {
#pragma unroll
    for (int i = 0; i < 8; i += along_inputs) {
      const int channel = input + Tap::channel_of(i);
      const int first = ((output < p.out.channels ? output : 0) + o) * f.output_stride +
                        (channel < p.in.channels ? channel : 0) * f.input_stride;
#pragma unroll
      for (int tap = 0; tap < filter_side * filter_side; ++tap) {
        const int r = tap / filter_side, s = tap % filter_side;
        cuda::Pack<float, width> weights{};
        if (Fast || (r < f.rows && s < f.columns))
          weights = cuda::load<width>(f.data + (first + r * f.row_stride + s * f.column_stride));
#pragma unroll
        for (int k = 0; k < width; ++k)
          taps[r][s].at(o + k % along_outputs, i + k % along_inputs) = Arithmetic<Fast>::operand(weights[k]);
      }
    }
  }
}

/// A block's shared memory, in floats. The pitches keep the products' loads and stores free of bank conflicts.
template <int Splits>
struct SharedMemory {
  static constexpr int inputs = Splits * warp_inputs, outputs = team_warps / Splits * warp_outputs;
  static constexpr int in_pitch = inputs + quad_floats, stage = stage_pixels * in_pitch;
  static constexpr int out_pitch = team_warps * warp_outputs + 4, finished = step_rows * strip_width * out_pitch;
  static constexpr size_t bytes = (stages * stage + 2 * finished) * sizeof(float);
};

/// A thread's part in writing the rows that leave during a step. It is made a step before, and starts the epilogue's
/// loads.
template <int Splits, class Store>
struct Writer {
  using L = SharedMemory<Splits>;
  static constexpr int packs = L::outputs / quad_floats;

  unsigned first;
  int count;
  decltype(static_cast<const Store*>(nullptr)->template fetch<4>(0, 0)) fetched[packs];

  __device__ __forceinline__ Writer(const StripProblem& p, const Store& store, int step) {
    const QuadPlace<strip_width> place(threadIdx.x);
    const int row = (step - 1) * step_rows + place.row - halo, channel = blockIdx.y * L::outputs + place.channel;
    const Pixel pixel = p.strips.find(p.out, blockIdx.x * p.strips.own_rows() + math::max(row, 0), place.column,
                                      place.has_pixel() & (row >= 0) & (step <= p.strips.steps));
    first = pixel.offset + channel;
    count = pixel.exists ? p.out.channels - channel : 0;
#pragma unroll
    for (int i = 0; i < packs; ++i)
      fetched[i] = store.template fetch<4>(first + i * quad_floats, count - i * quad_floats);
  }

  __device__ __forceinline__ void write(const Store& store, const float* finished) const {
    const QuadPlace<strip_width> place(threadIdx.x);
    const float* from = finished + (place.has_pixel() ? place.pixel : 0) * L::out_pitch + place.channel;
#pragma unroll
    for (int i = 0; i < L::outputs; i += quad_floats) {
      Four sums = cuda::load<4>(from + i);
#pragma unroll
      for (int split = 1; split < Splits; ++split) add_to(sums, cuda::load<4>(from + split * L::outputs + i));
      store.finish(first + i, count - i, sums, fetched[i / quad_floats]);
    }
  }
};

/// A `Fast` kernel has a filter of the full size, and TF32.
template <int Splits, bool Fast, class Store>
__device__ __forceinline__ void correlate_strips(const StripProblem& p, const Store& store) {
  using L = SharedMemory<Splits>;
  extern __shared__ uint4 shared_words[];
  float* const ring = reinterpret_cast<float*>(shared_words);
  const auto staged = [&](unsigned step) { return ring + step % stages * L::stage; };
  const auto finished = [&](int step) { return ring + stages * L::stage + (step & 1) * L::finished; };
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / quad, t = threadIdx.x % quad;
  const int output = blockIdx.y * L::outputs + warp * warp_outputs % L::outputs + 2 * g;
  const int split = warp * warp_outputs / L::outputs, input = split * warp_inputs + 4 * t;
  const Arithmetic<Fast> arithmetic{p.tf32};

  const QuadPlace<staged_width> place(threadIdx.x);
  const auto stage = [&](unsigned step) {
    const unsigned row = blockIdx.x * p.strips.own_rows() + step * step_rows + place.row;
    const Pixel pixel = p.strips.find(p.in, row, place.column, place.has_pixel() & (step < p.strips.steps));
    float* const to = staged(step) + place.pixel * L::in_pitch + place.channel;
    stage_pixel<L::inputs>(to, p.images, pixel, place.channel, p.in.channels);
    end_copy_group();
  };

  cuda::wait_for_earlier_kernels();
  stage(0);
  Taps taps;
  if (Fast && p.filter.neighbours == Neighbours::inputs) {
    load_taps<Neighbours::inputs, Fast>(taps, p, output, input);
  } else if (Fast && p.filter.neighbours == Neighbours::outputs) {
    load_taps<Neighbours::outputs, Fast>(taps, p, output, input);
  } else {
    load_taps<Neighbours::neither, Fast>(taps, p, output, input);
  }
  for (int step = 1; step < stages - 1; ++step) stage(step);
  const bool has_bias = p.bias != nullptr && split == 0 && output < p.out.channels;
  const float bias[] = {has_bias ? p.bias[output] : 0, has_bias ? p.bias[output + 1] : 0};

  Writer<Splits, Store> writer(p, store, 0);
  Four sums[step_rows] = {};  // [i] is of the output row that begins at a step's row i
  for (unsigned step = 0; step < p.strips.steps; ++step) {
    wait_for_copy_groups<stages - 2>();
    __syncthreads();
    const float* const from = staged(step) + g * L::in_pitch + input;
    float* const to = finished(step) + 2 * t * L::out_pitch + warp * warp_outputs + 2 * g;
    Four done[step_rows];
#pragma unroll
    for (int row = 0; row < step_rows; ++row) {
      sums[row] = {bias[0], bias[0], bias[1], bias[1]};
#pragma unroll
      for (int load = 0; load < filter_side * 2; ++load) {
        const int s = load / 2, half = load % 2;
        const Four pixels = cuda::load<4>(from + (row * staged_width + s) * L::in_pitch + half * quad_floats);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const float b0 = arithmetic.operand(pixels[2 * k]), b1 = arithmetic.operand(pixels[2 * k + 1]);
#pragma unroll
          for (int r = filter_side - 1; r >= 0; --r) {
            if (Fast || (r < p.filter.rows && s < p.filter.columns))
              arithmetic.add_product(sums[(row + step_rows - r) % step_rows], taps[r][s].a[2 * half + k], b0, b1);
          }
        }
      }
      done[row] = sums[(row + 1) % step_rows];
      if (row == 0) stage(step + stages - 1);
      if (row != 1) continue;
      writer.write(store, finished(step + 1));
      writer = Writer<Splits, Store>(p, store, step + 1);
    }
#pragma unroll
    for (int row = 0; row < step_rows; ++row) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        cuda::store(to + (row * strip_width + i) * L::out_pitch, cuda::Pack<float, 2>{done[row][i], done[row][i + 2]});
    }
  }
  wait_for_copy_groups<0>();
  __syncthreads();
  writer.write(store, finished(p.strips.steps + 1));
}

}  // namespace kiln::detail::conv::mma
