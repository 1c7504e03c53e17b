#include "kiln/kernel/elementwise.h"

#include <algorithm>
#include <optional>

#include "elementwise/functor_call.h"
#include "elementwise/functor_kernels.h"
#include "kiln/detail/derived_gradient.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/missing_rule.h"
#include "kiln/detail/recycling.h"
#include "kiln/kernel.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace {

int kind_of(DType dtype) { return is_floating(dtype) ? 2 : dtype == DType::boolean ? 0 : 1; }

DType result_dtype(DType common, Domain domain) {
  if (domain == Domain::predicate) return DType::boolean;
  return domain == Domain::floating && !is_floating(common) ? DType::f32 : common;
}

bool lies_like(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && a.strides() == b.strides();
}

/// The commonest call, which needs no broadcasting, promotion or strides: its first operand is a contiguous floating
/// tensor, and each other is a number or has that one's dtype, shape and strides.
bool is_uniform(const Call& call) {
  const Tensor& first = call.inputs()[0];
  if (!first.defined() || !is_floating(first.dtype()) || !first.is_contiguous()) return false;
  for (size_t i = 1; i < call.inputs().size(); ++i) {
    const Tensor& input = call.inputs()[i];
    if (!input.defined() ? detail::CallAccess::attrs(call).empty() : !lies_like(input, first)) return false;
  }
  return true;
}

/// The output takes the layout of the first operand of its shape that is not itself expanded.
void infer_elementwise(Call& call, Domain domain) {
  if (const Tensor& first = call.inputs()[0]; is_uniform(call))
    return call.add_output(first.shape(), result_dtype(first.dtype(), domain));
  Shape shape;
  for (const Tensor& input : call.inputs()) {
    if (input.defined()) shape = broadcast_shapes(shape, input.shape());
  }
  const DType dtype = result_dtype(detail::common_dtype(call), domain);
  for (const Tensor& input : call.inputs()) {
    if (!input.defined() || input.shape() != shape) continue;
    if (input.is_contiguous()) break;
    if (std::count(input.strides().begin(), input.strides().end(), 0) == 0)
      return call.add_output(shape, dtype, strides_like(shape, input));
  }
  call.add_output(shape, dtype);
}

/// `get(i)` gives operand `i`.
template <class Get>
Tensor apply_to(const Op& op, size_t count, const Get& get) {
  static const Attrs no_numbers = Numbers{};
  TensorList inputs = detail::take_list();
  inputs.reserve(count);
  bool has_numbers = false;
  for (size_t i = 0; i < count; ++i) {
    const Operand& operand = get(i);
    if (!operand.is_tensor()) {
      has_numbers = true;
    } else if (!operand.tensor().defined()) {
      detail::fail_in(op.name(), "operand ", size_t{i}, " is an undefined tensor");
    }
    inputs.push_back(operand.tensor());
  }
  if (!has_numbers) return op(std::move(inputs), no_numbers);
  Numbers numbers;
  for (size_t i = 0; i < count; ++i) numbers.values[i] = get(i).number();
  return op(std::move(inputs), numbers);
}

}  // namespace

// Tensors with dimensions decide the dtype; those of rank 0, and after them numbers, count only if they are of a
// higher kind (bool, integer, floating).
DType detail::common_dtype(const Call& call) {
  std::optional<DType> tiers[3];
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    const bool is_number = !call.has_input(i);
    require(!is_number || !CallAccess::attrs(call).empty(), "operand ", i, " is an undefined tensor");
    DType dtype = is_number ? call.attrs<Numbers>().values[i].dtype() : call.input(i).dtype();
    if (is_number && is_floating(dtype)) dtype = DType::f32;
    std::optional<DType>& tier = tiers[is_number ? 2 : call.input(i).rank() == 0 ? 1 : 0];
    tier = tier ? promote_types(*tier, dtype) : dtype;
  }
  DType common = DType::boolean;
  for (const std::optional<DType>& tier : tiers) {
    if (tier && kind_of(*tier) > kind_of(common)) common = *tier;
  }
  return common;
}

DType detail::operand_dtype(const Call& call, Domain domain) {
  return domain == Domain::predicate ? common_dtype(call) : call.output().dtype();
}

