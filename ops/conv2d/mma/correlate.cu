// The forward pass, and the input gradient as a correlation with the mirrored filter.
//
// A block is one team. Each warp keeps 16 output by 32 input channels of the filter in registers, and walks down the
// team's run. A row that it reads from shared memory serves all three rows of the filter, and so three rows of output:
// 6 loads feed 36 products. `Splits` warps share the input channels of the same outputs. Finished rows pass through
// shared memory, where those warps' sums meet, and leave during the next step.
#include "conv2d/mma/mma.cuh"

namespace kiln::detail::conv::mma {
namespace {

/// The steps whose rows a team holds in shared memory: one in use, and the rest on their way.
constexpr int stages = 4;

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
  const float *images, *bias, *relu_output;
  float* result;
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
template <int Splits, bool Gated>
struct SharedMemory {
  static constexpr int inputs = Splits * warp_inputs, outputs = team_warps / Splits * warp_outputs;
  static constexpr int in_pitch = inputs + quad_floats, gates = stage_pixels * in_pitch;
  static constexpr int gate_pitch = outputs | quad_floats, stage = gates + (Gated ? stage_pixels * gate_pitch : 0);
  static constexpr int out_pitch = team_warps * warp_outputs + 4, finished = step_rows * strip_width * out_pitch;
  static constexpr size_t bytes = (stages * stage + 2 * finished) * sizeof(float);
};

/// A thread's part in writing the rows that leave during a step.
template <int Splits, bool Gated>
class Writer {
  using L = SharedMemory<Splits, Gated>;

 public:
  __device__ __forceinline__ Writer(const StripProblem& p, int step)
      : p_(p), place_(threadIdx.x), channel_(blockIdx.y * L::outputs + place_.channel) {
    const int row = (step - 1) * step_rows + place_.row - halo;
    pixel_ = p.strips.find(p.out, blockIdx.x * p.strips.own_rows() + max(row, 0), place_.column,
                           place_.has_pixel() & (row >= 0) & (step <= p.strips.steps));
  }

  /// Starts to copy the relu's output at these places into the step's stage.
  __device__ __forceinline__ void stage_gates(float* stage) const {
    stage_pixel<L::outputs>(stage + gates(), p_.relu_output, pixel_, channel_, p_.out.channels);
  }

  __device__ __forceinline__ void write(const float* finished, const float* stage) const {
    const float* from = finished + (place_.has_pixel() ? place_.pixel : 0) * L::out_pitch + place_.channel;
#pragma unroll
    for (int i = 0; i < L::outputs; i += quad_floats) {
      Four sums = cuda::load<4>(from + i);
#pragma unroll
      for (int split = 1; split < Splits; ++split) add_to(sums, cuda::load<4>(from + split * L::outputs + i));
      if constexpr (Gated) {
        const Four gate = cuda::load<4>(stage + gates() + i);
#pragma unroll
        for (int k = 0; k < 4; ++k) sums[k] = gate[k] <= 0 ? 0 : sums[k];
      }
      store_if(pixel_.exists & (channel_ + i < p_.out.channels), p_.result + pixel_.offset + channel_ + i, sums);
    }
  }

 private:
  __device__ __forceinline__ int gates() const { return L::gates + place_.pixel * L::gate_pitch + place_.channel; }

