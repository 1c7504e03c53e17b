#include "epilogue.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "../passes/views.h"
#include "kiln/detail/registry.h"
#include "tiling.h"

namespace kiln::detail {
namespace {

const Fusion& hosted_fusion(const Call& call) { return *call.attrs<FusedAttrs>().fusion; }

/// The formula's inputs follow these.
size_t count_operands(const Host& host) { return host.call.inputs().size() + host.call.outputs().size(); }

class FormulaEpilogue final : public Epilogue {
 public:
  explicit FormulaEpilogue(const Call& fused) : fused_(fused) {}

  Finisher finisher() const override {
    const Fusion& fusion = hosted_fusion(fused_);
    if (fusion.formulas.front().stores.empty()) return [](int64_t /*first*/, int64_t /*count*/) {};
    return make_finisher(fusion.formulas.front(), fused_.inputs().data() + count_operands(*fusion.host));
  }

  void launch([[maybe_unused]] size_t body, [[maybe_unused]] const BlockGrid& grid,
              [[maybe_unused]] const void* arguments) const override {
#ifdef KILN_WITH_CUDA
    launch_hosted(fused_, body, grid, arguments);
#endif
  }

 private:
  const Call& fused_;
};

void infer_hosted(Call& call) {
  const Fusion& fusion = hosted_fusion(call);
  size_t index = fusion.host->call.inputs().size();
  for (; index < count_operands(*fusion.host); ++index) {
    if (call.has_input(index)) call.will_write(index);
  }
  for (const Formula& formula : fusion.formulas) {
    index += std::ranges::count_if(formula.nodes, &Formula::Node::has_input);
    for (size_t i = 0; i < formula.stores.size(); ++i) call.will_write(index++);
  }
}

Cost hosted_cost(const Call& call) {
  Cost cost = cost_of(hosted_fusion(call).host->call);
  cost.bytes = 0;
  for (auto input = call.inputs().begin(); input != call.inputs().end(); ++input) {
    const auto repeats = [&](const Tensor& other) { return other.defined() && is_same_view(other, *input); };
    if (input->defined() && std::none_of(call.inputs().begin(), input, repeats))
      cost.bytes += static_cast<double>(input->nbytes());
  }
  return cost;
}

/// Runs the plan on the host's own call, with this one's operands, scratch and stream.
void run_hosted(const Call& fused) {
  const Fusion& fusion = hosted_fusion(fused);
  Call call = fusion.host->call;
  size_t next = 0;
  for (TensorList* operands : {&CallAccess::inputs(call), &CallAccess::outputs(call)}) {
    for (Tensor& operand : *operands) {
      if (fused.has_input(next)) operand = fused.input(next);
      ++next;
    }
  }
  if (fusion.host->loaded_node) CallAccess::inputs(call)[0] = Tensor();
  CallAccess::scratch(call) = CallAccess::scratch(fused);
  const Kernel kernel{.name = {}, .run = [&](const Call& own) { fusion.host->plan.run(own, FormulaEpilogue(fused)); }};
  CallAccess::set_kernel(call, kernel);
  CallAccess::launch(call, fused.stream(), fused.device().is_cuda() ? fused.tickets() : nullptr);
}

/// There is one for each op and plan's name, so that `explain` and the profiler tell them apart. None is registered.
const Op& hosted_op(const Host& host) {
  static auto* const mutex = new std::mutex;
  static auto* const ops = new std::map<std::tuple<const Op*, std::string, DeviceType>, std::unique_ptr<Op>>;
  const DeviceType device = host.call.device().type();
  const std::lock_guard lock(*mutex);
  std::unique_ptr<Op>& op = (*ops)[{&host.call.op(), host.plan.name, device}];
  if (op != nullptr) return *op;
  op = OpAccess::make();
  OpAccess::record(*op) = {.name = "fused_" + host.call.op().name(), .infer = infer_hosted, .cost = hosted_cost};
  OpAccess::kernels(*op).push_back({.name = host.plan.name,
                                    .device = device,
                                    .strided = true,
                                    .scratch = [](const Call& call) { return hosted_fusion(call).host->plan.scratch; },
                                    .run = run_hosted,
                                    .may_overlap = true});
  return *op;
}

/// Whether some large array would be reached an element or two at a time, which costs more than a launch that walks it
/// in a better order.
bool scatters(const Formula& formula, int64_t short_run) {
  constexpr int64_t few_positions = 1 << 14;
  bool is_scattered = formula.sizes[-1] < short_run;
  Formula::for_each_array(formula, [&](const Formula::Array& array) {
    is_scattered = is_scattered || (array.strides[-1] > 1 && formula.count(array.axes()) > few_positions);
  });
  return is_scattered && formula.count() > few_positions;
}

/// Whether the array is one whole gate of the output, in order.
bool is_gate(const Formula& formula, const Formula::Array& array, const Tensor& output, int gates) {
  const std::vector<Run> runs = runs_of(formula, array, formula.all_axes());
  if (gates == 1) return array.offset == 0 && runs.size() == 1 && runs[0].stride == 1;
  const int64_t row = output.size(-1), width = runs[0].size;
  return output.is_contiguous() && width * gates == row && runs[0].stride == 1 && array.offset % width == 0 &&
         array.offset < row && (runs.size() == 1 || (runs.size() == 2 && runs[1].stride == row));
}

}  // namespace

bool Host::gives(const Formula::Node& node) const {
  return node.kind == Formula::Node::Kind::load && shares_storage(node.array.tensor, call.output());
}

int Host::count_gates(const Formula& formula) const {
  return static_cast<int>(std::ranges::count_if(formula.nodes, [&](const Formula::Node& node) { return gives(node); }));
}

const Formula::Array& Host::first_given(const Formula& formula) const {
  return std::ranges::find_if(formula.nodes, [&](const Formula::Node& node) { return gives(node); })->array;
}

Formula empty_epilogue(const Tensor& output) {
  Formula formula{output.device(), {output.numel()}};
  formula.add({Formula::Node::Kind::load, output.dtype(), {output, 0, {1}}});
  return formula;
}

// Other parts of the kernel are still at work while an epilogue runs, so it must leave their operands alone.
std::optional<Formula> as_epilogue(Formula formula, const Host& host) {
  constexpr int most_gates = 4;
  const Tensor& output = host.call.output();
  const int gates = host.count_gates(formula);
  if (gates > most_gates || formula.count() * gates != output.numel()) return {};
  const Formula::Array& given = host.first_given(formula);
  formula.follow(given.strides);
  if (scatters(formula, 8)) return {};
  for (const Formula::Node& node : formula.nodes) {
    if (node.kind == Formula::Node::Kind::reduction) return {};
    if (node.kind != Formula::Node::Kind::load) continue;
    const auto is_loaded = [&](const Tensor& written) { return shares_storage(written, node.array.tensor); };
    if (std::ranges::none_of(host.call.outputs(), is_loaded)) continue;
    if (!host.gives(node) || node.dtype != output.dtype() || !is_gate(formula, node.array, output, gates)) return {};
  }
  for (const Formula::Store& store : formula.stores) {
    if (formula.count(store.array.axes()) != formula.count()) return {};
    if (uses_storage(host.call, store.array.tensor) && store.array != given) return {};
  }
  return formula;
}

// Several blocks compute each position, at any time, so nothing else in the launch may touch what either formula
// writes.
std::optional<Formula> as_load(Formula formula, const Fusion& fusion) {
  const Call& call = fusion.host->call;
  const Tensor& input = call.input(0);
  const auto is_elsewhere = [&](const Formula::Store& store) { return !shares_storage(store.array.tensor, input); };
  if (std::ranges::stable_partition(formula.stores, is_elsewhere).size() != 1) return {};
  const Formula::Array& made = formula.stores.back().array;
  formula.follow(made.strides);
  if (!covers_storage(input) || formula.count() != input.numel() || made.tensor.dtype() != input.dtype()) return {};
  if (!is_gate(formula, made, input, 1) || scatters(formula, 1)) return {};
  const auto reduces = [](const Formula::Node& node) { return node.kind == Formula::Node::Kind::reduction; };
  if (std::ranges::any_of(formula.nodes, reduces)) return {};

  TensorList used = inputs_of({{formula, fusion.formulas.front()}});
  used.insert(used.end(), call.inputs().begin() + 1, call.inputs().end());
  const auto count_uses = [](const TensorList& tensors, const Tensor& written) {
    return std::ranges::count_if(
        tensors, [&](const Tensor& other) { return other.defined() && shares_storage(other, written); });
  };
  for (const Formula::Store& store : formula.stores) {
    if (formula.count(store.array.axes()) != formula.count() || count_uses(used, store.array.tensor) > 1) return {};
  }
  const TensorList own = inputs_of({{formula}});
  for (const Formula::Store& store : fusion.formulas.front().stores) {
    if (count_uses(own, store.array.tensor) > 0) return {};
  }
  return formula;
}

void call_hosted(const Fusion& fusion) {
  const Host& host = *fusion.host;
  TensorList inputs = host.call.inputs();
  std::ranges::copy(host.call.outputs(), std::back_inserter(inputs));
  std::ranges::copy(inputs_of(fusion), std::back_inserter(inputs));
  if (host.loaded_node) inputs[0] = Tensor();
  if (host.call.device().is_cuda()) {
    inputs[host.call.inputs().size()] = Tensor();
    size_t next = count_operands(host);
    for (const Formula& formula : fusion.formulas) {
      for (const Formula::Node& node : formula.nodes) {
        if (host.gives(node)) inputs[next] = Tensor();
        if (node.has_input()) ++next;
      }
      next += formula.stores.size();
    }
  }
  hosted_op(host).call(std::move(inputs), FusedAttrs{&fusion});
}

}  // namespace kiln::detail
