// Runs a backward rule, and refuses the mistakes that would otherwise give a wrong gradient without a word.
#include <unordered_set>

#include "kiln/detail/missing_rule.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/recomputation.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "user_code.h"

namespace kiln::detail {
namespace {

/// Whether the ops that a rule recorded, to make `results` from the `upstream` gradients, used this output.
bool uses_output(const TensorList& results, const TensorList& upstream, const TapeEntry& entry, size_t output) {
  std::unordered_set<const TapeEntry*> seen;
  for (const Tensor& gradient : upstream) seen.insert(Edge::to(gradient).entry.get());
  std::vector<Edge> edges;
  for (const Tensor& result : results) edges.push_back(Edge::to(result));
  while (!edges.empty()) {
    const Edge edge = std::move(edges.back());
    edges.pop_back();
    if (edge.entry.get() == &entry && static_cast<size_t>(edge.output) == output) return true;
    if (edge.entry == nullptr || edge.entry->number() <= entry.number()) continue;
    if (seen.insert(edge.entry.get()).second)
      edges.insert(edges.end(), edge.entry->edges().begin(), edge.entry->edges().end());
  }
  return false;
}

}  // namespace

TensorList TapeEntry::apply(const std::shared_ptr<TapeEntry>& entry, const TensorList& grads,
                            const std::vector<bool>& needed) {
  const Op& op = entry->op();
  const PhaseScope phase(Phase::backward, &op);
  const ErrorScope module(entry->module_);
  if (const std::shared_ptr<Recomputation> recomputation = entry->recomputation_) recomputation->restore();
  TensorList results = entry->run_rule(Backward(entry, grads, needed));
  const size_t inputs = entry->edges_.size();
  for (size_t i = inputs; i < results.size(); ++i) {
    if (results[i].defined())
      fail_in(op.name(), "its backward rule gave a gradient for input ", i, ", but the call had ", inputs, " inputs");
  }
  results.resize(inputs);
  for (size_t i = 0; i < inputs; ++i) {
    Tensor& result = results[i];
    if (!needed[i]) result = {};
    if (!result.defined()) continue;
    const Info& input = entry->infos_[i];
    if (result.shape() != input.shape || result.device() != input.device || !is_floating(result.dtype())) {
      fail_in(op.name(), "its backward rule gave ", result.dtype(), ' ', result.shape(), " on ", result.device(),
              " for input ", i, ", which is ", input.dtype, ' ', input.shape, " on ", input.device);
    }
    if (result.dtype() != input.dtype) result = result.to(input.dtype);
  }
  return results;
}

TensorList TapeEntry::run_rule(const Backward& backward) const {
  const std::string& name = op_->name();
  if (rules().backward == nullptr) {
    const std::string why = why_rule_is_missing(*op_);
    fail_in(name, "has no backward rule, so it cannot be differentiated", why.empty() ? "" : ". ", why);
  }
  TensorList results = run_user_code(name, "backward rule", [&] { return rules().backward(backward); });
  for (size_t i = results.size(); i < edges_.size(); ++i) {
    require_in(name, !backward.needs(i), "its backward rule gave ", results.size(), " gradients, but input ", i,
               " needs one too. An undefined tensor stands for zero");
  }
  // A second derivative sends a gradient to each output that the rule used, such as a statistic kept for its sake.
  const uint64_t ignored = output_count() > 1 ? backward.outputs_read_ & ~backward.grads_seen_ : 0;
  for (size_t i = 0; ignored != 0 && is_grad_enabled() && i < output_count(); ++i) {
    require_in(name, (ignored & output_bit(i)) == 0 || !uses_output(results, backward.grads_, *this, i),
               "its backward rule uses output ", i, " but ignores its gradient, so a second derivative would miss a ",
               "term. Use grad(", i, "), or compute that value from the inputs, or detach it if it is constant");
  }
  return results;
}

}  // namespace kiln::detail
