// A Rewriter's questions, and its small changes. `replace` is in replace.cpp.
#include "rewriter.h"

#include <algorithm>

namespace kiln::detail {

Rewriter::Rewriter(Program& program) : program_(program), steps_(program.calls.size()) {
  uses_.reserve(program.temporaries.size());
  hidden_.reserve(program.temporaries.size());
  for (int step = 0; step < size(); ++step) {
    steps_[step].calls.push_back(std::move(program.calls[step]));
    steps_[step].origin = std::move(program.origins[step]);
    index(step);
  }
  program.calls.clear();
  program.origins.clear();

  for (const auto& storage : program.temporaries) hidden_.insert(storage.get());
  for (const Program::Load& load : program.loads) hidden_.erase(&storage_of(load.tensor));
  for (const Tensor& word : program.words) hidden_.erase(&storage_of(word));
  for (const Program::Output& output : program.outputs) hidden_.erase(&storage_of(output.bytes));
}

void Rewriter::finish() && {
  for (Step& step : steps_) {
    for (Call& call : step.calls) {
      program_.calls.push_back(std::move(call));
      program_.origins.push_back(step.origin);
      step.origin.fused.clear();  // the first of several calls has the credit
    }
  }
  std::erase_if(program_.temporaries, [&](const std::shared_ptr<Storage>& storage) {
    return storage.use_count() == 1 || permanent_.contains(storage.get());
  });
}

const Call* Rewriter::call(int step) const {
  if (step < 0 || step >= size() || steps_[step].calls.size() != 1) return nullptr;
  const Call& only = steps_[step].calls.front();
  return std::ranges::count(program_.forced_ops, &only.op()) > 0 ? nullptr : &only;
}

const Rewriter::Uses& Rewriter::uses_of(const Tensor& tensor) const {
  static const Uses none(std::pmr::null_memory_resource());
  const auto found = uses_.find(&storage_of(tensor));
  return found != uses_.end() ? found->second : none;
}

// A step's first use of a storage decides whether it depends on the contents, and inputs are visited first.
void Rewriter::index(int step) {
  for (const Call& call : steps_[step].calls) {
    const auto note = [&](const Tensor& tensor, bool is_read, bool is_written) {
      if (!tensor.defined()) return;
      Uses& uses = uses_.try_emplace(&storage_of(tensor), &memory_).first->second;
      uses.steps.try_emplace(step, is_read || !covers_storage(tensor));
      if (is_written) uses.writers.insert(step);
    };
    const bool is_fill = call.op().name() == "fill";
    for (size_t i = 0; i < call.inputs().size(); ++i) note(call.inputs()[i], !is_fill, call.writes(i));
    for (const Tensor& output : call.outputs()) note(output, false, true);
  }
}

void Rewriter::unindex(int step) {
  has_changed_ = true;  // every change to a step begins here
  for (const Call& call : steps_[step].calls) {
    for_each_use(call, [&](const Tensor& tensor, bool /*is_written*/) {
      Uses& uses = uses_.try_emplace(&storage_of(tensor), &memory_).first->second;
      uses.steps.erase(step);
      uses.writers.erase(step);
    });
  }
}

int Rewriter::last_writer(int step, const Tensor& tensor) const {
  const std::pmr::set<int>& writers = uses_of(tensor).writers;
  const auto after = writers.lower_bound(step);
  return after == writers.begin() ? -1 : *std::prev(after);
}

int Rewriter::next_writer(int step, const Tensor& tensor) const {
  const std::pmr::set<int>& writers = uses_of(tensor).writers;
  const auto after = writers.upper_bound(step);
  return after == writers.end() ? size() : *after;
}

int Rewriter::next_user(int step, const Tensor& tensor) const {
  const std::pmr::map<int, bool>& users = uses_of(tensor).steps;
  const auto after = users.upper_bound(step);
  return after == users.end() ? size() : after->first;
}

std::optional<Producer> Rewriter::producer(int step, const Tensor& tensor) const {
  if (!tensor.defined()) return {};
  const int writer = last_writer(step, tensor);
  const Call* const made_by = call(writer);
  for (size_t i = 0; made_by != nullptr && i < made_by->outputs().size(); ++i) {
    const Tensor& output = made_by->output(i);
    if (shares_storage(output, tensor) && covers_storage(output)) return Producer{writer, i};
  }
  return {};
}

std::vector<int> Rewriter::readers(int step, const Tensor& tensor) const {
  const std::pmr::map<int, bool>& users = uses_of(tensor).steps;
  std::vector<int> found;
  for (auto use = users.upper_bound(step); use != users.end() && use->second; ++use) found.push_back(use->first);
  return found;
}

std::optional<int> Rewriter::only_reader(int step, const Tensor& tensor) const {
  const int first = next_user(step, tensor);
  if (is_visible(tensor) || !is_needed(step, tensor) || is_needed(first, tensor)) return {};
  return first;
}

bool Rewriter::is_visible(const Tensor& tensor) const { return !hidden_.contains(&storage_of(tensor)); }

bool Rewriter::is_needed(int step, const Tensor& tensor) const {
  const std::pmr::map<int, bool>& users = uses_of(tensor).steps;
  const auto next = users.upper_bound(step);
  return next != users.end() ? next->second : is_visible(tensor);
}

void Rewriter::remove(int step) {
  unindex(step);
  steps_[step].calls.clear();
}

bool Rewriter::bypass(int step, const Tensor& made, const Tensor& equal) {
  if (is_visible(made) || shares_storage(made, equal) || !is_left_alone(step, made)) return false;
  const std::vector<int> later = readers(step, made);
  if (!later.empty() && next_writer(step, equal) <= later.back()) return false;
  remove(step);
  for (const int reader : later) redirect(reader, made, equal);
  return true;
}

void Rewriter::change(int step, Call call) {
  unindex(step);
  steps_[step].calls.front() = std::move(call);
  index(step);
}

void Rewriter::redirect(int step, const Tensor& from, const Tensor& to) {
  const Storage* const old = &storage_of(from);
  const std::shared_ptr<Storage> storage = impl_of(to).storage;
  unindex(step);
  for (Call& call : steps_[step].calls) {
    for (TensorList* operands : {&CallAccess::inputs(call), &CallAccess::outputs(call)}) {
      for (Tensor& operand : *operands) {
        if (operand.defined() && &storage_of(operand) == old) operand = make_tensor(impl_of(operand), storage);
      }
    }
  }
  index(step);
}

void Rewriter::make_permanent(const Tensor& tensor) {
  storage_of(tensor).allocate();
  hidden_.erase(&storage_of(tensor));
  permanent_.insert(&storage_of(tensor));
}

void Rewriter::keep(const WeightCopy& copy) {
  hidden_.erase(&storage_of(copy.copy));
  permanent_.insert(&storage_of(copy.copy));
  program_.weight_copies.push_back(copy);
}

void Rewriter::repeat(int step, int reader) {
  Call again = steps_[step].calls.front();
  const Tensor old = again.output();
  const auto storage = std::make_shared<Storage>(old.device(), storage_of(old).bytes());
  CallAccess::outputs(again)[0] = make_tensor(impl_of(old), storage);
  for (const int later : readers(reader - 1, old)) redirect(later, old, again.output());
  unindex(reader);
  steps_[reader].calls.insert(steps_[reader].calls.begin(), std::move(again));
  index(reader);
  hidden_.insert(storage.get());
  program_.temporaries.push_back(storage);
}

}  // namespace kiln::detail
