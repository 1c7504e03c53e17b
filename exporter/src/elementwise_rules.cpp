// The rules of the elementwise ops. Most are formulas of their operands, which come in the dtype that the op computes
// in, numbers included.
#include <cmath>
#include <numbers>

#include "kiln/detail/functor_source.h"
#include "rules.h"

namespace kiln::exporter {
namespace {

using T = const Tensor&;
using std::numbers::pi;

Tensor operand_of(const Site& s, size_t i) {
  const Domain domain = detail::functor_of(s.call.op())->domain;
  const DType dtype = compute_dtype(detail::operand_dtype(s.call, domain));
  return s.in[i].defined() ? s.in[i].to(dtype) : number(detail::numbers_of(s.call, domain).values[i], dtype);
}

TensorList operands_of(const Site& s) {
  TensorList operands;
  for (size_t i = 0; i < s.call.inputs().size(); ++i) operands.push_back(operand_of(s, i));
  return operands;
}

double real_of(const Site& s, size_t i) { return s.attrs<Numbers>().values[i].as<double>(); }

/// An ONNX op whose inputs broadcast.
Tensor each(const char* type, const TensorList& inputs, const Attributes& attributes = {},
            std::optional<DType> dtype = {}) {
  Shape shape;
  for (T x : inputs) shape = broadcast_shapes(shape, x.shape());
  return node(type, inputs, shape, attributes, dtype);
}

Rule same_as(const char* type, std::optional<DType> dtype = {}) {
  return [=](const Site& s) { return each(type, operands_of(s), {}, dtype); };
}

template <class... Operands, size_t... I>
Tensor call_formula(Tensor (*function)(Operands...), const TensorList& operands, std::index_sequence<I...> /*places*/) {
  return function(operands[I]...);
}

template <class... Operands>
Rule formula(Tensor (*function)(Operands...)) {
  return [=](const Site& s) { return call_formula(function, operands_of(s), std::index_sequence_for<Operands...>()); };
}

/// ONNX has one op for bools and another for integers.
Rule bitwise(const char* of_bools, const char* of_integers) {
  return [=](const Site& s) {
    if (s.out.dtype() != DType::boolean) return each(of_integers, operands_of(s));
    const auto truth = [&](size_t i) { return s.in[i].defined() ? s.in[i] : number(real_of(s, i), DType::boolean); };
    return each(of_bools, {truth(0), truth(1)});
  };
}

Tensor chosen(const Site& s) {
  const Tensor a = operand_of(s, 1), b = operand_of(s, 2);
  return each("Where", {s.in[0], a, b}, {}, a.dtype());
}

Tensor clamped(const Site& s) {
  const TensorList x = operands_of(s);
  return x[1].rank() == 0 && x[2].rank() == 0 ? each("Clip", x) : minimum(maximum(x[0], x[1]), x[2]);
}

Tensor leaky(const Site& s) {
  const bool is_plain = s.in[0].defined() && s.in[0].is_same(s.in[1]) && !s.in[2].defined();
  if (is_plain) return each("LeakyRelu", {operand_of(s, 0)}, {{"alpha", real_of(s, 2)}});
  const TensorList x = operands_of(s);
  return where(x[0] > 0, x[1], x[1] * x[2]);
}

Tensor floored_remainder(T a, T b) {
  if (!is_floating(a.dtype())) return each("Mod", {a, b});
  const Tensor rest = each("Mod", {a, b}, {{"fmod", 1}});
  return where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest);
}

/// ONNX shifts only unsigned integers.
Tensor power_of_two(T exponent) { return pow(2, clamp(exponent, 0, 62)); }
Tensor shifted_left(T a, T b) { return a * power_of_two(b) * where(b == 63, 2, where((b < 0) | (b > 63), 0, 1)); }
Tensor shifted_right(T a, T b) {
  const Tensor unit = power_of_two(b);
  return where((b < 0) | (b > 62), where(a < 0, -1, 0), each("Div", {a & -unit, unit}));
}

/// These two keep the digits of a small x.
Tensor log_of_one_plus(T x) {
  const Tensor sum = 1 + x;
  return where((sum == 1) | (x == HUGE_VAL), x, log(sum) * (x / (sum - 1)));
}
Tensor exp_less_one(T x) {
  const Tensor third_order = x * (1 + x * (0.5 + x / 6));
  return where(abs(x) < (x.dtype() == DType::f64 ? 1e-4 : 0.02), third_order, exp(x) - 1);
}

Tensor angle_of(T up, T right) {
  const Tensor half_turn = where(up < 0, -pi, full({}, pi, up.options())), angle = atan(up / right);
  return where(right == 0, sign(up) * (pi / 2), where(right < 0, angle + half_turn, angle));
}

/// Stirling's series eight steps further on, and for x below a half the reflection formula.
Tensor log_gamma_or_slope(T given, bool is_slope) {
  const Tensor x = given.to(DType::f64), is_low = x < 0.5, turn = pi * (x - round(x));
  Tensor z = where(is_low, 1 - x, x), steps = zeros({}, x.options());
  for (int i = 0; i < 8; ++i, z = z + 1) steps = steps + (is_slope ? 1 / z : log(z));
  const Tensor w = 1 / (z * z);
  if (is_slope) {
    const Tensor high = log(z) - 0.5 / z - w * (1 / 12.0 - w * (1 / 120.0 - w * (1 / 252.0 - w / 240))) - steps;
    return where(is_low, high - pi * cos(turn) / sin(turn), high);
  }
  const Tensor series = (1 / 12.0 - w * (1 / 360.0 - w * (1 / 1260.0 - w / 1680))) / z;
  const Tensor high = (z - 0.5) * log(z) - z + std::log(2 * pi) / 2 + series - steps;
  return where(is_low, log(pi / abs(sin(turn))) - high, high);
}

Tensor gamma_slope(const Site& s) {
  require(real_of(s, 1) == 0, "cannot be exported: it is a gradient that only training needs");
  return log_gamma_or_slope(operand_of(s, 0), true);
}

Tensor soft(T x) { return each("Softplus", {x}); }
Tensor huber_term(T x, T target, T delta, T divisor) {
  const Tensor size = abs(x - target), slope = minimum(size, delta);
  return slope * (size - 0.5 * slope) / divisor;
}

constexpr double normal_peak = 0.39894228040143267794, cubic = 0.044715;

Tensor normal_share(T x) { return (erf(x / std::numbers::sqrt2) + 1) * 0.5; }
Tensor tanh_share(T x) { return (tanh((x + cubic * x * x * x) * (2 * normal_peak)) + 1) * 0.5; }

Tensor gelu_tanh_slope(T x, T dy) {
  const Tensor gate = tanh_share(x);
  return dy * gate * (1 + (1 - gate) * x * (1 + 3 * cubic * x * x) * (4 * normal_peak));
}

Tensor mish_slope(T x, T dy) {
  const Tensor gate = tanh(soft(x));
  return dy * (gate + x * sigmoid(x) * (1 - gate * gate));
}

}  // namespace

