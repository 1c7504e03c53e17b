#include "conv2d/common/add_parts.h"

#include "conv2d/common/add_parts.cuh"
#include "conv2d/common/tiles.cuh"
#include "kiln/detail/functor_source.h"
#include "kiln/detail/stores.cuh"

namespace kiln::detail::conv {
namespace {

/// The threads that share a sum: as many as there are parts, or as a GPU holds for all the sums at once.
int strands_for(int64_t sums, int parts) {
  int strands = 64;
  while (strands > 1 && (strands >= 2 * parts || sums * strands > 1 << 18)) strands /= 2;
  return strands;
}

Parts parts_of(const Call& call, int count, PartOrder order) {
  const Tensor& dweight = call.output();
  const int64_t sums = dweight.numel() + (order == PartOrder::by_tap_then_bias ? dweight.size(0) : 0);
  const int strands = strands_for(sums, count);
  const auto n = narrow<unsigned>;
  return {.first = call.scratch(),
          .dbias = call.outputs().size() > 1 ? call.output(1).raw_data() : nullptr,
          .count = count,
          .strands = strands,
          .sums_together = adding_threads / strands,
          .sums = n(sums),
          .weights = n(dweight.numel()),
          .lie_as_output = order == PartOrder::as_output,
          .by_filters = cuda::Divider(dweight.size(0)),
          .taps = Grid(dweight.size(2), dweight.size(3)),
          .filter_step = n(dweight.stride(0)),
          .channel_step = n(dweight.stride(1)),
          .row_step = n(dweight.stride(2)),
          .column_step = n(dweight.stride(3))};
}

template <class T>
__global__ void __launch_bounds__(adding_threads) add_parts_kernel(const __grid_constant__ Parts parts, T* dweight) {
  add_up_parts<T, Compute<T>, T>(parts, PlainStore<T>{dweight, true});
}

}  // namespace

void add_parts(const Call& call, int count, PartOrder order) {
  const Parts parts = parts_of(call, count, order);
  with_floating(call.output().dtype(), [&]<class T>() {
    cuda::launch_early(call, add_parts_kernel<T>, {cuda::blocks_for(parts.sums, parts.sums_together), adding_threads},
                       parts, call.out<T>());
  });
}

size_t bytes_with_bias(const Call& call, int count) {
  const ConvGeometry g = geometry_of(call);
  return count * (g.patch_size() + 1) * g.out_channels * sizeof(float);
}

EpiloguePlan plan_adding_parts(const Call& call, std::string name, int count,
                               const std::function<void(const Call&, const Epilogue&)>& fill_parts) {
  const auto run = [=](const Call& launched, const Epilogue& epilogue) {
    fill_parts(launched, epilogue);
    const Parts parts = parts_of(launched, count, PartOrder::by_tap_then_bias);
    epilogue.launch(0, {cuda::blocks_for(parts.sums, parts.sums_together)}, &parts);
  };
  const std::string function = concat("conv::add_up_parts<", type_in_source(call.output().dtype()), ", float, ",
                                      type_in_source(call.outputs().back().dtype()), '>');
  return {.name = std::move(name),
          .run = run,
          .scratch = bytes_with_bias(call, count),
          .header = "conv2d/common/add_parts.cuh",
          .bodies = {{function, "conv::Parts", adding_threads}}};
}

}  // namespace kiln::detail::conv
