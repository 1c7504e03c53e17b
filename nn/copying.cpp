#include "kiln/nn/copying.h"

#include <algorithm>
#include <unordered_map>

#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"

namespace kiln {
namespace {

template <class Entries>
bool have_equal_names(const Entries& a, const Entries& b) {
  return std::ranges::equal(a, b, {}, &Entries::value_type::name, &Entries::value_type::name);
}

Tensor copy_in_its_layout(const Tensor& x) {
  const Strides strides = is_dense(x) ? x.strides() : strides_like(x.shape(), x);
  return detail::empty_strided(x.shape(), strides, x.dtype(), x.device()).copy_(x);
}

void require_counterparts(const std::vector<nn::NamedTensor>& averages, const std::vector<nn::NamedTensor>& sources) {
  const auto describe = [](const std::vector<nn::NamedTensor>& entries, size_t i) {
    return i < entries.size() ? detail::concat(entries[i].name, ' ', entries[i].tensor.shape()) : "nothing";
  };
  for (size_t i = 0; i < std::max(averages.size(), sources.size()); ++i) {
    if (i < std::min(averages.size(), sources.size()) && averages[i].name == sources[i].name &&
        averages[i].tensor.shape() == sources[i].tensor.shape())
      continue;
    detail::fail_in("update_moving_average", "the average has ", describe(averages, i), " where the model has ",
                    describe(sources, i));
  }
}

}  // namespace

void detail::ModuleCopying::copy(const nn::Module& original, nn::Module& twin) {
  forbid_in_trace("clone");
  const NoGrad no_grad;
  std::unordered_map<const TensorImpl*, Tensor> copies;  // so that ties stay
  const auto copy_slots = [&](const nn::Module::Slots& sources, nn::Module::Slots& targets, const std::string& place) {
    auto target = targets.begin();
    for (const auto& [name, source] : sources) {
      Tensor& slot = (target++)->tensor;
      require_in("clone", !source.defined() || !slot.defined() || source.shape() == slot.shape(), name, " of ", place,
                 " has another shape in the new module. Give the arguments that it was made with, or a module of the "
                 "same build");
      if (source.defined() && !copies.contains(&impl_of(source))) copies[&impl_of(source)] = copy_in_its_layout(source);
      slot = source.defined() ? copies.at(&impl_of(source)) : Tensor();
      if (source.defined() && source.is_leaf()) slot.requires_grad_(source.requires_grad());
    }
  };
  std::vector<std::pair<const nn::Module*, nn::Module*>> waiting = {{&original, &twin}};
  while (!waiting.empty()) {
    const auto [from, to] = waiting.back();
    waiting.pop_back();
    const std::string place = from == &original ? "the module" : from->path();
    require_in("clone",
               typeid(*from) == typeid(*to) && have_equal_names(from->parameters_, to->parameters_) &&
                   have_equal_names(from->buffers_, to->buffers_) && have_equal_names(from->children_, to->children_),
               place,
               " has another type or other members than the new one. Give the arguments that it was made with, "
               "or a module of the same build");
    copy_slots(from->parameters_, to->parameters_, place);
    copy_slots(from->buffers_, to->buffers_, place);
    require_in("clone", from->extra_repr() == to->extra_repr(), place, " has the options (", from->extra_repr(),
               ") but the new one (", to->extra_repr(), ')');
    *to->training_ = from->is_training();
    for (size_t i = 0; i < from->children_.size(); ++i)
      waiting.emplace_back(from->children_[i].module.get(), to->children_[i].module.get());
  }
}

void detail::ModuleCopying::hand_over(const nn::Module& old, nn::Module& successor, const std::type_info& type) {
  forbid_if_fixed("replace");
  require_in("replace", typeid(old) == type, "the module \"", old.path(),
             "\" is of a class derived from the new one's. Use its container's replace");
  successor.path_ = old.path_;
  successor.name_children();
  // An optimizer refuses a parameter that has left its slot to a weight that no optimizer trains.
  const TensorList heirs = successor.parameters();
  const auto heir =
      std::ranges::find_if(heirs, [](const Tensor& x) { return x.requires_grad() && !impl_of(x).has_optimizer; });
  if (heir == heirs.end()) return;
  const auto slot = std::make_shared<ParameterSlot>();
  slot->weight = TensorAccess::handle(*heir);
  for (const Tensor& parameter : old.parameters()) impl_of(parameter).left_slot = slot;
}

nn::Module& nn::Module::exchange(const Module& old, std::unique_ptr<Module> module) {
  const auto child = std::ranges::find(children_, &old, [](const Child& each) { return each.module.get(); });
  require_in("replace", child != children_.end(), "the module \"", old.path(), "\" is not a child of this one");
  detail::ModuleCopying::hand_over(old, *module, typeid(old));
  child->module = std::move(module);
  return *child->module;
}

void nn::update_moving_average(Module& average, const Module& model, double decay) {
  constexpr const char* name = "update_moving_average";
  require_in(name, decay >= 0 && decay <= 1, "decay must be in [0, 1] but is ", decay);
  const std::vector<NamedTensor> means = average.named_parameters(), weights = model.named_parameters();
  const std::vector<NamedTensor> copies = average.named_buffers(), buffers = model.named_buffers();
  require_counterparts(means, weights);
  require_counterparts(copies, buffers);
  for (const auto& [key, tensor] : means) {
    require_in(name, size_of(tensor.dtype()) >= 4, "the average's ", key, " is ", tensor.dtype(),
               ", in which small steps are rounded away. Convert the average to f32");
  }
  const NoGrad no_grad;
  for (size_t i = 0; i < means.size(); ++i) {
    const Tensor& value = means[i].tensor;
    value.copy_(lerp(value, weights[i].tensor.to(value.device()).to(value.dtype()), 1 - decay));
  }
  for (size_t i = 0; i < copies.size(); ++i) copies[i].tensor.copy_(buffers[i].tensor);
}

}  // namespace kiln
