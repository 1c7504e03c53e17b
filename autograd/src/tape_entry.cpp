// The tape is not one list. Each result of an op points to the entry of the call that made it, and each entry to those
// of its inputs, so the record of a computation lives as long as its results do. An entry also keeps the tensors that
// the op's backward rule will read. backward_pass.cpp walks the entries.
#include "kiln/detail/tape_entry.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <new>

#include "attach.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/lending.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tape_listener.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

std::atomic<uint64_t> entries_made = 0;
constinit thread_local const TapeListener* tape_listener = nullptr;

[[maybe_unused]] const bool hooked = (set_tape_hook(TapeEntry::record), true);

TapeEntry::Info info_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {true, tensor.shape(), tensor.dtype(), tensor.device()};
}

/// A hash of the elements, to notice a write by code outside kiln, which raises no version. It is 0 for a tensor with
/// gaps between its elements, since others may write in those as they like.
uint64_t fingerprint_of(const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  const size_t bytes = span_bytes(impl);
  return bytes > tensor.nbytes() ? 0 : fingerprint(*impl.storage, impl.offset * size_of(impl.dtype), bytes);
}

}  // namespace

TapeListener::TapeListener(Function function)
    : function_(std::move(function)), previous_(std::exchange(tape_listener, this)) {}

TapeListener::~TapeListener() { tape_listener = previous_; }

void TapeListener::tell(const std::shared_ptr<TapeEntry>& entry, const Call& call) {
  if (tape_listener != nullptr) tape_listener->function_(entry, call);
}

Edge Edge::to(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.requires_grad()) return {};
  if (tensor.is_leaf()) return {nullptr, 0, tensor};
  return {impl_of(tensor).entry, impl_of(tensor).output_index, {}};
}

std::vector<std::shared_ptr<TapeEntry>> entries_behind(const TensorList& outputs, uint64_t first) {
  std::map<uint64_t, std::shared_ptr<TapeEntry>> found;
  std::vector<std::shared_ptr<TapeEntry>> entries;
  for (const Tensor& output : outputs) entries.push_back(Edge::to(output).entry);
  while (!entries.empty()) {
    const std::shared_ptr<TapeEntry> entry = std::move(entries.back());
    entries.pop_back();
    if (entry == nullptr || entry->number() < first || !found.emplace(entry->number(), entry).second) continue;
    for (const Edge& edge : entry->edges()) entries.push_back(edge.entry);
  }
  for (auto& [number, entry] : found) entries.push_back(std::move(entry));
  return entries;
}

void TapeEntry::record_as(const Call& call, std::shared_ptr<const OpRecord> own_rules) {
  const TensorList& outputs = call.outputs();
  if (std::none_of(outputs.begin(), outputs.end(), [](const Tensor& out) { return is_floating(out.dtype()); })) return;
  for (const int constant : call.op().record().constant_inputs) {
    require(!call.has_input(constant) || !call.input(constant).requires_grad(), "input ", constant,
            " has no gradient, but requires one: detach it");
  }
  const auto entry = std::allocate_shared<TapeEntry>(Recycling<TapeEntry>(), call, std::move(own_rules));
  const std::vector<int>& constants = entry->rules().constant_outputs;
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (std::ranges::count(constants, i) == 0) attach(outputs[i], entry, i);
  }
  TapeListener::tell(entry, call);
}

TapeEntry::TapeEntry(const Call& call, std::shared_ptr<const OpRecord> own_rules)
    : own_rules_(std::move(own_rules)), op_(&call.op()), attrs_(CallAccess::attrs(call)), module_(current_module()) {
  if (const Tracer* tracer = current_tracer()) rule_compiler_ = tracer->rule_compiler();
  edges_.reserve(call.inputs().size());
  infos_.reserve(call.inputs().size() + call.outputs().size());
  for (const Tensor& input : call.inputs()) {
    edges_.push_back(Edge::to(input));
    infos_.push_back(info_of(input));
  }
  number_ = entries_made.fetch_add(1, std::memory_order_relaxed);  // only now, since a view may just have got an entry
  for (const Tensor& output : call.outputs()) infos_.push_back(info_of(output));

  for (const Keep& keep : rules().keeps) {
    const auto index = static_cast<size_t>(keep.index);
    const int wanted_by = keep.for_gradient_of;
    if (wanted_by != Keep::any_input && !(call.has_input(wanted_by) && call.input(wanted_by).requires_grad())) continue;
    if (keep.is_output ? index >= call.outputs().size() : !call.has_input(index)) continue;
    Tensor tensor = keep.is_output ? call.output(index).detach() : as_it_is_now(call.input(index));
    const Storage& storage = storage_of(tensor);
    // In a compiled step, earlier ops may have yet to write it.
    const uint64_t print = storage.is_shared() && current_tracer() == nullptr ? fingerprint_of(tensor) : 0;
    kept_.push_back({keep.is_output, index, std::move(tensor), &storage, storage.version(), print});
  }
}

// Destroying a long chain by recursion would overflow the stack. So the outermost destructor keeps a list, and
// those that it sets off only add their inputs' entries to it.
TapeEntry::~TapeEntry() {
  // With no entry behind it there is no chain, since a kept input's entry is also an edge's.
  const auto has_entry = [](const Edge& edge) { return edge.entry != nullptr; };
  if (own_rules_ == nullptr && recomputation_ == nullptr && std::ranges::none_of(edges_, has_entry)) return;
  thread_local RecycledVector<std::shared_ptr<TapeEntry>>* waiting = nullptr;
  RecycledVector<std::shared_ptr<TapeEntry>> own_list;
  const bool outermost = waiting == nullptr;
  if (outermost) waiting = &own_list;
  for (Edge& edge : edges_) {
    try {
      if (edge.entry != nullptr) waiting->push_back(std::move(edge.entry));
    } catch (const std::bad_alloc&) {
      edge.entry.reset();  // by recursion, which frees memory for the list
    }
  }
  kept_.clear();       // a kept input's entry is on the list, so this destroys none
  own_rules_.reset();  // nor does an input that the rule captured
  recomputation_.reset();
  if (!outermost) return;
  while (!own_list.empty()) {
    const std::shared_ptr<TapeEntry> next = std::move(own_list.back());
    own_list.pop_back();
  }
  waiting = nullptr;
}

uint64_t TapeEntry::next_number() { return entries_made.load(std::memory_order_relaxed); }

void TapeEntry::release() {
  released_ = released_ || !kept_.empty();
  kept_.clear();
}

std::shared_ptr<GradHooks>& TapeEntry::hook_slot(size_t output) {
  hooks_.resize(output_count());
  return hooks_[output];
}

bool TapeEntry::Kept::is_intact() const {
  return &storage_of(tensor) == storage && storage->version() == version &&
         (fingerprint == 0 || fingerprint == fingerprint_of(tensor));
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

}  // namespace kiln::detail
