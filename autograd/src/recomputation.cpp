#include "kiln/detail/recomputation.h"

#include <algorithm>

#include "attach.h"
#include "kiln/autocast.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/draw_log.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

/// Whether both are calls of one op, with the same options and parameters, on inputs that are alike.
bool are_twins(const TapeEntry& a, const TapeEntry& b) {
  if (&a.op() != &b.op() || a.edges().size() != b.edges().size()) return false;
  for (size_t i = 0; i < a.edges().size(); ++i) {
    const Tensor& leaf = a.edges()[i].leaf;
    if (leaf.defined() && impl_of(leaf).is_parameter && !leaf.is_same(b.edges()[i].leaf)) return false;
    if (!a.has_input(i) || !b.has_input(i)) continue;  // the second run leaves out running statistics
    if (a.input_info(i).shape != b.input_info(i).shape || a.input_info(i).dtype != b.input_info(i).dtype) return false;
  }
  return std::ranges::equal(CallAccess::take_apart(a.attrs()).second, CallAccess::take_apart(b.attrs()).second);
}

/// A compiled step does equal work on one tensor only once, and would so keep the first run's results after all. So the
/// second run gets a copy, which a later pass of the compiler removes.
Tensor disguised(const Tensor& x) {
  if (current_tracer() == nullptr || impl_of(x).is_parameter) return x;
  if (!is_dense(x) || x.nbytes() != storage_of(x).bytes()) return x;
  return empty_strided(x.shape(), x.strides(), x.dtype(), x.device())
      .copy_(x.detach())
      .requires_grad_(x.requires_grad());
}

/// A tensor that is listed twice stays one tensor.
TensorList converted(const TensorList& tensors, Tensor (*convert)(const Tensor&)) {
  TensorList results;
  for (const Tensor& tensor : tensors) {
    const auto first = std::ranges::find_if(tensors, [&](const Tensor& other) { return other.is_same(tensor); });
    const auto place = static_cast<size_t>(first - tensors.begin());
    results.push_back(place < results.size() ? results[place] : tensor.defined() ? convert(tensor) : tensor);
  }
  return results;
}

}  // namespace

TensorList Recomputation::run(Function function, const TensorList& inputs) {
  if (!is_grad_enabled() || DrawLog::current() != nullptr) return function(inputs);
  const auto self = std::make_shared<Recomputation>();
  self->function_ = std::move(function);
  self->inputs_ = converted(inputs, [](const Tensor& x) {
    Edge::to(x);  // a view of something that was written gets its entry now, and so in neither run
    return as_it_is_now(x);
  });
  self->autocast_ = autocast_dtype();
  for (const Tensor& input : inputs) self->watch(input);

  const uint64_t first = TapeEntry::next_number();
  const DrawLog log(self->draws_, false);
  TensorList outputs = self->function_(inputs);
  for (const std::shared_ptr<TapeEntry>& entry : entries_behind(outputs, first)) {
    self->entries_.push_back(entry);
    for (const Edge& edge : entry->edges()) self->watch(edge.leaf);
    for (const TapeEntry::Kept& kept : entry->kept_) self->watch(kept.tensor);
    // A number or two cost nothing to keep, and `DataParallel` reads those of a loss.
    if (std::erase_if(entry->kept_, [](const TapeEntry::Kept& kept) { return kept.tensor.numel() > 2; }) > 0)
      entry->recomputation_ = self;
  }
  return outputs;
}

void Recomputation::watch(const Tensor& tensor) {
  if (tensor.defined()) watched_.push_back({impl_of(tensor).storage, storage_of(tensor).version(), tensor.shape()});
}

void Recomputation::require_unchanged() const {
  for (const Watched& watched : watched_) {
    const std::shared_ptr<Storage> storage = watched.storage.lock();
    require_in("checkpoint", storage == nullptr || storage->version() == watched.version,
               "the function must run again, but a tensor ", watched.shape, " that it uses was written in place");
  }
}

void Recomputation::restore() {
  require_unchanged();
  const GradMode record(true);
  const Autocast autocast(autocast_);
  const DrawLog log(draws_, true);
  const TensorList inputs = converted(inputs_, disguised);
  const uint64_t first = TapeEntry::next_number();
  const std::vector<std::shared_ptr<TapeEntry>> twins = entries_behind(function_(inputs), first);

  constexpr const char* rule = ". It must do the same both times, so change no mode, parameter or variable in between";
  require_in("checkpoint", twins.size() == entries_.size(), "the function recorded ", entries_.size(),
             " ops in the forward pass and ", twins.size(), " in the backward pass", rule);
  for (size_t i = 0; i < twins.size(); ++i) {
    const std::shared_ptr<TapeEntry> entry = entries_[i].lock();
    if (entry == nullptr || are_twins(*entry, *twins[i])) continue;
    fail_in("checkpoint", "the function's op ", i, " was ", entry->op().name(), " in the forward pass, and is ",
            &entry->op() == &twins[i]->op() ? "given other arguments" : twins[i]->op().name(), " in the backward pass",
            rule);
  }
  for (size_t i = 0; i < twins.size(); ++i) {
    const std::shared_ptr<TapeEntry> entry = entries_[i].lock();
    if (entry == nullptr || entry->recomputation_ == nullptr) continue;
    // A second derivative must go on through the first run's entries, and nothing may keep the twins alive.
    for (TapeEntry::Kept& kept : twins[i]->kept_) {
      if (kept.is_output) continue;
      const Edge& edge = entry->edges()[kept.index];
      kept.tensor = edge.leaf.defined() ? edge.leaf : make_tensor(impl_of(kept.tensor), impl_of(kept.tensor).storage);
      if (edge.entry != nullptr) attach(kept.tensor, edge.entry, edge.output);
      if (!edge.leaf.defined()) continue;
      kept.storage = &storage_of(edge.leaf);
      kept.version = kept.storage->version();
    }
    entry->kept_ = std::move(twins[i]->kept_);
    entry->recomputation_.reset();
  }
}

}  // namespace kiln::detail
