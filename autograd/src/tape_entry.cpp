#include "kiln/detail/tape_entry.h"

#include <algorithm>
#include <atomic>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/fail_in.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace detail {
namespace {

std::atomic<uint64_t> entries_made = 0;

[[maybe_unused]] const bool hooked = (set_tape_hook(TapeEntry::record), true);

TapeEntry::Info info_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {true, tensor.shape(), tensor.dtype(), tensor.device()};
}

void attach(const Tensor& output, const std::shared_ptr<TapeEntry>& entry, size_t index) {
  if (!is_floating(output.dtype())) return;
  TensorImpl& impl = impl_of(output);
  impl.requires_grad = true;
  impl.entry = entry;
  impl.output_index = static_cast<int>(index);
}

}  // namespace

Edge Edge::to(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.requires_grad()) return {};
  if (tensor.is_leaf()) return {nullptr, 0, tensor};
  return {impl_of(tensor).entry, impl_of(tensor).output_index, {}};
}

void TapeEntry::record_as(const Call& call, std::shared_ptr<const OpRecord> own_rules) {
  const TensorList& outputs = call.outputs();
  if (std::none_of(outputs.begin(), outputs.end(), [](const Tensor& out) { return is_floating(out.dtype()); })) return;
  for (const int constant : call.op().record().constant_inputs) {
    require(!call.has_input(constant) || !call.input(constant).requires_grad(), "input ", constant,
            " has no gradient, but requires one: detach it");
  }
  const auto entry = std::allocate_shared<TapeEntry>(Recycling<TapeEntry>(), call, std::move(own_rules));
  for (size_t i = 0; i < outputs.size(); ++i) attach(outputs[i], entry, i);
}

TapeEntry::TapeEntry(const Call& call, std::shared_ptr<const OpRecord> own_rules)
    : own_rules_(std::move(own_rules)),
      op_(&call.op()),
      attrs_(CallAccess::attrs(call)),
      module_(current_module()),
      number_(entries_made.fetch_add(1, std::memory_order_relaxed)),
      was_traced_(current_tracer() != nullptr) {
  edges_.reserve(call.inputs().size());
  infos_.reserve(call.inputs().size() + call.outputs().size());
  for (const Tensor& input : call.inputs()) {
    edges_.push_back(Edge::to(input));
    infos_.push_back(info_of(input));
  }
  for (const Tensor& output : call.outputs()) infos_.push_back(info_of(output));

  for (const Keep& keep : rules().keeps) {
    const auto index = static_cast<size_t>(keep.index);
    const int wanted_by = keep.for_gradient_of;
    if (wanted_by != Keep::any_input && !(call.has_input(wanted_by) && call.input(wanted_by).requires_grad())) continue;
    if (keep.is_output ? index >= call.outputs().size() : !call.has_input(index)) continue;
    Tensor tensor = keep.is_output ? call.output(index).detach() : call.input(index);
    const Storage& storage = storage_of(tensor);
    kept_.push_back({keep.is_output, index, std::move(tensor), &storage, storage.version()});
  }
}

// Destroying a long chain by recursion would overflow the stack. So the outermost destructor keeps a list, and
// those that it sets off only add their inputs' entries to it.
TapeEntry::~TapeEntry() {
  // With no entry behind it there is no chain, since a kept input's entry is also an edge's.
  const auto has_entry = [](const Edge& edge) { return edge.entry != nullptr; };
  if (own_rules_ == nullptr && std::ranges::none_of(edges_, has_entry)) return;
  thread_local RecycledVector<std::shared_ptr<TapeEntry>>* waiting = nullptr;
  RecycledVector<std::shared_ptr<TapeEntry>> own_list;
  const bool outermost = waiting == nullptr;
  if (outermost) waiting = &own_list;
  for (Edge& edge : edges_) {
    if (edge.entry != nullptr) waiting->push_back(std::move(edge.entry));
  }
  kept_.clear();       // a kept input's entry is on the list, so this destroys none
  own_rules_.reset();  // nor does an input that the rule captured
  if (!outermost) return;
  while (!own_list.empty()) {
    const std::shared_ptr<TapeEntry> next = std::move(own_list.back());
    own_list.pop_back();
  }
  waiting = nullptr;
}

void TapeEntry::release() {
  released_ = released_ || !kept_.empty();
  kept_.clear();
}

std::shared_ptr<GradHooks>& TapeEntry::hook_slot(size_t output) {
  hooks_.resize(output_count());
  return hooks_[output];
}

bool TapeEntry::Kept::is_intact() const { return &storage_of(tensor) == storage && storage->version() == version; }

TensorList TapeEntry::apply(const std::shared_ptr<TapeEntry>& entry, const TensorList& grads,
                            const std::vector<bool>& needed) {
  const Op& op = entry->op();
  const PhaseScope phase(Phase::backward, &op);
  const ErrorScope module(entry->module_);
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

const TapeEntry::Info& TapeEntry::input_info(size_t i) const {
  if (!has_input(i)) fail_in(op_->name(), "its backward rule asks about input ", i, ", which was not given");
  return infos_[i];
}

const TapeEntry::Info& TapeEntry::output_info(size_t i) const {
  require_in(op_->name(), i < output_count(), "its backward rule asks about output ", i, ", but there are ",
             output_count());
  return infos_[edges_.size() + i];
}

const Tensor& TapeEntry::kept(bool is_output, size_t index) const {
  const char* const kind = is_output ? "output " : "input ";
  if (released_)
    fail_in(op_->name(),
            "an earlier backward pass freed the tensors that its gradient needs. Give that pass retain_graph");
  const auto found = std::find_if(kept_.begin(), kept_.end(),
                                  [&](const Kept& k) { return k.is_output == is_output && k.index == index; });
  if (found == kept_.end())
    fail_in(op_->name(), "its backward rule reads ", kind, index, ", which the record's `keeps` did not keep");
  if (!found->is_intact())
    fail_in(op_->name(), "its gradient needs ", kind, index, ' ', found->tensor.shape(),
            ", which was written in place or moved after the forward call");
  return found->tensor;
}

}  // namespace detail

bool Backward::has_grad(size_t i) const {
  grads_seen_ |= detail::TapeEntry::output_bit(i);
  return i < grads_.size() && grads_[i].defined();
}

Tensor Backward::grad(size_t i) const {
  if (has_grad(i)) return grads_[i];
  const auto& output = entry_->output_info(i);
  return empty(output.shape, {output.dtype, output.device}).fill_(0);
}

bool Backward::has_input(size_t i) const { return entry_->has_input(i); }

Tensor Backward::input(size_t i) const { return has_input(i) ? entry_->kept(false, i) : Tensor(); }

Tensor Backward::output(size_t i) const {
  const Tensor& kept = entry_->kept(true, i);
  outputs_read_ |= detail::TapeEntry::output_bit(i);
  if (!is_grad_enabled()) return kept;
  Tensor tracked = kept.detach();
  detail::attach(tracked, entry_, i);
  return tracked;
}

const Shape& Backward::input_shape(size_t i) const { return entry_->input_info(i).shape; }

DType Backward::input_dtype(size_t i) const { return entry_->input_info(i).dtype; }

Device Backward::input_device(size_t i) const { return entry_->input_info(i).device; }

const Attrs& Backward::raw_attrs() const { return entry_->attrs_; }

}  // namespace kiln