Numbers detail::numbers_of(const Call& call, Domain domain) {
  Numbers numbers = CallAccess::attrs(call).empty() ? Numbers{} : call.attrs<Numbers>();
  const DType dtype = operand_dtype(call, domain);
  if (domain == Domain::predicate && is_floating(dtype)) {
    // A number is compared in the tensor's precision, so that an f16 0.1 equals 0.1.
    for (Scalar& number : numbers.values)
      with_floating(dtype, [&]<class T>() { number = convert<double>(number.as<T>()); });
  }
  return numbers;
}

detail::ElementwiseLoop detail::loop_of(const Call& call, Domain domain) {
  const Tensor& out = call.outputs()[0];
  if (domain == Domain::predicate)
    return make_loop(out, call.inputs(), numbers_of(call, domain).values, compute_dtype(common_dtype(call)));
  const bool has_numbers = !std::ranges::all_of(call.inputs(), &Tensor::defined);
  return make_loop(out, call.inputs(), has_numbers ? call.attrs<Numbers>().values : nullptr,
                   compute_dtype(out.dtype()));
}

OpRecord detail::elementwise_record(OpRecord record, const DefinedFunctor& functor) {
  const Domain domain = functor.text.domain;
  record.elementwise = true;
  record.infer = [validate = std::move(record.infer), domain, arity = functor.text.arity](Call& call) {
    require(std::ssize(call.inputs()) == arity, "takes ", arity, " operands but got ", call.inputs().size());
    if (validate != nullptr) validate(call);
    infer_elementwise(call, domain);
  };
  record.kernels.push_back({.name = "elementwise",
                            .strided = true,
                            .run = [run = functor.run, domain](const Call& call) { run(loop_of(call, domain)); },
                            .may_fuse = true});
  if (record.backward != nullptr) {
    record.backward = [rule = std::move(record.backward)](const Backward& backward) {
      TensorList grads = rule(backward);
      for (size_t i = 0; i < grads.size(); ++i) {
        if (grads[i].defined() && !backward.needs(i)) grads[i] = {};
        if (!grads[i].defined() || grads[i].shape() == backward.input_shape(i)) continue;
        if (grads[i].shape() == backward.grad().shape()) grads[i] = sum_to_size(grads[i], backward.input_shape(i));
      }
      return grads;
    };
  }
  return record;
}

const Op& detail::define_elementwise(OpRecord record, const FunctorText& functor, void (*run)(const ElementwiseLoop&)) {
  const bool has_gradient = functor.domain != Domain::predicate && std::ssize(record.constant_inputs) < functor.arity;
  std::string obstacle;
  try {
    if (has_gradient && record.backward == nullptr) derive_rule(record, functor);
  } catch (const Error& error) {
    obstacle = error.what();  // the op is still of use where no gradient is needed
  }
  const Op& op = define_op(elementwise_record(std::move(record), {functor, run}));
  attach_functor(op, {functor, run});
  if (!obstacle.empty()) explain_missing_rule(op, "None could be derived from its functor: " + obstacle);
  return op;
}

Tensor apply_elementwise(const Op& op, std::initializer_list<Operand> operands) {
  require_in(op.name(), operands.size() <= detail::max_operands, "got ", operands.size(), " operands");
  return apply_to(op, operands.size(), [&](size_t i) -> const Operand& { return operands.begin()[i]; });
}

Tensor detail::apply_binary(const Op& op, const Operand& a, const Operand& b) {
  return apply_to(op, 2, [&](size_t i) -> const Operand& { return i == 0 ? a : b; });
}

Operand operand(const Backward& backward, size_t i) {
  if (backward.has_input(i)) return backward.input(i);
  require(i < detail::max_operands, "there is no operand ", i);
  return backward.attrs<Numbers>().values[i];
}

std::vector<Sample> elementwise_samples(int arity, double low, double high) {
  const auto values = [&](const Shape& shape) { return rand(shape, {DType::f64}) * (high - low) + low; };
  std::vector<Sample> samples;
  for (const Shape& shape : {Shape{3, 7}, Shape{}, Shape{2, 0}}) {
    samples.emplace_back();
    for (int i = 0; i < arity; ++i) samples.back().inputs.push_back(values(shape));
  }
  if (arity == 2) {
    const double number = low + 0.625 * (high - low);
    samples.push_back({{values({3, 8}), values({8})}});
    samples.push_back({{values({2, 1, 1}), values({2, 8})}});
    samples.push_back({{values({11}), {}}, Numbers{{0, number}}});
    samples.push_back({{{}, values({11})}, Numbers{{number}}});
  }
  return samples;
}

}  // namespace kiln
