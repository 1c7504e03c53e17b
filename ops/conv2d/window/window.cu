#include "conv2d/window/window.h"

#include "conv2d/common/add_parts.h"
#include "conv2d/common/tiles.cuh"
#include "conv2d/window/correlate.cuh"
#include "conv2d/window/weight_grad.cuh"
#include "kiln/detail/functor_source.h"
#include "kiln/detail/stores.cuh"
#include "kiln/kernel/cuda.cuh"

namespace kiln::detail::conv::window {
namespace {

/// The blocks that a multiprocessor's registers hold.
constexpr int resident_blocks(int squares) { return squares > 4 ? 3 : 4; }
constexpr int resident_parts = resident_blocks(2 * warp_strips);

template <class T, int Down, int Across>
__global__ void __launch_bounds__(threads, resident_blocks(Down* Across))
    correlate_kernel(const __grid_constant__ CorrelationTiling tiling, const Addresses addresses, T* out) {
  correlate_tile<T, Down, Across, 0>(tiling, addresses, PlainStore<T>{out, true});
}

template <class T>
__global__ void __launch_bounds__(threads, resident_parts)
    weight_grad_kernel(const __grid_constant__ WeightGradTiling tiling, const Addresses addresses) {
  sum_part<T>(tiling, addresses);
}

__global__ void do_nothing() {}

template <class T, size_t... I>
auto kernel_for(int warp_tile, std::index_sequence<I...> /*all*/) {
  return std::array{correlate_kernel<T, warp_tiles[I].pixels, warp_tiles[I].channels>...}[warp_tile];
}

Addresses addresses_of(const Call& call) {
  return {call.has_input(0) ? call.input(0).raw_data() : nullptr, call.input(1).raw_data(),
          call.has_input(2)                        ? call.input(2).raw_data()
          : pass_of(call) == ConvPass::weight_grad ? call.scratch()
                                                   : nullptr};
}

cuda::LaunchShape shape_of(const Tiling& tiling) {
  return {narrow<unsigned>(tiling.blocks), threads, narrow<size_t>(tiling.shared_bytes)};
}

/// Queues a plan's body.
auto launcher(size_t body, const Tiling& tiling) {
  return [body, shape = shape_of(tiling)](const Call& launched, const Epilogue& epilogue) {
    const Addresses addresses = addresses_of(launched);
    epilogue.launch(body, {shape.blocks.x, 1, shape.shared_bytes}, &addresses);
  };
}

template <class Whole>
std::string in_words(const Whole& tiling) {
  static_assert(alignof(Whole) == alignof(int));
  std::string text;
  for (const int word : bit_cast<std::array<int, sizeof tiling / sizeof(int)>>(tiling)) text += concat(", ", word);
  return text;
}

/// Whether the windows hold each row or column of the input, and none of them twice.
bool covers_input(const TiledAxis& axis) {
  const int reached = axis.origin + ((axis.tiles.size - 1) * axis.tile.size + axis.period.size) * axis.stride;
  return axis.slots.size == axis.period.size * axis.stride && (!axis.has_band_for_each_tap || axis.dilation == 1) &&
         axis.origin <= 0 && reached >= axis.in;
}

/// A load's arithmetic is slower here than in a launch of its own, and is repeated where windows overlap. So on an H100
/// it pays if all of it takes about as long as starting a launch, or if it is one operation, such as a cast.
bool load_pays(const CorrelationTiling& t, const LoadWork& work, int multiprocessors) {
  constexpr int most_operations = 32, of_a_store = 4, operations_in_a_launch = 120'000;
  const auto overlap = [](const TiledAxis& axis) { return 1.0 * axis.slots.size / axis.tile.size / axis.stride; };
  if (t.is_folded() || t.shifts_sums || overlap(t.rows) * overlap(t.columns) > 2 || work.operations > most_operations)
    return false;
  if (work.stores && !(covers_input(t.rows) && covers_input(t.columns))) return false;
  const int operations = (work.operations + (work.stores ? of_a_store : 0)) * t.channel_blocks.size;
  const double elements = 1.0 * t.batch * t.groups * t.in_channels * t.rows.in * t.columns.in;
  return operations <= 1 || (t.chunks.size == 1 && elements * operations / multiprocessors <= operations_in_a_launch);
}

}  // namespace

void launch(const Call& call, const CorrelationTiling& tiling) {
  with_f32_sums(call.output().dtype(), [&]<class T>() {
    const auto kernel = kernel_for<T>(tiling.warp_tile, std::make_index_sequence<std::size(warp_tiles)>());
    cuda::launch_early(call, kernel, shape_of(tiling), tiling, addresses_of(call), call.out<T>());
  });
}

void launch(const Call& call, const WeightGradTiling& tiling) {
  with_f32_sums(call.output().dtype(), [&]<class T>() {
    cuda::launch_early(call, weight_grad_kernel<T>, shape_of(tiling), tiling, addresses_of(call));
  });
  add_parts(call, tiling.parts, PartOrder::by_tap_then_bias);
}

EpiloguePlan plan(const Call& call, const CorrelationTiling& tiling) {
  const DType dtype = call.output().dtype();
  const auto [down, across] = warp_tiles[tiling.warp_tile];
  const int pack = narrow(16 / size_of(dtype)), width = tiling.out.is_packed ? pack : 1;
  // An input's gradient loses by a load, since the weight's would have to wait for it.
  const auto takes_load = [tiling, is_forward = pass_of(call) == ConvPass::forward,
                           count = cuda::multiprocessors(call)](const LoadWork& work) {
    return is_forward && load_pays(tiling, work, count);
  };
  const std::string function = concat("conv::window::correlate_constant<", type_in_source(dtype), ", ", down, ", ",
                                      across, ", ", width, in_words(tiling), '>');
  return {.name = "window",
          .run = launcher(0, tiling),
          .header = "conv2d/window/correlate.cuh",
          .bodies = {{function, "conv::window::Addresses", threads, resident_blocks(down * across)}},
          .width = width,
          .takes_load = takes_load,
          .load_width = tiling.in.is_packed ? pack : 1};
}

EpiloguePlan plan(const Call& call, const WeightGradTiling& tiling) {
  EpiloguePlan both = plan_adding_parts(call, "window", tiling.parts, launcher(1, tiling));
  both.header = "conv2d/window/weight_grad.cuh";
  both.bodies.push_back(
      {concat("conv::window::sum_part_constant<", type_in_source(call.output().dtype()), in_words(tiling), '>'),
       "conv::window::Addresses", threads, resident_parts});
  return both;
}

bool is_compiled(Device device) { return compiled_for(do_nothing, device) >= 80; }

}  // namespace kiln::detail::conv::window
