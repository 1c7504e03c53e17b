#include "region.h"

#include "kiln/detail/dispatch.h"
#include "kiln/detail/registry.h"

namespace kiln::detail {
namespace {

struct RegionAttrs {
  Region* region;
};

void infer_region(Call& call) {
  const std::vector<bool>& is_written = region_of(call)->is_written;
  for (size_t i = 0; i < is_written.size(); ++i) {
    if (is_written[i]) call.will_write(i);
  }
}

Cost region_cost(const Call& call) { return {region_of(call)->bytes_moved(), 2 * region_of(call)->multiply_adds()}; }

// Like "fused", it is not registered.
const Op& region_op() {
  static const Op* const instance = [] {
    std::unique_ptr<Op> op = OpAccess::make();
    OpAccess::record(*op) = {.name = "fused_rows", .infer = infer_region, .cost = region_cost};
    std::list<Kernel>& kernels = OpAccess::kernels(*op);
    kernels.push_back({.name = "tiles", .strided = true, .run = run_region_on_cpu});
#ifdef KILN_WITH_CUDA
    kernels.push_back(
        {.name = "nvrtc", .device = DeviceType::cuda, .strided = true, .run = run_region_on_cuda, .may_overlap = true});
#endif
    return op.release();
  }();
  return *instance;
}

}  // namespace

double Region::bytes_moved() const {
  double bytes = 0;
  for (const Step& step : steps) {
    if ((step.kind == Step::Kind::load || step.kind == Step::Kind::store) && step.has_rows)
      bytes += static_cast<double>(rows * step.width * size_of(step.node.dtype));
  }
  return bytes;
}

double Region::multiply_adds() const {
  double count = 0;
  for (const Step& step : steps) {
    if (step.kind == Step::Kind::product || step.kind == Step::Kind::outer)
      count += static_cast<double>(rows * operand(step, 0).width * step.width);
  }
  return count;
}

void call_region(Region& region, TensorList inputs) { region_op().call(std::move(inputs), RegionAttrs{&region}); }

#ifndef KILN_WITH_CUDA
RegionKernels::RegionKernels(const std::vector<Call>& /*calls*/) {}
std::string RegionKernels::load() { return {}; }  // NOLINT(readability-convert-member-functions-to-static)
#endif

Region* region_of(const Call& call) { return &call.op() == &region_op() ? call.attrs<RegionAttrs>().region : nullptr; }

}  // namespace kiln::detail
