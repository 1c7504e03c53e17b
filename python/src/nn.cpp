// A Python module has a `Node`, which holds its parameters and buffers. For work on a whole tree it makes a `Mirror`: a
// C++ module that lists the same tensors under the same names.

#include <algorithm>
#include <list>
#include <map>
#include <string>
#include <tuple>

#include "bindings.h"
#include "generated.h"
#include "kiln/detail/module_slots.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"

namespace kiln::python {
namespace {

/// For a copy of a layer, whose values come from the original: the random sequence stays where it is.
Node remake_layer(const std::string& kind, const py::dict& given) {
  const RandomState random = random_state();
  Node node = make_layer(kind, given);
  set_random_state(random);
  return node;
}

using Members = std::list<nn::NamedTensor>;

Members& members_of(const Node& node, bool parameters) { return detail::ModuleSlots::own(*node.module, parameters); }

Members::iterator find_member(Members& members, const std::string& name) {
  return std::ranges::find(members, name, &nn::NamedTensor::name);
}

py::dict tensors_of(const Node& node, bool parameters) {
  node.watch();
  py::dict tensors;
  for (const auto& [name, tensor] : members_of(node, parameters)) tensors[py::str(name)] = to_python(tensor);
  return tensors;
}

/// Nothing if there is neither a parameter nor a buffer of this name.
std::optional<bool> is_parameter_in(const Node& node, const std::string& name) {
  for (const bool parameters : {true, false}) {
    Members& members = members_of(node, parameters);
    if (find_member(members, name) != members.end()) return parameters;
  }
  return {};
}

Tensor get_member(const Node& node, const std::string& name) {
  node.watch();
  for (const bool parameters : {true, false}) {
    for (const nn::NamedTensor& member : members_of(node, parameters)) {
      if (member.name == name) return member.tensor;
    }
  }
  throw py::key_error(name);
}

/// Assigns to the member's place in the module, so that a layer uses the tensor, and an optimizer learns of it.
void set_member(Node& node, const std::string& name, const Tensor& tensor, bool is_parameter) {
  Members& members = members_of(node, is_parameter);
  if (const auto old = find_member(node.removed, name); old != node.removed.end()) {
    members.splice(members.end(), node.removed, old);
  } else if (find_member(members, name) == members.end()) {
    if (is_parameter) node.module->add_parameter(name, {});
    if (!is_parameter) node.module->add_buffer(name, {});
  }
  const bool is_frozen = tensor.defined() && !tensor.requires_grad();
  find_member(members, name)->tensor = tensor;
  if (is_frozen) tensor.requires_grad_(false);  // a Parameter says that itself
}

void remove_member(Node& node, const std::string& name) {
  if (const std::optional<bool> is_parameter = is_parameter_in(node, name)) {
    Members& members = members_of(node, *is_parameter);
    node.removed.splice(node.removed.begin(), members, find_member(members, name));
    node.removed.front().tensor = Tensor();
  }
}

py::object call_in_scope(const Node& node, const py::object& forward, const py::tuple& args, const py::dict& kwargs) {
  node.watch();
  const detail::ErrorScope scope(node.module->path());
  PyObject* const result = PyObject_Call(forward.ptr(), args.ptr(), kwargs.ptr());
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

Tensor run_layer(const Node& node, const Tensor& x) {
  require(node.forward != nullptr, "this module is not a built-in layer");
  const ReleaseGil released;
  return node.forward(*node.module, x);
}

TensorList run_recurrent(const Node& node, const Tensor& x, const TensorList& state, const Tensor& lengths) {
  return dynamic_cast<const nn::Recurrent&>(*node.module).run(x, state, lengths);
}

TensorList run_cell(const Node& node, const Tensor& x, const TensorList& state) {
  return dynamic_cast<const nn::RecurrentCell&>(*node.module).run(x, state);
}

/// `inputs` are the query, key and value.
TensorList attend(const TensorList& inputs, const TensorList& weights, const Tensor& bias, int64_t heads,
                  double dropout, bool batch_first, const py::dict& given) {
  const auto options = options_from<nn::AttendOptions>("MultiheadAttention", given);
  const ReleaseGil released;
  const nn::Attended attended = detail::attend(inputs, weights, bias, {heads, dropout, batch_first}, options);
  return {attended.output, attended.weights};
}

void run_checkpointed(py::object function, const TensorList& inputs) {
  const auto run = [shared = share(std::move(function))](const TensorList& tensors) {
    return call_with_gil<TensorList>(*shared, tensors);
  };
  detail::run_checkpointed(run, inputs);
}

nn::Module mirror(const std::vector<std::tuple<std::string, Tensor, bool>>& entries) {
  nn::Module root;
  std::map<std::string, nn::Module*> modules;
  for (const auto& [name, tensor, is_parameter] : entries) {
    nn::Module* owner = &root;
    size_t start = 0;
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', start = dot + 1)) {
      nn::Module*& child = modules[name.substr(0, dot)];
      if (child == nullptr) child = &owner->add_module(name.substr(start, dot - start), nn::Module());
      owner = child;
    }
    if (is_parameter) {
      detail::ModuleSlots::list_parameter(*owner, name.substr(start), tensor);
    } else {
      owner->add_buffer(name.substr(start), {}) = tensor;
    }
  }
  return root;
}

}  // namespace

void bind_nn(py::module_& module) {
  py::class_<Node>(module, "Node")
      .def(py::init())
      .def("call", call_in_scope)
      .def("forward", run_layer)
      .def("run_recurrent", run_recurrent, WithoutGil())
      .def("run_cell", run_cell, WithoutGil())
      .def("tensors", tensors_of)
      .def("is_parameter", is_parameter_in)
      .def("get", get_member)
      .def("set", set_member)
      .def("remove", remove_member)
      .def("touch", [](const Node& node) { ++*node.version; })
      .def("watch", &Node::watch)
      .def("train", [](const Node& node, bool training) { node.module->train(training); })
      .def("is_training", [](const Node& node) { return node.module->is_training(); })
      .def("extra_repr", [](const Node& node) { return node.module->extra_repr(); })
      .def("path", [](const Node& node) { return node.module->path(); })
      .def("set_path", [](Node& node, const std::string& path) { detail::ModuleSlots::set_path(*node.module, path); });
  module.def("make_layer", make_layer);
  module.def("remake_layer", remake_layer);
  module.def("forbid_if_fixed", detail::forbid_if_fixed);

  py::class_<nn::Module>(module, "Mirror")
      .def("load_state_dict", &nn::Module::load_state_dict, WithoutGil())
      .def("to_device", py::overload_cast<Device>(&nn::Module::to), WithoutGil())
      .def("to_dtype", py::overload_cast<DType>(&nn::Module::to), WithoutGil())
      .def("to_channels_last", &nn::Module::to_channels_last, WithoutGil())
      .def("requires_grad_", &nn::Module::requires_grad_);
  module.def("mirror", mirror);
  module.def("update_moving_average", nn::update_moving_average, WithoutGil());
  module.def("attend", attend);
  module.def("run_checkpointed", run_checkpointed);
  module.def("is_recomputing", nn::is_recomputing);
}

}  // namespace kiln::python
