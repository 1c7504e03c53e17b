// An optimizer's state as named entries, for `state_dict` and for checkpoints.
#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "kiln/detail/trace.h"
#include "kiln/optim/optimizer.h"
#include "optim/options.h"
#include "state_loading.h"

namespace kiln::optim {
namespace {

using detail::StateLoader;

std::string group_key(size_t group, const char* entry) { return "param_groups." + std::to_string(group) + '.' + entry; }

/// What each parameter's entries start with. Without `names` it is "state.0", "state.1" and so on. With them it is
/// "state.head.weight", and "unnamed.0" for the first that has no name. A tied parameter takes the first of its names,
/// or else the one under which `loader` has it.
std::vector<std::string> labels_of(const TensorList& parameters, const detail::TensorNames* names,
                                   const StateLoader* loader = nullptr) {
  std::vector<std::string> labels;
  std::set<std::string> taken;  // two parameters may share their elements, and so their names
  size_t numbered = 0;
  for (const Tensor& parameter : parameters) {
    std::string label;
    for (const std::string& name : names != nullptr ? names->of(parameter) : std::vector<std::string>()) {
      const std::string candidate = "state." + name;
      if (taken.contains(candidate)) continue;
      const bool is_in_file = loader != nullptr && loader->has(candidate + ".group");
      if (label.empty() || is_in_file) label = candidate;
      if (is_in_file) break;
    }
    if (label.empty()) label = (names != nullptr ? "unnamed." : "state.") + std::to_string(numbered++);
    taken.insert(label);
    labels.push_back(std::move(label));
  }
  return labels;
}

double read_rate(StateLoader& loader, const std::string& key) {
  const double lr = loader.number(key);
  if (!is_valid_option(lr)) loader.reject(key, detail::concat("is ", lr, ", which is no learning rate"));
  return lr;
}

}  // namespace

std::string Optimizer::state_key(const std::string& label, const Slot& slot, size_t entry) const {
  const std::vector<std::string>& moments = moment_names_[slot.group];
  return label + '.' + (entry == 0 ? "step" : entry <= moments.size() ? moments[entry - 1] : "master_copy");
}

StateDict Optimizer::state_under(const detail::TensorNames* names) const {
  StateDict state;
  for (size_t group = 0; group < lrs_.size(); ++group) {
    state.emplace(group_key(group, "lr"), full({}, lrs_[group], {DType::f64}));
    if (is_scheduled_) state.emplace(group_key(group, "initial_lr"), full({}, initial_lrs_[group], {DType::f64}));
  }
  const std::vector<std::string> labels = labels_of(parameters(), names);
  for (size_t i = 0; i < slots_.size(); ++i) {
    const Slot& slot = slots_[i];
    if (names != nullptr) state.emplace(labels[i] + ".group", full({}, static_cast<int64_t>(slot.group)));
    for (size_t j = 0; j < slot.state.size(); ++j) state.emplace(state_key(labels[i], slot, j), slot.state[j].detach());
  }
  add_other_state(state, labels);
  return state;
}

StateDict Optimizer::state_dict() const {
  detail::forbid_in_trace("Optimizer::state_dict");
  return state_under(nullptr);
}

void Optimizer::load_state_dict(const StateDict& state) {
  detail::forbid_in_trace("Optimizer::load_state_dict");
  detail::load_part(*this, state);
}

void Optimizer::stage(StateLoader& loader) {
  const std::vector<std::string> labels = labels_of(parameters(), loader.parameter_names, &loader);
  stage_groups(loader, labels);
  for (size_t i = 0; i < slots_.size(); ++i) stage_slot(loader, labels[i], slots_[i]);
  stage_other_state(loader, labels);
}

/// Each group takes the rates of the saved group that held its parameters, or if the entries do not say, of its number.
void Optimizer::stage_groups(StateLoader& loader, const std::vector<std::string>& labels) {
  const size_t count = lrs_.size();
  const bool is_scheduled = loader.has(group_key(0, "initial_lr"));
  std::vector<std::pair<double, double>> rates;  // current and initial
  for (size_t group = 0; group < count; ++group) {
    const double lr = read_rate(loader, group_key(group, "lr"));
    rates.emplace_back(lr, is_scheduled ? read_rate(loader, group_key(group, "initial_lr")) : lr);
  }

  std::vector<size_t>& saved = loader.saved_groups[this];
  saved.resize(count);
  std::iota(saved.begin(), saved.end(), 0);
  std::vector<std::string> first_labels(count);
  for (size_t i = 0; i < slots_.size(); ++i) {
    const std::string key = labels[i] + ".group";
    if (!loader.has(key)) continue;
    const size_t group = slots_[i].group;
    const auto from = static_cast<size_t>(loader.integer(key, 0, std::ssize(lrs_) - 1));
    if (first_labels[group].empty()) {
      first_labels[group] = labels[i];
      saved[group] = from;
    } else if (rates[from] != rates[saved[group]]) {
      loader.reject(key, detail::concat("is ", from, " (but the parameter now shares a group with ",
                                        first_labels[group], " of group ", saved[group], " which had another rate)"));
    }
  }
  // A parameter that was never stepped has no other entry, and may have left the optimizer since.
  if (loader.parameter_names != nullptr) loader.pass_over(".group");

  std::vector<double> lrs, initial_lrs;
  for (const size_t from : saved) {
    lrs.push_back(rates[from].first);
    initial_lrs.push_back(rates[from].second);
  }
  stage_lrs(loader, std::move(lrs), std::move(initial_lrs), is_scheduled);
}

void Optimizer::stage_lrs(StateLoader& loader, std::vector<double> lrs, std::vector<double> initial_lrs,
                          bool is_scheduled) {
  for (const Tensor& copy : lr_copies_) loader.write(copy, rates_like(lrs, copy.options()));
  loader.then([this, now = std::move(lrs), initial = std::move(initial_lrs), is_scheduled]() mutable {
    lrs_.swap(now);
    initial_lrs_.swap(initial);
    is_scheduled_ = is_scheduled;
  });
}

/// The state may have been saved for another dtype, so a master copy need be neither there nor of use.
void Optimizer::stage_slot(StateLoader& loader, const std::string& label, Slot& slot) const {
  const size_t master = 1 + moment_names_[slot.group].size();
  const auto key = [&](size_t entry) { return state_key(label, slot, entry); };
  bool is_given = false;
  for (size_t j = 0; j <= master; ++j) is_given |= loader.has(key(j));
  if (!is_given && slot.state.empty()) return;

  TensorList loaded = completed_state(slot, {});
  if (is_given) {
    loaded[0].fill_(loader.integer(key(0)));
    const size_t given = loader.optional(key(master)).defined() ? loaded.size() : master;
    for (size_t j = 1; j < given; ++j) loaded[j] = loader.copy(key(j), loaded[j]);
  }
  if (slot.state.empty()) {
    loader.then([&slot, loaded]() mutable { slot.state.swap(loaded); });
  } else {
    prepare_state(slot);
    for (size_t j = 0; j < loaded.size(); ++j) loader.write(slot.state[j], loaded[j]);
  }
}

}  // namespace kiln::optim
