#pragma once

/// The functions that scripts/python_bindings.py writes from the public headers, and what they are written with.

#include <list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "kiln/detail/trace.h"
#include "options.h"

namespace kiln::python {

using io::Metadata;

inline py::object result_class(const char* name) { return py::module_::import("kiln._ops.functions").attr(name); }

/// It takes a pointer, not a lambda, so that functions of one signature share their slowly compiled binding.
template <class Result, class... Arguments>
void define(py::module_& module, const char* name, Result (*function)(Arguments...)) {
  module.def(name, function, WithoutGil());
}

inline TensorList to_list(ValuesAndIndices picked) { return {std::move(picked.values), std::move(picked.indices)}; }

/// The C++ side of one Python module.
struct Node {
  std::shared_ptr<nn::Module> module = std::make_shared<nn::Module>();  // without children
  Tensor (*forward)(const nn::Module&, const Tensor&) = nullptr;        // of a built-in layer
  std::list<nn::NamedTensor> removed = {};  // the empty places of deleted members, to which a layer still refers
  std::shared_ptr<uint64_t> version = std::make_shared<uint64_t>(0);  // of its members; shared with fixed steps

  /// Has a fixed step that is being traced depend on the members as they are.
  void watch() const {
    if (detail::Tracer* tracer = detail::fixed_tracer())
      tracer->guard([now = version, traced = *version] { return *now == traced; });
  }
};

template <class Layer>
Node node_of(Layer layer) {
  Node node{std::make_shared<Layer>(std::move(layer))};
  if constexpr (std::is_invocable_r_v<Tensor, const Layer&, const Tensor&>)
    node.forward = [](const nn::Module& module, const Tensor& x) { return static_cast<const Layer&>(module)(x); };
  return node;
}

/// The layer of this class name, from its constructor's arguments by name.
Node make_layer(const std::string& kind, const py::dict& given);

template <class Kind, class Group>
optim::Optimizer* with_group(optim::Optimizer* optimizer, const Group& group) {
  if (optimizer == nullptr) return new Kind(std::vector{group});
  dynamic_cast<Kind&>(*optimizer).add_param_group(group);
  return optimizer;
}

/// Adds a group to an optimizer of this class name and returns it, or without one returns a new one for Python to own.
/// Python fills in each group's options, so the optimizer's own defaults are never used.
optim::Optimizer* add_group(optim::Optimizer* optimizer, const std::string& kind, const TensorList& params,
                            const py::dict& given);

}  // namespace kiln::python
