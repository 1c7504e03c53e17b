#include "harness/registry.h"

#include <algorithm>
#include <string>
#include <utility>

#include "kiln/kernel/layout.h"
#include "kiln/kernel_choice.h"
#include "simulator/simulator.h"

namespace lesson {
namespace {

using kiln::Tensor;

/// Below every kernel of kiln's, so that a step runs only when it is forced or the op has no other.
constexpr int step_priority = -1000;

struct Registry {
  std::vector<Step> steps;
  Build build = {true, false};
  bool has_declined = false;
  std::string fault;
  unsigned launches = 0;
};

Registry& registry() {
  static Registry registry;
  return registry;
}

bool accepts(const Step& step, const Call& call) {
  for (const kiln::TensorList* list : {&call.inputs(), &call.outputs()}) {
    for (const Tensor& tensor : *list) {
      if (tensor.defined() && is_floating(tensor.dtype()))
        return tensor.dtype() == step.dtype && (step.accepts == nullptr || step.accepts(call));
    }
  }
  return false;
}

simulator::Buffer buffer_of(const Tensor& tensor, std::string name) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor.rank(); ++dim) elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {std::move(name), tensor.raw_data(), tensor.numel() == 0 ? 0 : elements * size_of(tensor.dtype())};
}

void simulate(const Step& step, const Call& call) {
  std::vector<simulator::Buffer> buffers = {{"the scratch memory", call.scratch(), call.scratch_bytes()}};
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (!call.has_input(i)) continue;
    buffers.push_back(buffer_of(call.input(i), "input " + std::to_string(i)));
    buffers.back().finds_races = call.writes(i);  // check_op reports any other input that is written
  }
  for (size_t i = 0; i < call.outputs().size(); ++i)
    buffers.push_back(buffer_of(call.output(i), "output " + std::to_string(i)));
  const unsigned order = simulation().block_order.value_or(step.repeatable ? registry().launches++ : 0);
  simulator::configure({std::move(buffers), simulation().counts, order});
  if (simulation().counts != nullptr) simulation().counts->scratch_bytes = static_cast<int64_t>(call.scratch_bytes());
  try {
    step.run(call);
  } catch (const simulator::Fault& fault) {
    if (registry().fault.empty()) registry().fault = fault.what();
    throw kiln::Error(fault.what());
  }
}

kiln::Kernel kernel_of(const Step& step, bool is_simulated) {
  kiln::Kernel kernel = {.name = step.name, .priority = step_priority, .strided = step.strided};
  kernel.accepts = [step](const Call& call) {
    registry().has_declined = !accepts(step, call);
    return !registry().has_declined;
  };
  kernel.scratch = step.scratch;
  if (is_simulated) {
    kernel.run = [step](const Call& call) { simulate(step, call); };
  } else {
    kernel.device = kiln::DeviceType::cuda;
    kernel.run = step.run;
  }
  return kernel;
}

}  // namespace

Steps::Steps(std::initializer_list<Step> steps, Build build) {
  registry().build = build;
  for (const Step& step : steps) {
    registry().steps.push_back(step);
    if (step.run != nullptr) kiln::add_kernel(step.op, kernel_of(step, build.is_simulated));
  }
}

bool aligned_to_16(const Call& call) {
  const auto is_aligned = [](const Tensor& tensor) { return !tensor.defined() || kiln::is_aligned(tensor, 16); };
  return std::ranges::all_of(call.inputs(), is_aligned) && std::ranges::all_of(call.outputs(), is_aligned);
}

const std::vector<Step>& all_steps() { return registry().steps; }

Build build() { return registry().build; }

kiln::Device device() { return build().is_simulated ? kiln::Device::cpu() : kiln::Device::cuda(); }

Simulation& simulation() {
  static Simulation simulation;
  return simulation;
}

std::optional<Tensor> run_step(const Step& step, const kiln::Sample& sample) {
  const kiln::ForceKernel force(step.op, step.name);
  registry().has_declined = false;
  try {
    return kiln::find_op(step.op).call(sample.inputs, sample.attrs).at(0);
  } catch (const kiln::Error&) {
    if (registry().has_declined) return {};
    throw;
  }
}

std::string take_fault() { return std::exchange(registry().fault, {}); }

}  // namespace lesson
