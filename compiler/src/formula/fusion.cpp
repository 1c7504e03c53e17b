#include "fusion.h"

#include <algorithm>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/registry.h"
#include "kiln/error.h"

namespace kiln::detail {
namespace {

void infer_fused(Call& call) {
  size_t index = 0;
  for (const Formula& formula : call.attrs<FusedAttrs>().fusion->formulas) {
    index += std::ranges::count_if(formula.nodes, &Formula::Node::has_input);
    for (size_t i = 0; i < formula.stores.size(); ++i) call.will_write(index++);
  }
}

Cost fused_cost(const Call& call) {
  Cost cost;
  for (const Tensor& input : call.inputs()) cost.bytes += input.defined() ? static_cast<double>(input.nbytes()) : 0;
  for (const Formula& formula : call.attrs<FusedAttrs>().fusion->formulas) {
    const auto computes = [](const Formula::Node& node) { return node.kind != Formula::Node::Kind::load; };
    cost.operations += static_cast<double>(formula.count() * std::ranges::count_if(formula.nodes, computes));
  }
  return cost;
}

const Op& fused_op() {
  static const Op& op =
      generated_op({.name = "fused", .infer = infer_fused, .cost = fused_cost}, "blocks", run_fused_on_cpu);
  return op;
}

}  // namespace

const Op& generated_op(OpRecord record, const char* cpu_kernel, void (*run_on_cpu)(const Call&)) {
  std::unique_ptr<Op> op = OpAccess::make();
  OpAccess::record(*op) = std::move(record);
  std::list<Kernel>& kernels = OpAccess::kernels(*op);
  kernels.push_back({.name = cpu_kernel, .strided = true, .run = run_on_cpu});
#ifdef KILN_WITH_CUDA
  kernels.push_back(
      {.name = "nvrtc", .device = DeviceType::cuda, .strided = true, .run = run_generated, .may_overlap = true});
#endif
  return *op.release();
}

TensorList inputs_of(const Fusion& fusion) {
  TensorList inputs;
  for (const Formula& formula : fusion.formulas) {
    for (const Formula::Node& node : formula.nodes) {
      if (node.kind == Formula::Node::Kind::load) inputs.push_back(formula.view_of(node.array));
      if (node.kind == Formula::Node::Kind::dropout) inputs.push_back(node.array.tensor);
    }
    for (const Formula::Store& store : formula.stores)  // a buffer of parts is written whole
      inputs.push_back(store.part_stride != 0 ? store.array.tensor : formula.view_of(store.array));
  }
  return inputs;
}

void call_fused(const Fusion& fusion) { fused_op().call(inputs_of(fusion), FusedAttrs{&fusion}); }

const Fusion* fusion_of(const Call& call) {
  const bool is_fused = CallAccess::take_apart(CallAccess::attrs(call)).first == &typeid(FusedAttrs);
  return is_fused ? call.attrs<FusedAttrs>().fusion : nullptr;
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