Rules elementwise_rules() {
  return {
      {"add", same_as("Add")},
      {"sub", same_as("Sub")},
      {"mul", same_as("Mul")},
      {"div", same_as("Div")},
      {"neg", same_as("Neg")},
      {"abs", same_as("Abs")},
      {"sign", same_as("Sign")},
      {"floor", same_as("Floor")},
      {"ceil", same_as("Ceil")},
      {"round", same_as("Round")},
      {"minimum", same_as("Min")},
      {"maximum", same_as("Max")},
      {"clamp", clamped},
      {"remainder", formula(floored_remainder)},
      {"lerp", formula(+[](T start, T end, T weight) { return start + weight * (end - start); })},
      {"nan_to_num", formula(+[](T x, T for_nan, T highest, T lowest) {
         return where(x != x, for_nan, where(x == HUGE_VAL, highest, where(x == -HUGE_VAL, lowest, x)));
       })},

      {"eq", same_as("Equal", DType::boolean)},
      {"ne", formula(+[](T a, T b) { return each("Not", {a == b}); })},
      {"lt", same_as("Less", DType::boolean)},
      {"le", same_as("LessOrEqual", DType::boolean)},
      {"where", chosen},
      {"bitwise_and", bitwise("And", "BitwiseAnd")},
      {"bitwise_or", bitwise("Or", "BitwiseOr")},
      {"bitwise_xor", bitwise("Xor", "BitwiseXor")},
      {"bitwise_left_shift", formula(shifted_left)},
      {"bitwise_right_shift", formula(shifted_right)},

      {"pow", same_as("Pow")},
      {"small_pow", same_as("Pow")},
      {"sqrt", same_as("Sqrt")},
      {"rsqrt", formula(+[](T x) { return each("Reciprocal", {sqrt(x)}); })},
      {"exp", same_as("Exp")},
      {"expm1", formula(exp_less_one)},
      {"log", same_as("Log")},
      {"log2", formula(+[](T x) { return log(x) / std::numbers::ln2; })},
      {"log1p", formula(log_of_one_plus)},
      {"sin", same_as("Sin")},
      {"cos", same_as("Cos")},
      {"tan", same_as("Tan")},
      {"asin", same_as("Asin")},
      {"acos", same_as("Acos")},
      {"atan", same_as("Atan")},
      {"atan2", formula(angle_of)},
      {"erf", same_as("Erf")},
      {"lgamma", formula(+[](T x) { return log_gamma_or_slope(x, false); })},
      {"polygamma", gamma_slope},

      {"relu", formula(+[](T x) { return is_floating(x.dtype()) ? each("Relu", {x}) : maximum(x, 0); })},
      {"leaky_relu", leaky},
      {"elu",
       [](const Site& s) {
         return each("Elu", {operand_of(s, 0)}, {{"alpha", real_of(s, 1)}});
       }},
      {"tanh", same_as("Tanh")},
      {"sigmoid", same_as("Sigmoid")},
      {"hardswish", same_as("HardSwish")},
      {"silu", formula(+[](T x) { return x * sigmoid(x); })},
      {"gelu", formula(+[](T x) { return x * normal_share(x); })},
      {"gelu_tanh", formula(+[](T x) { return x * tanh_share(x); })},
      {"mish", formula(+[](T x) { return x * tanh(soft(x)); })},
      {"softplus", formula(+[](T x, T beta, T most) { return where(x * beta > most, x, soft(x * beta) / beta); })},

      {"huber", formula(huber_term)},
      {"weighted_loss",
       formula(+[](T weight, T loss) { return weight * where((weight == 0) & isinf(loss), 0, loss); })},
      {"binary_cross_entropy", formula(+[](T x, T target) {
         return (target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100);
       })},
      {"binary_cross_entropy_with_logits", formula(+[](T x, T target, T pos_weight) {
         return weighed(pos_weight * target, soft(-x)) + weighed(1 - target, soft(x));
       })},

      // A model may return its own derivatives, such as the forces of an energy.
      {"abs_grad", formula(+[](T x, T dy) { return dy * sign(x); })},
      {"clamp_grad", formula(+[](T x, T low, T high, T dy) { return where((x >= low) & (x <= high), dy, 0); })},
      {"sqrt_grad", formula(+[](T y, T dy) { return where(dy == 0, 0, 0.5 * dy / y); })},
      {"relu_grad", formula(+[](T y, T dy) { return where(y <= 0, 0, dy); })},
      {"elu_grad", formula(+[](T x, T alpha, T dy) { return where(x <= 0, dy * alpha * exp(x), dy); })},
      {"tanh_grad", formula(+[](T y, T dy) { return dy * (1 - y * y); })},
      {"sigmoid_grad", formula(+[](T y, T dy) { return dy * y * (1 - y); })},
      {"hardswish_grad", formula(+[](T x, T dy) { return where(x <= -3, 0, where(x < 3, dy * (x / 3 + 0.5), dy)); })},
      {"silu_grad", formula(+[](T x, T dy) { return dy * sigmoid(x) * (1 + x * sigmoid(-x)); })},
      {"gelu_grad", formula(+[](T x, T dy) { return dy * (normal_share(x) + x * normal_peak * exp(-0.5 * x * x)); })},
      {"gelu_tanh_grad", formula(gelu_tanh_slope)},
      {"mish_grad", formula(mish_slope)},
      {"softplus_grad",
       formula(+[](T x, T beta, T most, T dy) { return where(x * beta > most, dy, dy * sigmoid(x * beta)); })},
  };
}

}  // namespace kiln::exporter