  const StripProblem& p_;
  QuadPlace<strip_width> place_;
  int channel_;
  Pixel pixel_;
};

/// A `Fast` kernel has a filter of the full size, and TF32. A `Gated` one applies a relu's gradient.
template <int Splits, bool Fast, bool Gated>
__global__ void __launch_bounds__(team_threads, teams_per_multiprocessor) correlate_strips(const StripProblem p) {
  using L = SharedMemory<Splits, Gated>;
  extern __shared__ Four shared[];
  float* const ring = reinterpret_cast<float*>(shared);
  const auto staged = [&](unsigned step) { return ring + step % stages * L::stage; };
  const auto finished = [&](int step) { return ring + stages * L::stage + (step & 1) * L::finished; };
  const int warp = threadIdx.x / cuda::warp_size, g = threadIdx.x % cuda::warp_size / quad, t = threadIdx.x % quad;
  const int output = blockIdx.y * L::outputs + warp * warp_outputs % L::outputs + 2 * g;
  const int split = warp * warp_outputs / L::outputs, input = split * warp_inputs + 4 * t;
  const Arithmetic<Fast> arithmetic{p.tf32};

  const QuadPlace<staged_width> place(threadIdx.x);
  const auto stage = [&](unsigned step) {
    const unsigned row = blockIdx.x * p.strips.own_rows() + step * step_rows + place.row;
    const Pixel pixel = p.strips.find(p.in, row, place.column, place.has_pixel() & (step < p.strips.steps));
    float* const to = staged(step) + place.pixel * L::in_pitch + place.channel;
    stage_pixel<L::inputs>(to, p.images, pixel, place.channel, p.in.channels);
    if constexpr (Gated) Writer<Splits, Gated>(p, step).stage_gates(staged(step));
    end_copy_group();
  };

  const auto write = [&](unsigned step) { Writer<Splits, Gated>(p, step).write(finished(step + 1), staged(step)); };

  cuda::wait_for_earlier_kernels();
  stage(0);
  Taps taps;
  if (Fast && !Gated && p.filter.neighbours == Neighbours::inputs) {
    load_taps<Neighbours::inputs, Fast>(taps, p, output, input);
  } else if (Fast && p.filter.neighbours == Neighbours::outputs) {
    load_taps<Neighbours::outputs, Fast>(taps, p, output, input);
  } else {
    load_taps<Neighbours::neither, Fast>(taps, p, output, input);
  }
  for (int step = 1; step < stages - 1; ++step) stage(step);
  const bool has_bias = p.bias != nullptr && split == 0 && output < p.out.channels;
  const float bias[] = {has_bias ? p.bias[output] : 0, has_bias ? p.bias[output + 1] : 0};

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
      if (row == 1) write(step);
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
  write(p.strips.steps);
}

Filter filter_of(const Tensor& weight, bool mirrored) {
  const auto stride = [&](int dim) { return weight.size(dim) > 1 ? static_cast<int>(weight.strides()[dim]) : 0; };
  const int rows = static_cast<int>(weight.size(2)), columns = static_cast<int>(weight.size(3));
  Filter f{weight.data<float>(), rows, columns, stride(0), stride(1), stride(2), stride(3), Neighbours::neither};
  if (is_channels_last(weight) && is_aligned(weight, sizeof(Four)))
    f.neighbours = mirrored ? Neighbours::outputs : Neighbours::inputs;
  if (!mirrored) return f;
  const float* const last = f.data + (rows - 1) * stride(2) + (columns - 1) * stride(3);
  return {last, rows, columns, stride(1), stride(0), -stride(2), -stride(3), f.neighbours};
}

template <int Splits, bool Fast, bool Gated>
void launch(const Call& call, const TallImage& c) {
  const bool is_forward = pass_of(call) == ConvPass::forward;
  const int64_t tiles = ceil_div(c.out_channels, SharedMemory<Splits, Gated>::outputs);
  const Runs runs(c, std::max<int64_t>(cuda::multiprocessors(call) * teams_per_multiprocessor / tiles, 1));
  const float* const third = call.in<float>(2);
  const StripProblem problem{.strips = {c, runs},
                             .in = Plane::input(c),
                             .out = Plane::output(c),
                             .filter = filter_of(call.input(1), !is_forward),
                             .images = call.in<float>(0),
                             .bias = is_forward ? third : nullptr,
                             .relu_output = is_forward ? nullptr : third,
                             .result = call.out<float>(),
                             .tf32 = allow_tf32()};
  const dim3 blocks(static_cast<unsigned>(runs.teams), static_cast<unsigned>(tiles));
  cuda::launch_early(call, correlate_strips<Splits, Fast, Gated>,
                     {blocks, team_threads, SharedMemory<Splits, Gated>::bytes}, problem);
}

template <bool Gated>
void choose_and_launch(const Call& call, const TallImage& c) {
  if (!allow_tf32() || c.rows.taps < filter_side || c.columns.taps < filter_side)
    return launch<team_warps, false, Gated>(call, c);
  if (c.in_channels <= warp_inputs) return launch<1, true, Gated>(call, c);
  if (c.in_channels <= 2 * warp_inputs) return launch<2, true, Gated>(call, c);
  launch<team_warps, true, Gated>(call, c);
}

}  // namespace

void correlate(const Call& call) {
  const bool is_gated = pass_of(call) == ConvPass::input_grad && call.has_input(2);
  (is_gated ? choose_and_launch<true> : choose_and_launch<false>)(call, TallImage(call));
}

}  // namespace kiln::detail::conv::mma
