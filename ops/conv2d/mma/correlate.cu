#include "conv2d/mma/correlate.cuh"
#include "conv2d/mma/strips.h"
#include "kiln/detail/stores.cuh"

namespace kiln::detail::conv::mma {
namespace {

template <int Splits, bool Fast>
__global__ void __launch_bounds__(team_threads, teams_per_multiprocessor)
    correlate_kernel(const __grid_constant__ StripProblem p, float* result) {
  correlate_strips<Splits, Fast>(p, PlainStore<float>{result, true});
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

/// Calls `body.operator()<Splits, Fast>()` with the kernel for a call.
template <class Body>
auto with_kernel(const TallImage& c, const Body& body) {
  if (!allow_tf32() || c.rows.taps < filter_side || c.columns.taps < filter_side)
    return body.template operator()<team_warps, false>();
  if (c.in_channels <= warp_inputs) return body.template operator()<1, true>();
  if (c.in_channels <= 2 * warp_inputs) return body.template operator()<2, true>();
  return body.template operator()<team_warps, true>();
}

template <int Splits>
std::pair<BlockGrid, StripProblem> launch_of(const Call& call) {
  const TallImage c(call);
  const int64_t tiles = ceil_div(c.out_channels, SharedMemory<Splits>::outputs);
  const Runs runs(c, std::max<int64_t>(cuda::multiprocessors(call) * teams_per_multiprocessor / tiles, 1));
  const StripProblem problem{.strips = strips_of(c, runs),
                             .in = c.input(),
                             .out = c.output(),
                             .filter = filter_of(call.input(1), pass_of(call) != ConvPass::forward),
                             .images = call.in<float>(0),
                             .bias = call.in<float>(2),
                             .tf32 = allow_tf32()};
  return {{narrow<unsigned>(runs.teams), narrow<unsigned>(tiles), SharedMemory<Splits>::bytes}, problem};
}

}  // namespace

void correlate(const Call& call) {
  with_kernel(TallImage(call), [&]<int Splits, bool Fast>() {
    const auto [grid, problem] = launch_of<Splits>(call);
    cuda::launch_early(call, correlate_kernel<Splits, Fast>, {{grid.x, grid.y}, team_threads, grid.shared_bytes},
                       problem, call.out<float>());
  });
}

EpiloguePlan plan_correlation(const Call& call) {
  return with_kernel(TallImage(call), [&]<int Splits, bool Fast>() -> EpiloguePlan {
    const auto run = [](const Call& launched, const Epilogue& epilogue) {
      const auto [grid, problem] = launch_of<Splits>(launched);
      epilogue.launch(0, grid, &problem);
    };
    return {.name = "mma",
            .run = run,
            .header = "conv2d/mma/correlate.cuh",
            .bodies = {{concat("conv::mma::correlate_strips<", Splits, Fast ? ", true>" : ", false>"),
                        "conv::mma::StripProblem", team_threads, teams_per_multiprocessor}},
            .width = 4};
  });
}

}  // namespace kiln::detail::conv::mma
