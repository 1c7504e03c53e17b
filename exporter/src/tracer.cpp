#include "tracer.h"

#include <algorithm>
#include <utility>

#include "kiln/autocast.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/grad_mode.h"

namespace kiln::exporter {

using detail::impl_of;

namespace {

bool lies_alike(const Tensor& a, const Tensor& b) {
  return impl_of(a).storage == impl_of(b).storage && static_cast<const detail::Layout&>(impl_of(a)) == impl_of(b);
}

/// NumPy and most programs have f16, but not bf16.
DType port_dtype(DType dtype) { return dtype == DType::bf16 ? DType::f32 : dtype; }

constexpr const char* holds_no_state =
    ", but an ONNX model keeps nothing between runs. Take such state as an input, and return its new value";

}  // namespace

/// While it lives, calls come from rules, and not from the model.
class GraphTracer::Translating {
 public:
  Translating(GraphTracer& tracer, const Call* call, Device device)
      : tracer_(tracer), outermost_(tracer.outermost_), device_(std::exchange(tracer.device_, device)) {
    if (outermost_ == nullptr) tracer.outermost_ = call;
  }
  ~Translating() {
    tracer_.outermost_ = outermost_;
    tracer_.device_ = device_;
  }
  Translating(const Translating&) = delete;
  Translating& operator=(const Translating&) = delete;

