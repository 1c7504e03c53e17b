#include "kiln/optim/optimizer.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/layout.h"
#include "kiln/ops/factory.h"
#include "optim/options.h"
#include "optim/whole_step.h"

namespace kiln::optim {
namespace {

bool has_master_copy(const Tensor& parameter) { return size_of(parameter.dtype()) == 2; }

bool is_alike(const Tensor& a, const Tensor& b) { return a.device() == b.device() && a.dtype() == b.dtype(); }

/// A moment lies in memory as its parameter does, so that a kernel walks both together.
Tensor empty_moment(const Tensor& parameter) {
  return detail::empty_strided(parameter.shape(), strides_like(parameter.shape(), parameter),
                               compute_dtype(parameter.dtype()), parameter.device());
}

bool suits(const Tensor& moment, const Tensor& parameter) {
  return moment.device() == parameter.device() && moment.dtype() == compute_dtype(parameter.dtype()) &&
         moment.strides() == strides_like(parameter.shape(), parameter);
}

/// Whether an assignment gave the parameter's place in its module to a weight that nothing would train.
bool was_replaced(const Tensor& parameter) {
  const std::shared_ptr<detail::ParameterSlot>& slot = detail::impl_of(parameter).left_slot;
  const std::shared_ptr<detail::TensorImpl> weight = slot != nullptr ? slot->weight.lock() : nullptr;
  return weight != nullptr && weight->requires_grad && !weight->has_optimizer;
}

/// It never throws OutOfMemory, which would leave a schedule a step behind the weights.
void write_rates(const TensorList& copies, const std::vector<double>& lrs) {
  const auto write_each = [&](const auto& write) {
    detail::run_all_or_none([&] {
      for (size_t i = 0; i < copies.size(); ++i) write(i);
    });
  };
  if (std::ranges::all_of(lrs, [&](double lr) { return lr == lrs[0]; }))
    return write_each([&](size_t i) { copies[i].fill_(lrs[0]); });
  try {
    TensorList uploaded;
    for (const Tensor& copy : copies) uploaded.push_back(rates_like(lrs, copy.options()));
    write_each([&](size_t i) { copies[i].copy_(uploaded[i]); });
  } catch (const OutOfMemory&) {  // a launch for each group needs no memory
    write_each([&](size_t i) {
      for (int64_t group = 0; group < std::ssize(lrs); ++group) copies[i][group].fill_(lrs[group]);
    });
  }
}

}  // namespace

Optimizer::Optimizer(const char* name) : name_(name), has_same_groups_(std::make_shared<bool>(true)) {
  detail::forbid_in_trace(name);
}

void Optimizer::add_group(const TensorList& parameters, double lr, std::vector<std::string> moment_names) {
  detail::forbid_in_trace("add_param_group");
  check_option(name_, "lr", lr);
  std::set<std::string> names = {"step", "group", "master_copy"};  // the other entries of a parameter's state
  for (const std::string& name : moment_names) {
    require_in(name_, !name.empty() && name.find('.') == std::string::npos && names.insert(name).second, '"', name,
               "\" cannot name a state: it is empty, repeated, has a dot, or is step, group or master_copy");
  }
  const size_t group = lrs_.size();
  const std::string where = group == 0 ? "" : detail::concat(" of group ", group);
  std::unordered_map<const detail::TensorImpl*, size_t> group_of;
  for (const Slot& slot : slots_) group_of.emplace(&detail::impl_of(slot.parameter), slot.group);
  std::vector<Slot> added;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    require_in(name_, parameter.defined(), "parameter ", i, where, " is undefined");
    require_in(name_, is_floating(parameter.dtype()), "parameter ", i, where, " must be floating but is ",
               parameter.dtype());
    require_in(name_, parameter.is_leaf(), "parameter ", i, where,
               " is the recorded result of an op, which gets no gradient: call requires_grad_ after `to` and the like");
    const auto [known, is_new] = group_of.emplace(&detail::impl_of(parameter), group);
    require_in(name_, known->second == group, "parameter ", i, where, " is in group ", known->second, " too");
    if (is_new) added.push_back({parameter, group});
  }
  slots_.insert(slots_.end(), added.begin(), added.end());
  for (const Slot& slot : added) detail::impl_of(slot.parameter).has_optimizer = true;
  moment_names_.push_back(std::move(moment_names));
  lrs_.push_back(lr);
  initial_lrs_.push_back(lr);
  lr_copies_.clear();
  *std::exchange(has_same_groups_, std::make_shared<bool>(true)) = false;
}

void Optimizer::guard_groups() const {
  if (detail::Tracer* tracer = detail::fixed_tracer()) tracer->guard([same = has_same_groups_] { return *same; });
}

TensorList Optimizer::parameters() const {
  guard_groups();
  TensorList list;
  list.reserve(slots_.size());
  for (const Slot& slot : slots_) list.push_back(slot.parameter);
  return list;
}

size_t Optimizer::state_size(const Slot& slot) const {
  return 1 + moment_names_[slot.group].size() + (has_master_copy(slot.parameter) ? 1 : 0);
}

