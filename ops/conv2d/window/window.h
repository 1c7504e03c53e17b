#pragma once

#include "conv2d/estimate/work.h"
#include "conv2d/window/tiling.cuh"
#include "kiln/detail/epilogue.h"

// The launches of the kernels that tiling.cuh describes.
namespace kiln::detail::conv::window {

void launch(const Call& call, const CorrelationTiling& tiling);
void launch(const Call& call, const WeightGradTiling& tiling);
/// For `compile`, whose kernels have the tiling built in.
EpiloguePlan plan(const Call& call, const CorrelationTiling& tiling);
EpiloguePlan plan(const Call& call, const WeightGradTiling& tiling);
Work work_of(const Call& call, const CorrelationTiling& tiling);
Work work_of(const Call& call, const WeightGradTiling& tiling);
/// Whether the kernels were compiled for a GPU that has their instructions.
bool is_compiled(Device device);

}  // namespace kiln::detail::conv::window
