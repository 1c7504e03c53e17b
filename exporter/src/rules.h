#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph.h"
#include "kiln/detail/op_attrs.h"
#include "kiln/kernel.h"

/// A rule says what an op computes, in ONNX's ops and in kiln's other ones, which are then traced in their turn. Its
/// tensors have no values. It may put any size into `number`, `sizes` or `shape_of`, or into the arguments of kiln's
/// ops, but must make the same nodes at all sizes.
namespace kiln::exporter {

/// One call of an op, or one of the views that it makes.
struct Site {
  const Call& call;
  TensorList in;  ///< The call's inputs, and then undefined tensors. For a view, use these and not the call's.
  Tensor out;     ///< Its first output, its view, or the input that it writes.
  size_t view = 0;
  std::optional<std::pair<int64_t, int64_t>> bounds = {};  ///< Of a slice, as the caller gave them.
  bool is_exact = false;  ///< Whether the model made this call, and uses no `Autocast`.

  template <class T>
  const T& attrs() const {
    return call.attrs<T>();
  }
  TensorOptions options(DType dtype) const { return {dtype, out.device()}; }
};

/// The outputs that a rule gives, from the first on, in any dtype.
struct Results : TensorList {
  Results(const Tensor& only) : TensorList{only} {}
  Results(TensorList all) : TensorList(std::move(all)) {}
};

using Rule = std::function<Results(const Site&)>;
using Rules = std::map<std::string, Rule, std::less<>>;

Rules elementwise_rules();
Rules moving_rules();
Rules reducing_rules();
Rules layer_rules();

/// The rule of a registered op or of one from `whole_op`; null if it has none.
const Rule* rule_for(const Op& op);
/// Why a built-in op has no rule; empty if that is not known.
std::string_view why_no_rule(std::string_view op);
/// The op that stands for "prod", "nonzero" or "recurrent".
const Op& whole_op(std::string_view function);

/// The rule of an op whose record has a `reference` that suits any size and precision.
Results by_reference(const Site& s);

// What rules are written with.

/// The first result of an ONNX op. By default it has the dtype of the first input.
Tensor node(const char* type, const TensorList& inputs, const Shape& shape, const Attributes& attributes = {},
            std::optional<DType> dtype = {});
/// Another result of the op that gave `first`.
Tensor result(const Tensor& first, int index, const Shape& shape, DType dtype);

Tensor number(Scalar value, DType dtype = DType::i64);
Tensor sizes(const std::vector<int64_t>& values);
Tensor axes(const std::vector<int64_t>& dims);
/// For a Reshape, and for an Expand.
Tensor new_shape(const Shape& shape);
inline Tensor shape_of(const Shape& shape) { return sizes({shape.begin(), shape.end()}); }

/// In the dtype in which kiln computes it: f64, f32 or i64.
inline Tensor wide(const Tensor& x) { return x.defined() ? x.to(compute_dtype(x.dtype())) : x; }
/// 0 where the weight is, even for an infinite term.
inline Tensor weighed(const Tensor& weight, const Tensor& term) { return where(weight == 0, 0, weight * term); }

/// Uniform in [0, 1).
inline Tensor noise(const Site& s, const Shape& shape) { return rand(shape, s.options(DType::f64)); }

}  // namespace kiln::exporter
