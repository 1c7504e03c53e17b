// The functions with which rules make nodes.
#include <algorithm>

#include "tracer.h"

namespace kiln::exporter {
namespace {

/// ONNX defines these for f64, but onnxruntime would not load them.
bool lacks_f64(std::string_view type) {
  constexpr std::string_view types[] = {"Acos", "Asin", "Atan",      "AveragePool", "Conv",     "ConvTranspose",
                                        "Elu",  "Erf",  "HardSwish", "LeakyRelu",   "Softplus", "Tan"};
  return std::ranges::find(types, type) != std::end(types);
}

Tensor integers(Node::Kind kind, const std::vector<int64_t>& values) {
  Node value{kind, DType::i64, {std::ssize(values)}};
  value.numbers.assign(values.begin(), values.end());
  return GraphTracer::current().add_value(std::move(value));
}

}  // namespace

Tensor node(const char* type, const TensorList& inputs, const Shape& shape, const Attributes& attributes,
            std::optional<DType> dtype) {
  GraphTracer& tracer = GraphTracer::current();
  const bool narrows = inputs[0].dtype() == DType::f64 && lacks_f64(type);
  const DType usual = narrows ? DType::f32 : file_dtype(inputs[0].dtype());
  Node value{Node::Kind::op, dtype.value_or(usual), shape, type, {}, attributes};
  for (const Tensor& x : inputs) value.inputs.push_back(x.defined() ? tracer.read(narrows ? x.to(DType::f32) : x) : -1);
  while (value.inputs.back() < 0) value.inputs.pop_back();
  if (const Node& source = tracer.at(value.inputs[0]); value.name == "Reshape" && source.kind == Node::Kind::op) {
    if (source.name == "Reshape") value.inputs[0] = source.inputs[0];
  }
  return tracer.add_value(std::move(value));
}

Tensor result(const Tensor& first, int index, const Shape& shape, DType dtype) {
  GraphTracer& tracer = GraphTracer::current();
  const int op = tracer.read(first);
  tracer.at(op).last_result = std::max(tracer.at(op).last_result, index);
  return tracer.add_value({Node::Kind::result, dtype, shape, {}, {op}, {}, index});
}

Tensor number(Scalar value, DType dtype) {
  Node only{Node::Kind::numbers, file_dtype(dtype), {}};
  only.numbers.push_back(value);
  return GraphTracer::current().add_value(std::move(only));
}

Tensor sizes(const std::vector<int64_t>& values) { return integers(Node::Kind::numbers, values); }

Tensor axes(const std::vector<int64_t>& dims) { return integers(Node::Kind::axes, dims); }

Tensor new_shape(const Shape& shape) { return integers(Node::Kind::shape, {shape.begin(), shape.end()}); }

}  // namespace kiln::exporter
