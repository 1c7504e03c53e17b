// The weight gradient. A team sums 64 output by 32 input channels of it in registers, 16 by 32 in each warp, over its
// run. Each row of x meets three rows of dy: 8 loads feed 36 products. The two teams of a block add their sums, and a
// second launch adds the blocks' in a fixed order.
//
// Pixels of dy that belong to no image count as zeros, which make NaN of an x that is not finite. So the second launch
// takes a sum that comes out as NaN again, by the definition.
#include "conv2d/common/images.h"
#include "conv2d/mma/strips.h"
#include "kiln/kernel/cuda.cuh"

namespace kiln::detail::conv::mma {
namespace {

constexpr int teams = teams_per_multiprocessor;
/// The steps whose rows a team holds in shared memory. A block must stay within the 99 KB of the smaller GPUs.
constexpr int grad_stages = 3;
constexpr int tile_outputs = team_warps * warp_outputs;
constexpr int tap_packs = warp_inputs / 8, thread_packs = filter_side * filter_side * tap_packs;
constexpr int tile_packs = thread_packs * team_threads;

// Shared memory, in floats. The pitches keep the products' loads free of bank conflicts.
constexpr int x_pitch = warp_inputs + 8, x_floats = stage_pixels * x_pitch;
constexpr int dy_pitch = tile_outputs + 8, stage_floats = x_floats + stage_pixels * dy_pitch;
constexpr size_t shared_bytes = std::max(teams * grad_stages * stage_floats * sizeof(float), tile_packs * sizeof(Four));

struct GradProblem {
  Strips strips;
  Plane in, out;
  const float *x, *dy;
  Four* parts;  // [output tile, input tile, block, pack, thread of a team]
  bool tf32;
};

__device__ __forceinline__ void synchronize_team(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(team_threads) : "memory");
}

/// A product's terms are a row's 8 pixels, of which lane 4g + t has t and t + 4. It has outputs 2g and 2g + 1 of dy,
/// and input 4g + j of x in a tap's product j.
template <bool Fast>
__global__ void __launch_bounds__(teams* team_threads, 1) sum_strips(const GradProblem p) {
  extern __shared__ Four shared[];
  const int team = threadIdx.x / team_threads, thread = threadIdx.x % team_threads;
  const int warp = thread / cuda::warp_size, g = thread % cuda::warp_size / quad, t = thread % quad;
  float* const ring = reinterpret_cast<float*>(shared) + team * grad_stages * stage_floats;
  const Arithmetic<Fast> arithmetic{p.tf32};

  const QuadPlace<staged_width> of_x(thread);
  const QuadPlace<strip_width> of_dy(thread);
  const auto stage = [&](unsigned step) {
    const unsigned first = (blockIdx.x * teams + team) * p.strips.own_rows(), dy_row = step * step_rows + of_dy.row;
    const Pixel x = p.strips.find(p.in, first + step * step_rows + of_x.row, of_x.column,
                                  of_x.has_pixel() & (step < p.strips.steps));
    const Pixel dy =
        p.strips.find(p.out, first + dy_row, of_dy.column, of_dy.has_pixel() & (dy_row < p.strips.own_rows()));
    float* const to = ring + step % grad_stages * stage_floats + of_x.channel;
    stage_pixel<warp_inputs>(to + of_x.pixel * x_pitch, p.x, x, blockIdx.y * warp_inputs + of_x.channel, p.in.channels);
    stage_pixel<tile_outputs>(to + x_floats + of_dy.pixel * dy_pitch, p.dy, dy,
                              blockIdx.z * tile_outputs + of_dy.channel, p.out.channels);
    end_copy_group();
  };

  cuda::wait_for_earlier_kernels();
  for (int step = 0; step < grad_stages - 1; ++step) stage(step);

  Four sums[thread_packs] = {}, dy[step_rows] = {};
  for (unsigned step = 0; step < p.strips.steps; ++step) {
    wait_for_copy_groups<grad_stages - 2>();
    synchronize_team(team);
    const float* const staged = ring + step % grad_stages * stage_floats;
#pragma unroll
    for (int row = 0; row < step_rows; ++row) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair =
            cuda::load<2>(staged + x_floats + (row * strip_width + t + 4 * i) * dy_pitch + warp * warp_outputs + 2 * g);
        dy[row][2 * i] = arithmetic.operand(pair[0]);
        dy[row][2 * i + 1] = arithmetic.operand(pair[1]);
      }
#pragma unroll
      for (int s = 0; s < filter_side; ++s) {
        const float* const from = staged + (row * staged_width + t + s) * x_pitch + 4 * g;
        const Four left = cuda::load<4>(from), right = cuda::load<4>(from + 4 * x_pitch);
#pragma unroll
        for (int j = 0; j < tap_packs; ++j) {
          const float b0 = arithmetic.operand(left[j]), b1 = arithmetic.operand(right[j]);
#pragma unroll
          for (int r = 0; r < filter_side; ++r)
            arithmetic.add_product(sums[(r * filter_side + s) * tap_packs + j], dy[(row + step_rows - r) % step_rows],
                                   b0, b1);
        }
      }
      if (row == 0) stage(step + grad_stages - 1);
    }
  }

  // Each team finishes every other pack, and hands over the rest where the rings were.

  static_assert(teams == 2);
  float4* const handed = reinterpret_cast<float4*>(shared) + thread;
  wait_for_copy_groups<0>();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < thread_packs; ++i) {
    if (i % teams != team) handed[i * team_threads] = make_float4(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
  }
  __syncthreads();
  Four* const part = p.parts + size_t{(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x} * tile_packs;
#pragma unroll
  for (int i = 0; i < thread_packs; ++i) {
    if (i % teams == team) {
      const float4 other = handed[i * team_threads];
      add_to(sums[i], {other.x, other.y, other.z, other.w});
    }
    store_if(i % teams == team, part[i * team_threads + thread].values, sums[i]);
  }
}

/// One weight's gradient by one thread. That is slow, so it stops at the first row that makes it NaN.
__device__ __noinline__ float plain_sum(const Images<float> x, const Images<float> dy, const ConvGeometry g, int output,
                                        int input, int r, int s) {
  double sum = 0;
  for (int64_t line = 0; line < g.batch * g.out_height && !isnan(sum); ++line) {
    const int64_t image = line / g.out_height, row = line % g.out_height, y = row + r - g.pad_top;
    float of_row = 0;
    for (int64_t column = 0; column < g.out_width; ++column) {
      const int64_t place = column + s - g.pad_left;
      const bool is_inside = y >= 0 && y < g.in_height && place >= 0 && place < g.in_width;
      of_row += (is_inside ? *x.at(image, input, y, place) : 0.0F) * *dy.at(image, output, row, column);
    }
    sum += of_row;
  }
  return static_cast<float>(sum);
}

// A block of the second launch adds 8 packs of a tile, with its threads in 32 groups that share out the parts.
constexpr int added_packs = 8, adding_groups = 32;
// In a multiprocessor, so that the registers of `plain_sum` cost no second wave. Turing's hold only 1024 threads.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int resident_blocks = 4;
#else
constexpr int resident_blocks = 5;
#endif

__global__ void __launch_bounds__(added_packs* adding_groups, resident_blocks)
    add_tile_parts(const Four* parts, int count, const Images<float> x, const Images<float> dy,
                   const Images<float> weight, const ConvGeometry geometry) {
  __shared__ Four of_group[adding_groups][added_packs];
  const int group = threadIdx.x / added_packs, first = blockIdx.x * added_packs;
  const Four* const from =
      parts + size_t{blockIdx.z * gridDim.y + blockIdx.y} * count * tile_packs + first + threadIdx.x % added_packs;
  cuda::wait_for_earlier_kernels();
  constexpr int in_flight = 5;
  Four sums{};
  for (int part = group; part < count; part += in_flight * adding_groups) {
    Four terms[in_flight] = {};
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (part + i * adding_groups < count)
        terms[i] = cuda::load<4>(from[(part + i * adding_groups) * tile_packs].values);
    }
#pragma unroll
    for (const Four& term : terms) add_to(sums, term);
  }
  of_group[group][threadIdx.x % added_packs] = sums;
  __syncthreads();
  if (threadIdx.x >= added_packs * 4) return;

  const int own = threadIdx.x / 4, element = threadIdx.x % 4;
  float total = 0;
#pragma unroll
  for (int i = 0; i < adding_groups; ++i) total += of_group[i][own][element];
  const int pack = (first + own) / team_threads, thread = (first + own) % team_threads;
  const int output = blockIdx.z * tile_outputs + thread / quad * 2 + element / 2;
  const int input = blockIdx.y * warp_inputs + 4 * (thread % quad * 2 + element % 2) + pack % tap_packs;
  const int r = pack / tap_packs / filter_side, s = pack / tap_packs % filter_side;
  if (output < geometry.out_channels && input < geometry.in_channels && r < geometry.filter_height &&
      s < geometry.filter_width)
    *weight.at(output, input, r, s) = isnan(total) ? plain_sum(x, dy, geometry, output, input, r, s) : total;
}

