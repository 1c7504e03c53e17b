#pragma once

#include "kiln/detail/fusion.h"

namespace kiln::detail {

struct FusedAttrs {
  const Fusion* fusion;
};

void run_fused_on_cpu(const Call& call);

// These exist only in a build with CUDA.

void run_fused_on_cuda(const Call& call);
std::vector<FusionFailure> load_on_cuda(const std::vector<std::shared_ptr<Fusion>>& fusions);

}  // namespace kiln::detail
