#include "region.h"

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

const Op& region_op() {
  static const Op& op =
      generated_op({.name = "fused_rows", .infer = infer_region, .cost = region_cost}, "tiles", run_region_on_cpu);
  return op;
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
