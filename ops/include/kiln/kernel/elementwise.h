#pragma once

#include <array>
#include <initializer_list>
#include <utility>

#include "kiln/detail/cpu_vectors.h"
#include "kiln/detail/elementwise_loop.h"
#include "kiln/kernel/backward.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/math.h"
#include "kiln/ops/operand.h"

namespace kiln {

/// What an elementwise op makes of its operands' common dtype.
enum class Domain {
  floating,   ///< It computes in floating point: integers give f32.
  numeric,    ///< It keeps the dtype.
  predicate,  ///< It gives bool.
};

/// Defines an elementwise op's maths once, as code for CPU and CUDA kernels and as text:
///
///     KILN_FUNCTOR(Square, numeric, (T x), { return x * x; });
///
/// `T` is float or double, and unless the domain is `floating` also int64_t. There may be up to four operands.
/// NVRTC compiles the text on its own: the body can use `math::`, <cmath> and macros, but no other name from its file.
#define KILN_FUNCTOR(Name, domain_name, parameters, ...)                            \
  struct Name {                                                                     \
    static constexpr ::kiln::Domain domain = ::kiln::Domain::domain_name;           \
    static constexpr const char* source = KILN_DETAIL_TEXT(parameters __VA_ARGS__); \
    template <class T>                                                              \
    KILN_HOST_DEVICE static T apply parameters {                                    \
      namespace math = ::kiln::math;                                                \
      __VA_ARGS__                                                                   \
    }                                                                               \
  }
#define KILN_DETAIL_TEXT(...) #__VA_ARGS__  // a second step, so that macros in the body are expanded first

/// The attributes of an elementwise op: the operands that are numbers. Their inputs are undefined.
struct Numbers {
  Scalar values[detail::max_operands];
};

/// Calls an elementwise op on tensors and numbers.
Tensor apply_elementwise(const Op& op, std::initializer_list<Operand> operands);

/// In an elementwise op's backward rule: operand `i`, a kept tensor or a number.
Operand operand(const Backward& backward, size_t i);

/// Samples for an op of `arity` operands, with values between `low` and `high`: broadcast, numbers, scalar, empty.
std::vector<Sample> elementwise_samples(int arity, double low, double high);

namespace detail {

template <class... Operands>
constexpr int count_operands(float (* /*apply*/)(Operands...)) {
  return sizeof...(Operands);
}

template <class Functor>
inline constexpr int arity_of = count_operands(&Functor::template apply<float>);

/// The dtype of the call's operands together, by PyTorch's rules.
DType common_dtype(const Call& call);
/// The dtype that a call whose output is declared takes its operands to be.
DType operand_dtype(const Call& call, Domain domain);
ElementwiseLoop loop_of(const Call& call, Domain domain);

/// A functor as generated code needs it.
struct FunctorText {
  const char* source;  // its parameters in parentheses, then its body
  Domain domain;
  int arity;
};

const Op& define_elementwise(OpRecord record, const FunctorText& functor, void (*run)(const ElementwiseLoop&));
/// The functor that an op was defined with; null for any other op.
const FunctorText* functor_of(const Op& op);
const Kernel& add_precompiled_kernel(std::string_view op, void (*run)(const Call&));

/// Calls `body.operator()<T>()` with the loop's compute type.
template <class Functor, class Body>
void with_compute_type(const ElementwiseLoop& loop, const Body& body) {
  if constexpr (Functor::domain != Domain::floating) {
    if (loop.compute == DType::i64) return body.template operator()<int64_t>();
  }
  return loop.compute == DType::f64 ? body.template operator()<double>() : body.template operator()<float>();
}

template <class Functor, class T, size_t... I>
void apply_block(void* out, const void* const* in, int64_t count) {
  const std::array<const T*, sizeof...(I)> from{static_cast<const T*>(in[I])...};
  T* const to = static_cast<T*>(out);
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#pragma GCC ivdep  // an operand is either the output itself or apart from it
#endif
  for (int64_t i = 0; i < count; ++i) to[i] = Functor::template apply<T>(from[I][i]...);
}

template <class Functor, size_t... I>
void apply_floats(void* out, const void* const* in, int64_t count) {
  with_widest_vectors([=](auto /*bytes*/) { apply_block<Functor, float, I...>(out, in, count); });
}

template <class Functor, class T, size_t... I>
constexpr BlockFunction block_function(std::index_sequence<I...> /*operands*/) {
  if constexpr (std::is_same_v<T, float>)
    return apply_floats<Functor, I...>;
  else
    return apply_block<Functor, T, I...>;
}

template <class Functor>
void run_on_cpu(const ElementwiseLoop& loop) {
  with_compute_type<Functor>(loop, [&]<class T>() {
    run_blocks(loop, block_function<Functor, T>(std::make_index_sequence<arity_of<Functor>>()));
  });
}

}  // namespace detail

/// Registers an elementwise op, adding to the record broadcasting, type promotion, a CPU kernel, and a CUDA kernel that
/// NVRTC compiles at first use. Its `infer`, if it has one, only validates. Without a backward rule, the functor is
/// differentiated, to any order. A rule gives gradients in the output's shape, which are summed to the inputs'.
template <class Functor>
const Op& define_elementwise(OpRecord record) {
  static_assert(detail::arity_of<Functor> >= 1 && detail::arity_of<Functor> <= detail::max_operands,
                "a functor takes one to four operands");
  return detail::define_elementwise(std::move(record), {Functor::source, Functor::domain, detail::arity_of<Functor>},
                                    detail::run_on_cpu<Functor>);
}

}  // namespace kiln
