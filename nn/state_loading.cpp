#include "state_loading.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <string_view>

#include "kiln/detail/prepared_calls.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/compare.h"
#include "kiln/ops/factory.h"
#include "kiln/ops/reduce.h"

namespace kiln::detail {
namespace {

/// "\n  kind: a, b", or nothing for no entries.
std::string list_line(const char* kind, const std::vector<std::string>& entries) {
  std::string line;
  for (const std::string& entry : entries) line += (line.empty() ? concat("\n  ", kind, ": ") : ", ") + entry;
  return line;
}

bool is_i64(double value) { return std::trunc(value) == value && value >= -0x1p63 && value < 0x1p63; }

/// Whether a `T` holds this integer exactly.
template <class T>
bool holds(int64_t value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<int64_t>(static_cast<T>(value)) == value;
  } else {
    const auto rounded = convert<double>(convert<T>(value));
    return is_i64(rounded) && static_cast<int64_t>(rounded) == value;
  }
}

/// Whether a `T` holds this float: exactly if `T` is an integer, else without overflow.
template <class T>
bool holds(double value) {
  if constexpr (std::is_integral_v<T>) {
    return is_i64(value) && holds<T>(static_cast<int64_t>(value));
  } else {
    return !std::isfinite(value) || std::isfinite(convert<double>(convert<T>(value)));
  }
}

/// The first of the entry's values that a `T` does not hold, as text; empty if there is none.
template <class T, class Value>
std::string first_lost(const Tensor& entry) {
  constexpr int64_t piece = 1 << 16;
  const Tensor flat = entry.to(Device::cpu()).reshape({-1});
  for (int64_t first = 0; first < flat.numel(); first += piece) {
    for (const Value value : flat.slice(0, first, std::min(first + piece, flat.numel())).template to_vector<Value>()) {
      if (!holds<T>(value)) return concat(std::setprecision(entry.dtype() == DType::f64 ? 16 : 8), value);
    }
  }
  return {};
}

/// The same for a dtype.
std::string first_lost(const Tensor& entry, DType dtype) {
  if (entry.dtype() == dtype || entry.dtype() == DType::boolean || entry.numel() == 0) return {};
  return with_dtype(dtype, [&]<class T>() {
    if (!is_floating(entry.dtype())) return first_lost<T, int64_t>(entry);
    if (is_floating(dtype)) {
      if (size_of(dtype) > size_of(entry.dtype())) return std::string();
      // A compiled step has no values to look at, but bf16 has the exponents of f32.
      if (current_tracer() != nullptr && dtype == DType::bf16 && entry.dtype() != DType::f64) return std::string();
      forbid_in_trace("loading floats into a dtype of a smaller range");
      const auto is_within = [](double value) { return std::isfinite(value) && holds<T>(value); };
      if (is_within(amin(entry).item<double>()) && is_within(amax(entry).item<double>())) return std::string();
    }
    return first_lost<T, double>(entry);
  });
}

/// Whether the values differ, with NaN equal to NaN.
bool differ(const Tensor& a, const Tensor& b) {
  return a.numel() > 0 && amax(where(a == a, a != b, b == b)).item<bool>();  // NOLINT(misc-redundant-expression)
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
  if (!entry.defined()) return like;
  const std::string lost = first_lost(entry, like.dtype());
  if (lost.empty()) return empty_like(like).copy_(entry);
  reject(name, concat("has the value ", lost, " which ", like.dtype(), " cannot hold"));
  return like;
}

double StateLoader::number(const std::string& name) { return copy(name, ones({}, {DType::f64})).item<double>(); }

int64_t StateLoader::integer(const std::string& name, int64_t least, int64_t most) {
  const Tensor entry = find(name, {});
  if (!entry.defined()) return least;
  const auto value = entry.item<double>();
  if (!is_floating(entry.dtype()) || is_i64(value)) {
    const auto exact = entry.item<int64_t>();
    if (exact >= least && exact <= most) return exact;
  }
  reject(name, concat("is ", value, " but must be a whole number from ", least, " to ", most));
  return least;
}

void StateLoader::reject(const std::string& name, const std::string& why) {
  invalid_.push_back(concat(prefix_, name, ' ', why));
}

void StateLoader::pass_over(const std::string& ending) {
  for (const auto& entry : source_) {
    if (entry.first.starts_with(prefix_) && entry.first.ends_with(ending)) asked_.insert(entry.first);
  }
}

void StateLoader::load(const std::string& name, const Tensor& target) {
  bool is_expanded = false;
  for (int dim = 0; dim < target.rank(); ++dim) is_expanded |= target.stride(dim) == 0 && target.size(dim) > 1;
  if (is_expanded && target.numel() > 0) reject(name, "cannot be loaded into an expanded tensor");
  const Tensor entry = optional(name);
  if (entry.defined() && entry.shape() == target.shape()) {
    const NoGrad no_grad;
    if (const std::vector<std::string> ties = targets_.of(target); !ties.empty()) {
      const Tensor& other = source_.at(ties[0]);
      if (!are_tied(entry, other)) forbid_in_trace("loading two entries into one tied weight");
      if (!are_tied(entry, other) && differ(entry, other.to(entry.device())))
        reject(name, concat("differs from ", ties[0], " but is tied to it"));
    }
    targets_.add(prefix_ + name, target);
  }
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

void drop_absent_batch_counts(StateDict& targets, const StateDict& source) {
  constexpr std::string_view count = "num_batches_tracked";
  std::erase_if(targets, [&](const auto& entry) {
    const std::string& name = entry.first;
    return name.ends_with(count) && !source.contains(name) &&
           targets.contains(name.substr(0, name.size() - count.size()) + "running_mean");
  });
}

}  // namespace kiln::detail
