#include "state_loading.h"

#include <cmath>

#include "kiln/detail/prepared_calls.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::detail {
namespace {

/// "\n  kind: a, b", or nothing for no entries.
std::string list_line(const char* kind, const std::vector<std::string>& entries) {
  std::string line;
  for (const std::string& entry : entries) line += (line.empty() ? concat("\n  ", kind, ": ") : ", ") + entry;
  return line;
}

}  // namespace

Tensor StateLoader::optional(const std::string& name) {
  asked_.insert(prefix_ + name);
  const auto found = source_.find(prefix_ + name);
  return found == source_.end() ? Tensor() : found->second;
}

Tensor StateLoader::find(const std::string& name, const Shape& shape) {
  Tensor entry = optional(name);
  if (entry.defined() && entry.shape() == shape) return entry;
  if (entry.defined()) {
    misshapen_.push_back(concat(prefix_, name, " is ", entry.shape(), " but must be ", shape));
  } else {
    missing_.push_back(prefix_ + name);
  }
  return {};
}

// A caller's entry is copied even where it would do as it is, since it may share memory with any target.
Tensor StateLoader::copy(const std::string& name, const Tensor& like) {
  Tensor entry = find(name, like.shape());
  if (owns_source_ && entry.defined() && entry.dtype() == like.dtype() && entry.device() == like.device() &&
      entry.strides() == like.strides())
    return entry;
  const NoGrad no_grad;
  return entry.defined() ? empty_like(like).copy_(entry) : like;
}

double StateLoader::number(const std::string& name) {
  const Tensor entry = find(name, {});
  return entry.defined() ? entry.item<double>() : 1;
}

int64_t StateLoader::integer(const std::string& name, int64_t least, int64_t most) {
  const Tensor entry = find(name, {});
  if (!entry.defined()) return least;
  const auto value = entry.item<double>();
  if (!is_floating(entry.dtype()) || (std::trunc(value) == value && std::abs(value) < 0x1p63)) {
    const auto exact = entry.item<int64_t>();
    if (exact >= least && exact <= most) return exact;
  }
  reject(name, concat("is ", value, " but must be a whole number from ", least, " to ", most));
  return least;
}

void StateLoader::reject(const std::string& name, const std::string& why) {
  invalid_.push_back(concat(prefix_, name, ' ', why));
}

void StateLoader::load(const std::string& name, const Tensor& target) {
  bool is_expanded = false;
  for (int dim = 0; dim < target.rank(); ++dim) is_expanded |= target.stride(dim) == 0 && target.size(dim) > 1;
  if (is_expanded && target.numel() > 0) reject(name, "cannot be loaded into an expanded tensor");
  write(target, copy(name, target));
}

void StateLoader::load(const StateDict& targets) {
  for (const auto& [name, target] : targets) load(name, target);
}

void StateLoader::commit() {
  std::vector<std::string> unexpected;
  for (const auto& entry : source_) {
    if (!asked_.contains(entry.first)) unexpected.push_back(entry.first);
  }
  const std::string faults = list_line("missing", missing_) + list_line("unexpected", unexpected) +
                             list_line("misshapen", misshapen_) + list_line("invalid", invalid_);
  require_in(function_, faults.empty(), "the entries do not fit, so nothing was loaded", faults);

  const NoGrad no_grad;
  run_all_or_none([&] {
    for (const auto& [target, values] : writes_) target.copy_(values);
  });
  for (const auto& change : changes_) change();
}

void load_entries(std::string function, const StateDict& targets, const StateDict& source) {
  StateLoader loader(std::move(function), source);
  loader.load(targets);
  loader.commit();
}

}  // namespace kiln::detail