struct GradTiles {
  TallImage c;
  unsigned input_tiles, output_tiles;
  Runs runs;
  unsigned parts;

  explicit GradTiles(const Call& call)
      : c(call),
        input_tiles(cuda::blocks_for(c.in_channels, warp_inputs)),
        output_tiles(cuda::blocks_for(c.out_channels, tile_outputs)),
        runs(c, teams * std::max(cuda::multiprocessors(call) / (input_tiles * output_tiles), 1U)),
        parts(cuda::blocks_for(runs.teams, teams)) {}
};

}  // namespace

size_t weight_grad_scratch(const Call& call) {
  const GradTiles plan(call);
  return sizeof(Four) * tile_packs * plan.parts * plan.input_tiles * plan.output_tiles;
}

void weight_grad(const Call& call) {
  const GradTiles plan(call);
  const GradProblem problem{.strips = strips_of(plan.c, plan.runs),
                            .in = plan.c.input(),
                            .out = plan.c.output(),
                            .x = call.in<float>(0),
                            .dy = call.in<float>(1),
                            .parts = call.scratch<Four>(),
                            .tf32 = allow_tf32()};
  const auto grid = [&](unsigned blocks) { return dim3(blocks, plan.input_tiles, plan.output_tiles); };
  cuda::launch_early(call, problem.tf32 ? sum_strips<true> : sum_strips<false>,
                     {grid(plan.parts), teams * team_threads, shared_bytes}, problem);
  cuda::launch_early(call, add_tile_parts, {grid(tile_packs / added_packs), added_packs * adding_groups}, problem.parts,
                     static_cast<int>(plan.parts), Images<float>(call.input(0)), Images<float>(call.input(1)),
                     Images<float>(call.output()), geometry_of(call));
}

}  // namespace kiln::detail::conv::mma
