#include "fusion.h"

#include <algorithm>

#include "kiln/detail/registry.h"
#include "kiln/error.h"

namespace kiln::detail {
namespace {

/// Calls `visit(tensor, is_written)` for each input of the op.
template <class Visit>
void for_each_input(const Fusion& fusion, const Visit& visit) {
  for (const Formula& formula : fusion.formulas) {
    for (const Formula::Node& node : formula.nodes) {
      if (node.kind != Formula::Node::Kind::functor) visit(node.array.tensor, false);
    }
    for (const Formula::Store& store : formula.stores) visit(store.array.tensor, true);
    if (formula.fold) visit(formula.fold->parts, true);
  }
}

void infer_fused(Call& call) {
  size_t index = 0;
  for_each_input(*call.attrs<FusedAttrs>().fusion, [&](const Tensor& /*tensor*/, bool is_written) {
    if (is_written) call.will_write(index);
    ++index;
  });
}

Cost fused_cost(const Call& call) {
  Cost cost;
  for (const Tensor& input : call.inputs()) cost.bytes += input.defined() ? static_cast<double>(input.nbytes()) : 0;
  for (const Formula& formula : call.attrs<FusedAttrs>().fusion->formulas) {
    const auto computes = [](const Formula::Node& node) { return node.kind != Formula::Node::Kind::load; };
    cost.operations += static_cast<double>(formula.count * std::ranges::count_if(formula.nodes, computes));
  }
  return cost;
}

// It is not registered: a formula fixes its tensors' dtypes and strides, so there are no samples for checks to vary.
const Op& fused_op() {
  static const Op* const instance = [] {
    std::unique_ptr<Op> op = OpAccess::make();
    OpAccess::record(*op) = {.name = "fused", .infer = infer_fused, .cost = fused_cost};
    std::list<Kernel>& kernels = OpAccess::kernels(*op);
    kernels.push_back({.name = "blocks", .strided = true, .run = run_fused_on_cpu});
#ifdef KILN_WITH_CUDA
    kernels.push_back(
        {.name = "nvrtc", .device = DeviceType::cuda, .strided = true, .run = run_fused_on_cuda, .may_overlap = true});
#endif
    return op.release();
  }();
  return *instance;
}

}  // namespace

void call_fused(const Fusion& fusion) {
  TensorList inputs;
  for_each_input(fusion, [&](const Tensor& tensor, bool /*is_written*/) { inputs.push_back(tensor); });
  fused_op().call(std::move(inputs), FusedAttrs{&fusion});
}

std::string KernelLoader::why_unavailable(Device device) const {
  return device.is_cuda() ? rtc::why_unavailable() : "";
}

#ifndef KILN_WITH_CUDA
std::vector<FusionFailure> KernelLoader::load(const std::vector<std::shared_ptr<Fusion>>& /*fusions*/) const {
  return {};
}
#endif

std::string KernelLoader::why_functor_fails(const Op& op) {
  try {
    rtc::compile(elementwise_source(*functor_of(op), DType::f32), 75);
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace kiln::detail
