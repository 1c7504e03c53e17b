#include "taped_run.h"

#include <unordered_map>

#include "kiln/detail/observer.h"
#include "kiln/detail/tape_listener.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/grad_mode.h"

namespace kiln::detail::gradients {
namespace {

/// Undefined for the output of an op that is yet to be done in place.
Tensor copy_of_values(const Tensor& x) {
  const bool has_values = storage_of(x).has_memory() || storage_of(x).trace_index >= 0;
  return has_values ? x.detach().clone() : Tensor();
}

}  // namespace

std::vector<TapedCall> taped_run(const std::function<TensorList()>& function) {
  std::vector<TapedCall> calls;
  std::unordered_map<const TapeEntry*, size_t> places;
  const std::string* const outside = &current_module();
  const TapeListener listener([&](const std::shared_ptr<TapeEntry>& entry, const Call& call) {
    const NoGrad no_grad;
    if (const auto known = places.find(entry.get()); known != places.end()) {
      calls[known->second].outputs = {copy_of_values(call.output())};
      return;
    }
    const Op* const in_rule_of = Origin::current().backward_of;
    const bool knows_module = in_rule_of == nullptr ? &current_module() != outside : !current_module().empty();
    TapedCall taped{entry, {}, {}, std::vector<bool>(call.outputs().size()), in_rule_of, knows_module};
    for (size_t i = 0; i < call.inputs().size(); ++i) {
      // An earlier call's copy saves another, and is from before this call, which may have written in place.
      const Edge& edge = entry->edges()[i];
      const auto source = places.find(edge.entry.get());
      taped.inputs.push_back(!call.has_input(i) || call.writes(i) ? Tensor()
                             : source != places.end()             ? calls[source->second].outputs[edge.output]
                                                                  : copy_of_values(call.input(i)));
    }
    for (const Tensor& output : call.outputs()) taped.outputs.push_back(copy_of_values(output));
    places[entry.get()] = calls.size();
    calls.push_back(std::move(taped));
  });

  const auto use = [&](const Edge& edge) {
    if (const auto source = places.find(edge.entry.get()); source != places.end())
      calls[source->second].is_used[edge.output] = true;
  };
  for (const Tensor& result : function()) use(Edge::to(result));
  for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
    if (call->matters()) std::ranges::for_each(call->entry->edges(), use);
  }
  return calls;
}

}  // namespace kiln::detail::gradients
