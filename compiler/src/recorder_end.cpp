// What a Recorder finds once the host code has returned: the step's inputs, and which of its tensors live on.
#include <algorithm>
#include <string>
#include <unordered_set>
#include <utility>

#include "kiln/detail/lending.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/kernel/require.h"
#include "program.h"
#include "recorder.h"

namespace kiln::detail {
namespace {

using Fate = Recording::Fate;

int64_t word_of(Device device) { return device.is_cuda() ? 1 + device.index() : 0; }

int64_t word_of(const std::string& text) { return static_cast<int64_t>(std::hash<std::string>()(text)); }

using Seen = std::unordered_set<const TapeEntry*>;

/// Visits the call's entries that a result depends on and that are not yet `seen`, until `visit` returns true.
template <class Visit>
bool any_entry(const Tensor& result, uint64_t first_entry, Seen& seen, const Visit& visit) {
  if (!result.defined() || result.is_leaf()) return false;
  std::vector<const TapeEntry*> waiting = {impl_of(result).entry.get()};
  while (!waiting.empty()) {
    const TapeEntry* const entry = waiting.back();
    waiting.pop_back();
    if (entry == nullptr || entry->number() < first_entry || !seen.insert(entry).second) continue;
    if (visit(*entry)) return true;
    for (const Edge& edge : entry->edges()) waiting.push_back(edge.entry.get());
  }
  return false;
}

}  // namespace

void detach_spent(const TensorList& results, uint64_t first_entry) {
  Seen seen;
  for (const Tensor& result : results) {
    const auto ends_the_pass = [&](const TapeEntry& entry) {
      return &entry == impl_of(result).entry.get() ? entry.is_spent() : entry.is_released();
    };
    if (!any_entry(result, first_entry, seen, ends_the_pass)) continue;
    seen.clear();  // it may hold entries that lead to a released one
    impl_of(result).entry.reset();
    impl_of(result).requires_grad = false;
    impl_of(result).leave_base();
  }
}

bool clash(const Input& a, const Input& b) {
  const std::less before;
  return (a.is_written || b.is_written) && before(a.address(), b.address() + b.bytes) &&
         before(b.address(), a.address() + a.bytes);
}

int64_t current_settings() { return num_threads() * 4 + (allow_tf32() ? 2 : 0) + (are_values_observed() ? 1 : 0); }

TensorList Recorder::record(const std::function<TensorList()>& step) {
  const TracerScope scope(this);
  first_entry_ = TapeEntry::next_number();
  TensorList results = step();
  detach_spent(results, first_entry_);
  settle(results);
  finish();
  return results;
}

void Recorder::set_fate(const Tensor& tensor, Fate fate) {
  if (tensor.defined() && is_made_here(storage_of(tensor))) recording_.made[storage_of(tensor).trace_index].fate = fate;
}

// Gradients and what the tape keeps are seldom alive at the next call, so they are lent, which costs no copy. A result
// may go to another thread, and so has memory of its own from the start.
void Recorder::settle(TensorList& results) {
  const auto lend_kept = [&](const TapeEntry& entry) {
    for (const TapeEntry::Kept& kept : entry.all_kept()) set_fate(kept.tensor, Fate::lent);
    return false;
  };
  Seen seen;
  for (const Tensor& result : results) any_entry(result, first_entry_, seen, lend_kept);
  for (const OldGradient& old : old_gradients_) {
    if (const auto leaf = old.leaf.lock()) set_fate(TensorAccess::wrap(leaf->grad), Fate::lent);
  }
  for (const Tensor& result : results) set_fate(result, Fate::copied);
}

// Each region of a storage that is only read is an input of its own, so that two slices of a data set can move apart.
// A storage that is written is one input, from its first region to its last.
void Recorder::find_inputs() {
  for (const Storage* storage : moving_) {
    if (const auto known = outside_of_.find(storage); known != outside_of_.end())
      outsides_[known->second].is_likely_to_move = true;
  }
  std::vector<Input>& inputs = recording_.binding.inputs;
  inputs.reserve(spans_.size());
  recording_.uses.reserve(spans_.size());
  recording_.regions.resize(spans_.size());
  for (Outside& outside : outsides_) {
    for (int last = outside.last_span; last >= 0;) {
      const int stop = outside.whole.is_written ? -1 : spans_[last].previous;
      size_t begin = SIZE_MAX, end = 0;
      for (int i = last; i != stop; i = spans_[i].previous) {
        begin = std::min(begin, spans_[i].begin);
        end = std::max(end, spans_[i].begin + spans_[i].bytes);
      }
      for (int i = last; i != stop; i = spans_[i].previous)
        recording_.regions[i] = {inputs.size(), spans_[i].begin - begin};
      Input& input = inputs.emplace_back(outside.whole);
      input.begin = begin;
      input.bytes = end - begin;
      Recording::InputUse& use = recording_.uses.emplace_back();
      use.is_likely_to_move = outside.is_likely_to_move;
      if (spans_[last].previous == stop) use.gaps = spans_[last].gaps;
      last = stop;
    }
  }
  for (const Input& input : inputs) {
    const auto clashes = [&](const Input& other) { return other.storage != input.storage && clash(input, other); };
    if (input.storage->is_foreign() && std::ranges::any_of(inputs, clashes)) recording_.has_hidden_overlap = true;
  }
}

void Recorder::find_outputs() {
  recording_.binding.outputs.clear();
  for (Recording::Made& made : recording_.made) {
    if (made.storage.use_count() == 1) {
      made.fate = Fate::temporary;
      continue;
    }
    if (made.fate == Fate::temporary) made.fate = Fate::copied;
    recording_.binding.outputs.push_back(made.storage);
  }
}

void Recorder::check_borrowed_memory() const {
  for (const Span& span : spans_) {
    require_in(
        "compile",
        span.fingerprint == 0 ||
            span.fingerprint == fingerprint(*outsides_[span.outside].whole.storage, span.begin, span.bytes),
        "the step wrote through a pointer or another library to ", span.bytes,
        " bytes that one of its ops reads, but its ops run only once it has returned. Write them outside the step");
  }
}

void Recorder::finish() {
  check_borrowed_memory();
  find_inputs();
  find_outputs();
  std::vector<int64_t>& words = recording_.words;
  const auto add = [&](auto... values) { (words.push_back(static_cast<int64_t>(values)), ...); };
  add(recording_.calls, recording_.made.size(), recording_.regions.size(), recording_.binding.inputs.size(),
      recording_.random_bases.size(), recording_.draws, current_settings());
  for (const auto& [storage, fate] : recording_.made) add(storage->bytes(), word_of(storage->device()), fate);
  for (const auto& [input, begin] : recording_.regions) add(input, begin);
  for (const Input& input : recording_.binding.inputs) add(input.bytes, word_of(input.storage->device()));
  for (const size_t base : recording_.random_bases) add(base);
  // Names matter only to a profile. Those of modules do not, so that layers which are alike can share a plan.
  const bool has_names = is_observed();
  bool was_plain = true;
  for (const auto& [first_call, origin, forced] : recording_.contexts) {
    const bool is_plain = forced.empty() && origin.ranges.empty();
    if (std::exchange(was_plain, is_plain) && is_plain) continue;  // where the last scope ends matters too
    add(first_call, forced.size(), origin.ranges.size());
    for (const auto& [op, kernel] : forced) add(reinterpret_cast<intptr_t>(op), word_of(kernel));
    for (const auto& range : origin.ranges) add(has_names ? word_of(*range) : 0);
  }
}

void Recorder::rescue_kept_tensors() noexcept {
  try {
    recording_.binding.inputs.clear();
    recording_.uses.clear();
    find_inputs();
    find_outputs();
    for (const auto& output : recording_.binding.outputs) output->drop_memory();
    if (!recording_.binding.outputs.empty()) run_once(recording_, Writes::skip);
  } catch (...) {  // NOLINT(bugprone-empty-catch): they stay without values, and the first error is the one to report
  }
}

}  // namespace kiln::detail