 private:
  GraphTracer& tracer_;
  const Call* outermost_;
  Device device_;
  NoGrad no_grad_;
  Autocast no_autocast_{std::nullopt};
};

Graph GraphTracer::trace(const Subject& subject, const std::vector<Shape>& shapes, std::vector<int64_t>& counts) {
  GraphTracer tracer(subject, counts);
  try {
    const detail::TracerScope scope(&tracer);
    for (size_t i = 0; i < shapes.size(); ++i)
      tracer.add_node({Node::Kind::input, port_dtype(subject.examples[i].dtype()), shapes[i]});
    TensorList inputs;
    for (int i = 0; i < std::ssize(shapes); ++i) inputs.push_back(tracer.add_input(subject.examples[i], shapes[i], i));
    for (const Tensor& output : subject.function(inputs)) {
      if (!output.defined()) continue;
      const Translating translating(tracer, nullptr, output.device());
      tracer.graph_.outputs.push_back(tracer.cast(tracer.read(output), port_dtype(output.dtype())));
    }
  } catch (const std::exception&) {
    if (tracer.refusal_.empty()) throw;
  }
  if (!tracer.refusal_.empty()) throw Refusal("export_onnx: " + tracer.refusal_);
  return std::move(tracer.graph_);
}

/// A stand-in whose dimensions lie in the example's order, so that the same views are possible.
Tensor GraphTracer::add_input(const Tensor& example, const Shape& shape, int input) {
  const Shape order = detail::memory_order(example);
  Strides strides = shape;
  for (int64_t i = shape.rank() - 1, stride = 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  const Tensor stand_in = detail::empty_strided(shape, strides, example.dtype(), example.device());
  add_place({stand_in, cast(input, file_dtype(example.dtype()))});
  return stand_in.requires_grad_(example.requires_grad());
}

void GraphTracer::refuse(const std::string& reason) {
  if (refusal_.empty()) refusal_ = outermost_ != nullptr ? detail::in_context(outermost_->op().name(), reason) : reason;
  throw Error(refusal_);
}

void GraphTracer::forbid(const char* function) {
  refuse(detail::in_context(function, "cannot be exported: a trace has no values, and the file holds no host code"));
}

void GraphTracer::note_replaced(const std::string& name, const Tensor& old) {
  const Memory& memory = memory_of(old);
  if (!memory.is_own && !memory.places.empty()) refuse("the model reads and then replaces " + name + holds_no_state);
}

// Nodes

int GraphTracer::add_node(Node value) {
  value.call = outermost_ != nullptr ? outermost_->op().name() : "an input or a result";
  value.module = detail::current_module();
  graph_.nodes.push_back(std::move(value));
  return static_cast<int>(graph_.nodes.size()) - 1;
}

int GraphTracer::cast(int value, DType dtype) {
  if (at(value).dtype == dtype) return value;
  return add_node({Node::Kind::op, dtype, at(value).shape, "Cast", {value}, {{"to", dtype}}});
}

Tensor GraphTracer::add_value(Node value) {
  const Tensor tensor = empty(value.shape, {value.dtype, device_});
  return add_place({tensor, add_node(std::move(value))}).tensor;
}

int64_t GraphTracer::count_nonzero(const Tensor& x) {
  const Translating translating(*this, nullptr, x.device());
  const int value = read(x);
  const auto is_same = [&](int other) { return is_same_value(graph_, value, other); };
  const size_t index = std::ranges::find_if(counted_, is_same) - counted_.begin();
  if (index == counted_.size()) counted_.push_back(value);
  if (index == counts_.size()) counts_.push_back(2);
  return counts_[index];
}

// Tensors

GraphTracer::Memory& GraphTracer::memory_of(const Tensor& tensor) {
  const std::shared_ptr<detail::Storage>& storage = impl_of(tensor).storage;
  return memories_.try_emplace(storage.get(), Memory{storage}).first->second;
}

void GraphTracer::adopt(const std::shared_ptr<detail::Storage>& storage) { memories_[storage.get()] = {storage, true}; }

void GraphTracer::add_constant(const Tensor& tensor) {
  memory_of(tensor).is_own = true;
  add_place({tensor});
}

GraphTracer::Place& GraphTracer::add_place(Place place) {
  Place& added = places_.emplace_back(std::move(place));
  memory_of(added.tensor).places.push_back(&added);
  place_of_[&impl_of(added.tensor)] = &added;
  return added;
}

/// `detach` calls it. Where a size is 1, the layout alone would not say which view its result stands for.
void GraphTracer::observe(const Tensor& tensor) {
  if (const auto known = place_of_.find(&impl_of(tensor)); known != place_of_.end())
    memory_of(tensor).last_detached = known->second;
}

GraphTracer::Place& GraphTracer::place_of(const Tensor& tensor) {
  if (const auto known = place_of_.find(&impl_of(tensor)); known != place_of_.end()) return *known->second;
  const Memory& memory = memory_of(tensor);
  if (memory.last_detached != nullptr && lies_alike(memory.last_detached->tensor, tensor)) return *memory.last_detached;
  for (Place* place : memory.places) {
    if (lies_alike(place->tensor, tensor)) return *place;  // as the tape keeps it
  }
  if (memory.is_own && !memory.places.empty()) refuse("reads a view that no op has made");
  return add_place({tensor});
}

std::string GraphTracer::name_of(const Tensor& weight) const {
  const auto is_it = [&](const nn::NamedTensor& named) { return lies_alike(named.tensor, weight); };
  const auto found = std::ranges::find_if(subject_.weights, is_it);
  return found != subject_.weights.end() ? found->name : std::string();
}

/// A small constant without a name counts as numbers, since it may hold a size.
int GraphTracer::read_constant(const Tensor& tensor) {
  Node value{Node::Kind::weight, file_dtype(tensor.dtype()), tensor.shape(), name_of(tensor)};
  if (!value.name.empty() || tensor.numel() > max_rank) {
    value.weight = tensor.detach();
    return add_node(std::move(value));
  }
  const detail::TracerScope untraced(nullptr);
  value.kind = Node::Kind::numbers;
  if (is_floating(tensor.dtype())) {
    std::ranges::copy(tensor.to_vector<double>(), std::back_inserter(value.numbers));
  } else {
    std::ranges::copy(tensor.to_vector<int64_t>(), std::back_inserter(value.numbers));
  }
  return add_node(std::move(value));
}

int GraphTracer::read(const Tensor& tensor) {
  Place& place = place_of(tensor);
  const Memory& memory = memory_of(tensor);
  if (place.node == withheld) refuse("reads what an op keeps only for its gradient");
  if (place.call != nullptr && (place.node == unset || place.writes_seen != memory.writes)) {
    place.node = read(view_of(place, place.call->input(0)));
    place.writes_seen = memory.writes;
  } else if (place.node == unset && memory.storage->data() != nullptr) {
    place.node = read_constant(tensor);
  } else if (place.node == unset) {
    if (!memory.is_own && tensor.numel() > 0)
      refuse(std::string("the model keeps a tensor that it made for its next call") + holds_no_state);
    place.node = read(zeros(tensor.shape(), tensor.options()));  // for `empty`
  }
  return place.node;
}

Tensor GraphTracer::view_of(const Place& place, const Tensor& source) {
  TensorList inputs = place.call->inputs();
  inputs[0] = source;
  return apply({*place.call, std::move(inputs), place.tensor, place.view, place.bounds})[0];
}

Tensor GraphTracer::same_view_of(const Place& place, const Tensor& whole) {
  return place.call == nullptr ? whole : view_of(place, same_view_of(place_of(place.call->input(0)), whole));
}

/// To write a view, the same view of the numbers 0, 1, 2, ... says where its elements lie in the whole.
void GraphTracer::write(const Tensor& target, const Tensor& value) {
  const Place& place = place_of(target);
  Memory& memory = memory_of(target);
  Place& whole = *memory.places[0];
  if (!memory.is_own) {
    const std::string name = name_of(whole.tensor);
    refuse("writes into " + (name.empty() ? "a tensor from outside the model's call" : name) + holds_no_state);
  }
  Tensor written = value;
  if (&place != &whole) {
    const Tensor all = whole.tensor.detach();
    const Tensor places = same_view_of(place, arange(all.numel(), {DType::i64, all.device()}).view(all.shape()));
    written = scatter(all.flatten(), 0, places.flatten(), value.to(all.dtype()).flatten()).view(all.shape());
  }
  whole.node = cast(read(written), file_dtype(target.dtype()));
  ++memory.writes;
}

Tensor GraphTracer::read_grad(const Tensor& leaf) { return gradients_[&impl_of(leaf)].second; }

void GraphTracer::write_grad(const Tensor& leaf, const Tensor& gradient) {
  gradients_[&impl_of(leaf)] = {leaf, gradient};
}

// Calls

Results GraphTracer::apply(Site site) {
  const Translating translating(*this, &site.call, site.call.device());
  const Rule* const rule = rule_for(site.call.op());
  if (rule == nullptr) {
    const std::string_view reason = why_no_rule(site.call.op().name());
    refuse(detail::concat("cannot be exported: ",
                          reason.empty() ? "ONNX has no such op. Write it with built-in ops for the export" : reason));
  }
  site.in.resize(std::max<size_t>(site.in.size(), max_rank));
  try {
    return (*rule)(site);
  } catch (const Error& error) {
    refuse(error.what());
  }
}

bool GraphTracer::defer(const Call& call) {
  has_seen_autocast_ = has_seen_autocast_ || autocast_dtype();
  const bool is_exact = outermost_ == nullptr && !has_seen_autocast_;
  const Translating translating(*this, &call, call.device());
  TensorList targets = call.outputs();
  if (targets.empty() && !call.inputs().empty()) targets.push_back(call.inputs()[0]);
  const Results results =
      apply({.call = call, .in = call.inputs(), .out = targets.empty() ? Tensor() : targets[0], .is_exact = is_exact});
  for (size_t i = 0; i < targets.size(); ++i) {
    if (i < results.size()) {
      write(targets[i], results[i]);
    } else {
      place_of(targets[i]).node = withheld;
    }
  }
  return true;
}

/// They get their nodes at once, so that the order of nodes does not depend on which tensors happen to need a copy.
void GraphTracer::add_views(const Call& call) {
  const Translating translating(*this, &call, call.device());
  const auto bounds = std::exchange(bounds_, std::nullopt);
  const auto kept = std::make_shared<const Call>(call);
  place_of(call.input(0));
  for (size_t i = 0; i < call.outputs().size(); ++i) read(add_place({call.output(i), unset, kept, i, bounds}).tensor);
}

}  // namespace kiln::exporter
