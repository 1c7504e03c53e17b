#include "kiln/nn/module.h"

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "kiln/nn/module_list.h"
#include "kiln/ops/arrange.h"
#include "state_loading.h"

namespace kiln::nn {
namespace {

std::string join(const std::string& path, const std::string& name) { return path.empty() ? name : path + '.' + name; }

std::vector<NamedTensor> without_repeats(std::vector<NamedTensor> entries) {
  std::unordered_set<const detail::TensorImpl*> seen;
  std::erase_if(entries, [&](const NamedTensor& entry) { return !seen.insert(&detail::impl_of(entry.tensor)).second; });
  return entries;
}

TensorList without_names(std::vector<NamedTensor> entries) {
  TensorList list;
  for (NamedTensor& entry : entries) list.push_back(std::move(entry.tensor));
  return list;
}

/// Gives each tensor, and its gradient, the contents that `convert` makes of it.
void convert_all(std::vector<NamedTensor> entries, const std::function<Tensor(const Tensor&)>& convert) {
  struct Change {
    Tensor tensor, contents, gradient;
  };
  detail::forbid_in_trace("Module::to");
  const NoGrad no_grad;
  // Every copy is made before the first is used, so that running out of memory leaves the module whole.
  std::vector<Change> changes;
  for (const NamedTensor& entry : without_repeats(std::move(entries))) {
    Tensor contents = convert(entry.tensor);
    if (contents.is_same(entry.tensor)) continue;
    // A copy of a weight for one channel forgets the stride that marks it as channels-last.
    if (is_channels_last(entry.tensor) && entry.tensor.stride(1) == 1) contents = to_channels_last(contents);
    const Tensor gradient = entry.tensor.grad();
    changes.push_back({entry.tensor, contents, gradient.defined() ? convert(gradient) : Tensor()});
  }
  for (const Change& change : changes) {
    detail::replace_contents(change.tensor, change.contents);
    if (change.gradient.defined()) change.tensor.set_grad(change.gradient);
  }
}

}  // namespace

Module& Module::operator=(Module&& other) noexcept {
  parameters_ = std::move(other.parameters_);
  parameter_slots_ = std::move(other.parameter_slots_);
  buffers_ = std::move(other.buffers_);
  training_ = std::move(other.training_);
  children_ = std::move(other.children_);
  name_children();
  return *this;
}

void Module::check_name(const char* function, const std::string& name) const {
  require_in(function, !name.empty() && name.find('.') == std::string::npos,
             "a name must not be empty or hold a dot, but got \"", name, "\"");
  const auto has_name = [&](const auto& entries) {
    return std::any_of(entries.begin(), entries.end(), [&](const auto& entry) { return entry.name == name; });
  };
  require_in(function, !has_name(parameters_) && !has_name(buffers_) && !has_name(children_), "the name \"", name,
             "\" is taken in this module");
}

void Module::name_children() {
  for (const Child& child : children_) {
    child.module->path_ = join(path_, child.name);
    child.module->name_children();
  }
}

Module& Module::adopt(std::string name, std::unique_ptr<Module> module) {
  check_name("add_module", name);
  module->path_ = join(path_, name);
  module->name_children();
  children_.push_back({std::move(name), std::move(module)});
  return *children_.back().module;
}

Tensor& Module::add_parameter(std::string name, Tensor value) {
  check_name("add_parameter", name);
  if (value.defined()) {
    require_in("add_parameter", is_floating(value.dtype()), name, " must be floating but is ", value.dtype(),
               ": use add_buffer");
    require_in("add_parameter", value.is_leaf(), name, " is the recorded result of an op: detach it");
    value.requires_grad_();
  }
  detail::ParameterSlot& slot = *parameter_slots_.emplace_back(std::make_shared<detail::ParameterSlot>());
  parameters_.push_back({std::move(name), {}});
  detail::TensorAccess::place_in(parameters_.back().tensor, slot);
  return parameters_.back().tensor = std::move(value);
}

Tensor& Module::add_buffer(std::string name, Tensor value) {
  check_name("add_buffer", name);
  require_in("add_buffer", !value.defined() || !value.requires_grad(), name,
             " requires a gradient: detach it, or use add_parameter");
  buffers_.push_back({std::move(name), std::move(value)});
  return buffers_.back().tensor;
}

void Module::collect(Slots Module::*slots, const std::string& prefix, std::vector<NamedTensor>& found) const {
  for (const auto& [name, tensor] : this->*slots) {
    if (tensor.defined()) found.push_back({join(prefix, name), tensor});
  }
  for (const Child& child : children_) child.module->collect(slots, join(prefix, child.name), found);
}

std::vector<NamedTensor> Module::named_state() const {
  std::vector<NamedTensor> found;
  collect(&Module::parameters_, "", found);
  collect(&Module::buffers_, "", found);
  return found;
}

std::vector<NamedTensor> Module::named_parameters() const {
  std::vector<NamedTensor> found;
  collect(&Module::parameters_, "", found);
  return without_repeats(std::move(found));
}

std::vector<NamedTensor> Module::named_buffers() const {
  std::vector<NamedTensor> found;
  collect(&Module::buffers_, "", found);
  return without_repeats(std::move(found));
}

TensorList Module::parameters() const { return without_names(named_parameters()); }

TensorList Module::buffers() const { return without_names(named_buffers()); }

int64_t Module::parameter_count() const {
  int64_t count = 0;
  for (const Tensor& parameter : parameters()) count += parameter.numel();
  return count;
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const auto& [name, tensor] : named_state()) state.emplace(name, tensor.detach());
  return state;
}

void Module::load_state_dict(const StateDict& state) {
  StateDict targets = state_dict();
  detail::drop_absent_batch_counts(targets, state);
  detail::StateLoader loader("load_state_dict", state);
  loader.load(targets);
  loader.commit();
}

void Module::to(Device device) {
  convert_all(named_state(), [&](const Tensor& tensor) { return tensor.to(device); });
}

void Module::to(DType dtype) {
  require_in("Module::to", is_floating(dtype), "needs a floating dtype but got ", dtype);
  convert_all(named_state(),
              [&](const Tensor& tensor) { return is_floating(tensor.dtype()) ? tensor.to(dtype) : tensor; });
}

void Module::to_channels_last() {
  convert_all(named_state(),
              [](const Tensor& tensor) { return tensor.rank() == 4 ? kiln::to_channels_last(tensor) : tensor; });
}

void Module::train(bool training) {
  detail::forbid_if_fixed(training ? "Module::train" : "Module::eval");
  if (training_ != nullptr) *training_ = training;
  for (const Child& child : children_) child.module->train(training);
}

bool Module::is_training() const {
  require_in("is_training", training_ != nullptr, "this module was moved from");
  if (detail::Tracer* tracer = detail::fixed_tracer()) {
    tracer->guard([mode = training_, traced = *training_] { return *mode == traced; });
  }
  return *training_;
}

void Module::zero_grad() {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

void Module::requires_grad_(bool value) {
  for (const Tensor& parameter : parameters()) parameter.requires_grad_(value);
}

}  // namespace kiln::nn

void kiln::detail::fail_module_index(size_t index, size_t size) {
  fail("ModuleList: there is no module ", index, " among ", size);
}
