// All the calculus that derived gradients know.
#include "elementwise/derived/primitives.h"

#include <algorithm>
#include <cmath>

#include "activation/functors.h"
#include "activation/gates.h"
#include "arithmetic/functors.h"
#include "bounds/functors.h"
#include "compare/functors.h"
#include "exponential/functors.h"
#include "gamma/functors.h"
#include "log1p/functors.h"
#include "rounding/functors.h"
#include "special/functors.h"
#include "sqrt/functors.h"
#include "trigonometry/functors.h"

namespace kiln::detail::derived {

KILN_FUNCTOR(Acosh, floating, (T x), { return std::acosh(x); });
KILN_FUNCTOR(Asinh, floating, (T x), { return std::asinh(x); });
KILN_FUNCTOR(Atanh, floating, (T x), { return std::atanh(x); });
KILN_FUNCTOR(Cbrt, floating, (T x), { return std::cbrt(x); });
KILN_FUNCTOR(Copysign, floating, (T x, T y), { return std::copysign(x, y); });
KILN_FUNCTOR(Cosh, floating, (T x), { return std::cosh(x); });
KILN_FUNCTOR(Erfc, floating, (T x), { return math::erfc(x); });
KILN_FUNCTOR(Fmod, floating, (T x, T y), { return math::fmod(x, y); });
KILN_FUNCTOR(Hypot, floating, (T x, T y), { return std::hypot(x, y); });
KILN_FUNCTOR(RoundAway, floating, (T x), { return std::round(x); });
KILN_FUNCTOR(Sinh, floating, (T x), { return std::sinh(x); });
KILN_FUNCTOR(Tgamma, floating, (T x), { return std::tgamma(x); });

namespace {

template <class Functor>
double apply_in_f64(const double* operands) {
  return [&]<size_t... I>(std::index_sequence<I...>) { return Functor::template apply<double>(operands[I]...); }
  (std::make_index_sequence<arity_of<Functor>>());
}

template <class Functor>
constexpr Primitive of_op(std::string_view name, Slope first = {}, Slope second = {}) {
  return {name, Functor::source, arity_of<Functor>, apply_in_f64<Functor>, true, {first, second}};
}

template <class Functor>
constexpr Primitive without_op(std::string_view name, Slope first = {}, Slope second = {}) {
  return {name, Functor::source, arity_of<Functor>, apply_in_f64<Functor>, false, {first, second}};
}

// At a kink, each has the slope that PyTorch gives it.
constexpr Primitive primitives[] = {
    of_op<functors::Add>("add", {"d"}, {"d"}),
    of_op<functors::Sub>("sub", {"d"}, {"-d"}),
    of_op<functors::Mul>("mul", {"d * b"}, {"a * d"}),
    // A quotient is flat where its divisor has overflowed, as that of 1 / (1 + exp(-x)) does.
    of_op<functors::Div>("div", {"d / b"}, {"-y * (d / b)", "!isinf(b)"}),
    of_op<functors::Neg>("neg", {"-d"}),
    of_op<functors::Eq>("eq"),
    of_op<functors::Ne>("ne"),
    of_op<functors::Lt>("lt"),
    of_op<functors::Le>("le"),
    of_op<functors::Where>("where"),  // `differentiate` follows its branches itself
    of_op<functors::Abs>("abs", {"d * sign(a)"}),
    of_op<functors::Minimum>("minimum", {"a == b ? d / 2 : d", "!(a > b)"}, {"a == b ? d / 2 : d", "!(b > a)"}),
    of_op<functors::Maximum>("maximum", {"a == b ? d / 2 : d", "!(a < b)"}, {"a == b ? d / 2 : d", "!(b < a)"}),
    of_op<functors::Sign>("sign"),
    of_op<functors::Floor>("floor"),
    of_op<functors::Ceil>("ceil"),
    of_op<functors::Round>("round"),
    of_op<functors::Sqrt>("sqrt", {"d * 0.5 / y"}),
    of_op<functors::Pow>("pow", {"d * b * pow(a, b - 1)", "b != 0 || a != 0"}, {"d * y * log(a)", "a != 0 || b < 0"}),
    of_op<functors::Exp>("exp", {"d * y"}),
    of_op<functors::Expm1>("expm1", {"d * exp(a)"}),
    of_op<functors::Log>("log", {"d / a"}),
    of_op<functors::Log1p>("log1p", {"d / (1 + a)"}),
    of_op<functors::Log2>("log2", {"d / (a * log(2))"}),
    of_op<functors::Sin>("sin", {"d * cos(a)"}),
    of_op<functors::Cos>("cos", {"-d * sin(a)"}),
    of_op<functors::Tan>("tan", {"d * (1 + y * y)"}),
    of_op<functors::Asin>("asin", {"d / sqrt((1 - a) * (1 + a))"}),
    of_op<functors::Acos>("acos", {"-d / sqrt((1 - a) * (1 + a))"}),
    of_op<functors::Atan>("atan", {"d / (1 + a * a)"}),
    of_op<functors::Atan2>("atan2", {"d * b / (a * a + b * b)"}, {"-d * a / (a * a + b * b)"}),
    of_op<functors::Tanh>("tanh", {"d * (1 - y * y)"}),
    of_op<functors::Sigmoid>("sigmoid", {"d * y * (1 - y)"}),
    of_op<functors::Erf>("erf", {"d * (1 / sqrt(atan(1))) * exp(-a * a)"}),
    of_op<functors::Lgamma>("lgamma", {"d * polygamma(a, 0)"}),
    of_op<functors::Polygamma>("polygamma", {"d * polygamma(a, b + 1)"}),
    without_op<Erfc>("erfc", {"d * (-1 / sqrt(atan(1))) * exp(-a * a)"}),
    without_op<Tgamma>("tgamma", {"d * y * polygamma(a, 0)"}),
    without_op<Sinh>("sinh", {"d * cosh(a)"}),
    without_op<Cosh>("cosh", {"d * sinh(a)"}),
    without_op<Asinh>("asinh", {"d / hypot(a, 1)"}),
    without_op<Acosh>("acosh", {"d / sqrt((a - 1) * (a + 1))"}),
    without_op<Atanh>("atanh", {"d / ((1 - a) * (1 + a))"}),
    without_op<Cbrt>("cbrt", {"d / (3 * y * y)"}),
    without_op<Hypot>("hypot", {"d * (a / y)"}, {"d * (b / y)"}),
    without_op<Fmod>("fmod", {"d"}, {"-d * round((a - y) / b)"}),
    without_op<Copysign>("copysign", {"d * sign(a) * sign(y)"}),
    without_op<RoundAway>("round_away"),
};

constexpr Shorthand shorthands[] = {
    {"clamp", 3, "a < b ? b : c < a ? c : a"},
    {"exp2", 1, "pow(2, a)"},
    {"fabs", 1, "abs(a)"},
    {"fma", 3, "a * b + c"},
    {"fmax", 2, "isnan(a) ? b : isnan(b) ? a : maximum(a, b)"},
    {"fmin", 2, "isnan(a) ? b : isnan(b) ? a : minimum(a, b)"},
    {"is_nan", 1, "a != a"},
    {"isfinite", 1, "abs(a) < 1.0 / 0"},
    {"isinf", 1, "abs(a) == 1.0 / 0"},
    {"isnan", 1, "a != a"},
    {"log10", 1, "log(a) / log(10)"},
    {"max", 2, "maximum(a, b)"},
    {"min", 2, "minimum(a, b)"},
    {"nearbyint", 1, "round(a)"},
    {"remainder", 2, "a - b * round(1.0 * a / b)"},
    {"rint", 1, "round(a)"},
    {"signbit", 1, "copysign(1, a) < 0"},
    {"trunc", 1, "a < 0 ? ceil(a) : floor(a)"},
};

}  // namespace

const Primitive* find_primitive(std::string_view name) {
  const Primitive* const found = std::ranges::find(primitives, name, &Primitive::name);
  return found != std::end(primitives) ? found : nullptr;
}

const Shorthand* find_shorthand(std::string_view name) {
  const Shorthand* const found = std::ranges::find(shorthands, name, &Shorthand::name);
  return found != std::end(shorthands) ? found : nullptr;
}

}  // namespace kiln::detail::derived
