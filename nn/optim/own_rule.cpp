// How a step runs a rule that is written in ops: it keeps the count, the master copy and a skipped step out of its way.
#include <algorithm>

#include "kiln/autocast.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/compare.h"
#include "kiln/optim/optimizer.h"

namespace kiln::optim {

void Optimizer::update(Update& /*given*/) const {
  detail::fail_in(name_, "has no rule: override `void update(optim::Update&) const`");
}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
void Optimizer::update_together(size_t group, TensorList inputs, Writes& writes) const {
  const Autocast off(std::nullopt);
  const auto each = std::ssize(moment_names_[group]) + (size_of(inputs[1].dtype()) == 2 ? 4 : 3);
  const Tensor skip = (std::ssize(inputs) - 1) % each != 0 ? inputs.back() : Tensor();
  if (skip.defined()) {
    require_in(name_, skip.rank() == 0 && skip.dtype() == DType::boolean, "the flag that skips the step is ",
               skip.dtype(), ' ', skip.shape(), " but must be bool []");
  }
  std::vector<TensorList> owns;
  TensorList counts;
  std::vector<Update> all;
  for (auto own = inputs.begin() + 1; inputs.end() - own >= each; own += each)
    all.push_back(
        update_of(group, inputs[0], owns.emplace_back(own, own + each), counts.emplace_back(own[2] + 1), skip));
  update_each(all);
  for (size_t i = 0; i < all.size(); ++i) {
    all[i].group = group;
    add_writes(std::exchange(all[i], {}), owns[i], counts[i], skip, writes);
  }
}

void Optimizer::update_each(std::vector<Update>& all) const {
  for (Update& given : all) update(given);
}

Update Optimizer::update_of(size_t group, const Tensor& lr, const TensorList& own, const Tensor& count,
                            const Tensor& skip) const {
  const std::vector<std::string>& names = moment_names_[group];
  const Tensor parameter = own[0].detach();
  const bool has_master = parameter.dtype() != lr.dtype();
  // A master copy that does not round to the parameter is new, or the parameter was written since.
  const Tensor value = has_master
                           ? where(own.back().to(parameter.dtype()) == parameter, own.back(), parameter.to(lr.dtype()))
                           : parameter;
  const auto lent = [&](const Tensor& tensor) { return skip.defined() ? tensor.clone() : tensor.detach(); };
  Update given{group, lent(value), own[1].to(lr.dtype()), lr.clone(), count.to(lr.dtype()), {}};
  for (size_t i = 0; i < names.size(); ++i) given.state.push_back(lent(own[3 + i]));
  return given;
}

void Optimizer::add_writes(const Update& given, const TensorList& own, const Tensor& count, const Tensor& skip,
                           Writes& writes) const {
  const std::vector<std::string>& names = moment_names_[given.group];
  require_in(name_, given.state.size() == names.size(), "the rule left ", given.state.size(), " states, not ",
             names.size());
  const auto write = [&](const Tensor& target, const Tensor& result, std::string_view what) {
    require_in(name_, result.defined(), "the rule left the ", what, " undefined");
    require_in(name_, result.shape() == target.shape() && result.device() == target.device(), "the rule gave ",
               result.shape(), " on ", result.device(), " for the ", what, ", which is ", target.shape(), " on ",
               target.device());
    const auto holds_result = [&](const Tensor& held) {
      return &detail::storage_of(held) == &detail::storage_of(result);
    };
    if (holds_result(target) && detail::Layout(detail::impl_of(result)) == detail::impl_of(target)) return;  // in place
    if (skip.defined()) {
      writes.emplace_back(target, where(skip, target, result.to(target.dtype())));
    } else {
      writes.emplace_back(target, std::ranges::any_of(own, holds_result) ? result.clone() : result);
    }
  };
  write(own[0].detach(), given.parameter, "parameter");
  write(own[2], count, "step");
  for (size_t i = 0; i < names.size(); ++i) write(own[3 + i], given.state[i], names[i]);
  if (size_of(own[0].dtype()) == 2) write(own.back(), given.parameter, "parameter");
}

}  // namespace kiln::optim