/// Adds zeros for what `state` lacks, and drops the master copy of a parameter that is no longer 16-bit. Zeros serve as
/// a master copy too, since a step takes from the parameter each element that does not round to it.
TensorList Optimizer::completed_state(const Slot& slot, TensorList state) const {
  if (state.empty()) state.push_back(zeros({}, {DType::i64, slot.parameter.device()}));
  while (state.size() < state_size(slot)) state.push_back(empty_moment(slot.parameter).fill_(0));
  state.resize(state_size(slot));
  return state;
}

/// State outlasts a step, so it is made for real even while one is traced.
void Optimizer::prepare_state(Slot& slot) const {
  const detail::TracerScope untraced(nullptr);
  if (slot.state.size() != state_size(slot)) slot.state = completed_state(slot, slot.state);
  if (slot.state[0].device() != slot.parameter.device()) slot.state[0] = slot.state[0].to(slot.parameter.device());
  for (auto moment = slot.state.begin() + 1; moment != slot.state.end(); ++moment) {
    if (!suits(*moment, slot.parameter)) *moment = empty_moment(slot.parameter).copy_(*moment);
  }
}

Tensor Optimizer::lr_for(const Slot& slot) {
  const TensorOptions options = {compute_dtype(slot.parameter.dtype()), slot.parameter.device()};
  auto copy = std::ranges::find_if(lr_copies_, [&](const Tensor& rates) {
    return rates.device() == options.device && rates.dtype() == options.dtype;
  });
  if (copy == lr_copies_.end()) {
    const detail::TracerScope untraced(nullptr);
    copy = lr_copies_.insert(copy, rates_like(lrs_, options));
  }
  return (*copy)[static_cast<int64_t>(slot.group)];
}

void Optimizer::step_unless(const Tensor& skip) {
  struct Batch {
    size_t group;
    TensorList inputs;  // the learning rate, a parameter, and so on
  };
  const detail::PhaseScope phase(Phase::update);
  const NoGrad no_grad;
  guard_groups();
  std::vector<Batch> updates;
  for (Slot& slot : slots_) {
    require_in(name_, !was_replaced(slot.parameter), "parameter ", &slot - slots_.data(), ' ', slot.parameter.shape(),
               " was replaced in its module by an assignment, and no optimizer holds the new weight. Make another "
               "optimizer, add a group, or write the values with copy_ instead");
    Tensor gradient = slot.parameter.grad();
    if (!gradient.defined()) continue;
    if (skip.defined()) {
      require_in(name_, skip.device() == slot.parameter.device(), "a parameter is on ", slot.parameter.device(),
                 " but the flag that skips the step is on ", skip.device());
    }
    prepare_state(slot);
    auto call = std::ranges::find_if(updates, [&](const Batch& other) {
      return other.group == slot.group && is_alike(other.inputs[1], slot.parameter);
    });
    if (call == updates.end()) call = updates.insert(call, {slot.group, {lr_for(slot)}});
    call->inputs.push_back(slot.parameter);
    call->inputs.push_back(std::move(gradient));
    call->inputs.insert(call->inputs.end(), slot.state.begin(), slot.state.end());
  }
  Writes writes;
  run_whole_step(*this, [&] {
    for (auto& [group, inputs] : updates) {
      if (skip.defined()) inputs.push_back(skip);
      update_together(group, std::move(inputs), writes);
    }
  });
  if (writes.empty()) return;
  detail::run_all_or_none([&] {
    for (const auto& [target, value] : writes) target.copy_(value);
  });
}

void Optimizer::zero_grad() {
  guard_groups();
  for (const Slot& slot : slots_) slot.parameter.set_grad({});
}

double Optimizer::lr(size_t group) const {
  require_in("lr", group < lrs_.size(), "there is no group ", group, " among the optimizer's ", lrs_.size());
  return lrs_[group];
}

void Optimizer::set_lr(double lr) { set_lrs(std::vector(lrs_.size(), lr)); }

void Optimizer::set_lrs(const std::vector<double>& lrs) {
  detail::forbid_if_fixed("set_lr");
  require_in("set_lrs", lrs.size() == lrs_.size(), "got ", lrs.size(), " rates for ", lrs_.size(), " groups");
  for (const double lr : lrs) check_option("set_lr", "lr", lr);
  if (detail::Tracer* tracer = detail::current_tracer()) {
    tracer->on_failure([this, old = lrs_, initial = initial_lrs_] {
      set_lrs(old);
      initial_lrs_ = initial;
    });
  }
  write_rates(lr_copies_, lrs);
  initial_lrs_ = lrs_ = lrs;
}

void Optimizer::set_group_lr(size_t group, double lr) {
  require_in("set_group_lr", group < lrs_.size(), "there is no group ", group, " among the optimizer's ", lrs_.size());
  std::vector<double> lrs = lrs_, initial_lrs = initial_lrs_;
  lrs[group] = initial_lrs[group] = lr;
  set_lrs(lrs);
  initial_lrs_.swap(initial_lrs);
}

}  // namespace kiln::optim
