// A Python module keeps its own tree, as in PyTorch, with a `Node` for what C++ must know of each module. For work on a
// whole tree it makes a `Mirror`: a C++ module that holds the same tensors under the same names.

#include "kiln/nn.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <tuple>

#include "bindings.h"
#include "kiln/detail/module_slots.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"
#include "kiln/optim/clip.h"
#include "kiln/random.h"
#include "options.h"

namespace kiln::python {
namespace {

struct Slot {
  std::string name;
  Tensor* tensor;
  bool is_parameter;
};

struct Node {
  std::shared_ptr<nn::Module> module = std::make_shared<nn::Module>();
  Tensor (*forward)(const nn::Module&, const Tensor&) = nullptr;  // of a built-in layer
  std::vector<Slot> slots = {};
  std::shared_ptr<uint64_t> version = std::make_shared<uint64_t>(0);  // of its members; shared with fixed steps

  void watch() const {
    if (detail::Tracer* tracer = detail::fixed_tracer())
      tracer->guard([now = version, traced = *version] { return *now == traced; });
  }
};

template <class Layer>
Node node_of(Layer made) {
  const auto layer = std::make_shared<Layer>(std::move(made));
  Node node{layer, [](const nn::Module& module, const Tensor& x) { return static_cast<const Layer&>(module)(x); }};
  if constexpr (requires { layer->weight; }) node.slots.push_back({"weight", &layer->weight, true});
  if constexpr (requires { layer->bias; }) node.slots.push_back({"bias", &layer->bias, true});
  if constexpr (requires { layer->running_mean; }) {
    node.slots.push_back({"running_mean", &layer->running_mean, false});
    node.slots.push_back({"running_var", &layer->running_var, false});
    node.slots.push_back({"num_batches_tracked", &layer->num_batches_tracked, false});
  }
  return node;
}

Node make_layer(const std::string& kind, const py::dict& given) {
  using namespace nn;
  const Options o(kind, given);
  const auto integer = [&](const char* name) { return o.get<int64_t>(name); };
  const auto real = [&](const char* name) { return o.get<double>(name); };
  const auto flag = [&](const char* name) { return o.get<bool>(name); };
  const auto size = [&](const char* name) { return o.get<Size2d>(name); };

  if (kind == "Linear") return node_of(Linear(integer("in_features"), integer("out_features"), {flag("bias")}));
  if (kind == "Embedding")
    return node_of(Embedding(integer("num_embeddings"), integer("embedding_dim"), {o.maybe<int64_t>("padding_idx")}));
  if (kind == "Conv1d") {
    const auto length = [&](const char* name) {
      const auto sizes = o.get<Shape>(name);
      require_in(kind, sizes.rank() == 1, name, " needs one number but got ", sizes);
      return sizes[0];
    };
    return node_of(
        Conv1d(integer("in_channels"), integer("out_channels"), length("kernel_size"),
               {length("stride"), o.get<Padding>("padding"), length("dilation"), integer("groups"), flag("bias")}));
  }
  if (kind == "Conv2d") {
    return node_of(
        Conv2d(integer("in_channels"), integer("out_channels"), size("kernel_size"),
               {size("stride"), o.get<Padding>("padding"), size("dilation"), integer("groups"), flag("bias")}));
  }
  if (kind == "ConvTranspose2d") {
    return node_of(ConvTranspose2d(
        integer("in_channels"), integer("out_channels"), size("kernel_size"),
        {size("stride"), size("padding"), size("output_padding"), integer("groups"), flag("bias"), size("dilation")}));
  }
  if (kind == "LayerNorm")
    return node_of(
        LayerNorm(o.get<Shape>("normalized_shape"), {real("eps"), flag("elementwise_affine"), flag("bias")}));
  if (kind == "RMSNorm")
    return node_of(RMSNorm(o.get<Shape>("normalized_shape"), {o.maybe<double>("eps"), flag("elementwise_affine")}));
  if (kind == "BatchNorm1d" || kind == "BatchNorm2d") {
    const nn::BatchNormOptions options{real("eps"), o.maybe<double>("momentum"), flag("affine"),
                                       flag("track_running_stats")};
    if (kind == "BatchNorm1d") return node_of<BatchNorm>(BatchNorm1d(integer("num_features"), options));
    return node_of<BatchNorm>(BatchNorm2d(integer("num_features"), options));
  }
  if (kind == "GroupNorm")
    return node_of(GroupNorm(integer("num_groups"), integer("num_channels"), {real("eps"), flag("affine")}));
  if (kind == "MaxPool2d") {
    return node_of(MaxPool2d(size("kernel_size"),
                             {o.maybe<Size2d>("stride"), size("padding"), size("dilation"), flag("ceil_mode")}));
  }
  if (kind == "AvgPool2d") {
    return node_of(AvgPool2d(size("kernel_size"), {o.maybe<Size2d>("stride"), size("padding"), flag("ceil_mode"),
                                                   flag("count_include_pad")}));
  }
  if (kind == "AdaptiveAvgPool2d") return node_of(AdaptiveAvgPool2d(size("output_size")));
  if (kind == "ReLU") return node_of(ReLU());
  if (kind == "SiLU") return node_of(SiLU());
  if (kind == "Sigmoid") return node_of(Sigmoid());
  if (kind == "Tanh") return node_of(Tanh());
  if (kind == "LeakyReLU") return node_of(LeakyReLU(real("negative_slope")));
  if (kind == "GELU") return node_of(GELU({o.get<Approximation>("approximate")}));
  if (kind == "Softmax") return node_of(Softmax(integer("dim")));
  if (kind == "LogSoftmax") return node_of(LogSoftmax(integer("dim")));
  if (kind == "Dropout") return node_of(Dropout(real("p")));
  if (kind == "Flatten") return node_of(Flatten(integer("start_dim"), integer("end_dim")));
  fail("there is no layer ", kind);
}

/// For a copy of a layer, whose values come from the original: the random sequence stays where it is.
Node remake_layer(const std::string& kind, const py::dict& given) {
  const RandomState random = random_state();
  Node node = make_layer(kind, given);
  set_random_state(random);
  return node;
}

py::list slots_of(const Node& node) {
  py::list slots;
  for (const Slot& slot : node.slots) slots.append(py::make_tuple(slot.name, *slot.tensor, slot.is_parameter));
  return slots;
}

/// Notes that a member was set, to `tensor` if it is one. Each parameter has a slot in the node's module, so that an
/// optimizer learns when it is replaced.
void set_member(Node& node, const std::string& name, const Tensor& tensor, bool is_parameter) {
  auto slot = std::ranges::find(node.slots, name, &Slot::name);
  if (slot == node.slots.end() && is_parameter)
    slot = node.slots.insert(slot, {name, &node.module->add_parameter(name, {}), true});
  if (slot != node.slots.end()) {
    const bool is_frozen = tensor.defined() && !tensor.requires_grad();
    *slot->tensor = tensor;
    if (is_frozen) tensor.requires_grad_(false);  // a Parameter says that itself
  }
  ++*node.version;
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
      .def("slots", slots_of)
      .def("set_member", set_member)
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

  module.def("clip_grad_norm_", clip_grad_norm_, WithoutGil());
  module.def("clip_grad_value_", clip_grad_value_, WithoutGil());
}

}  // namespace kiln::python
