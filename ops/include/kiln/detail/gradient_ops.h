#pragma once

#include <cfloat>

#include "kiln/detail/kernel_tools.h"

/// The ops behind clipping and loss scaling, with their maths written once for every device.
namespace kiln::optim::gradients {

/// A tensor as a flat array.
template <class T>
struct Span {
  T* values;
  int64_t size;

  static Span of(const Tensor& tensor) { return {tensor.data<T>(), tensor.numel()}; }
};

inline void require_number(const Tensor& tensor, const char* what) {
  require(tensor.rank() == 0 && is_floating(tensor.dtype()), what, " must be a floating scalar but is ", tensor.dtype(),
          ' ', tensor.shape());
}

/// A scalar input of any floating dtype.
struct Number {
  const void* address;
  DType dtype;

  static Number of(const Tensor& tensor) { return {tensor.raw_data(), tensor.dtype()}; }

  template <class C>
  KILN_HOST_DEVICE C read() const {
    if (dtype == DType::f32) return convert<C>(*static_cast<const float*>(address));
    if (dtype == DType::f64) return convert<C>(*static_cast<const double*>(address));
    if (dtype == DType::f16) return convert<C>(*static_cast<const Half*>(address));
    return convert<C>(*static_cast<const BFloat16*>(address));
  }
};

/// The norm of all inputs, which have one dtype, as one vector. The result has the dtype in which they are computed.
struct TotalNorm {
  static constexpr const char* op = "total_norm";
  enum class Kind : uint8_t { squares, largest, powers };

  Kind kind;
  double p;

  template <class C>
  KILN_HOST_DEVICE C term(C x) const {
    return kind == Kind::squares ? x * x : kind == Kind::largest ? math::abs(x) : math::pow(math::abs(x), C(p));
  }
  /// Combines terms, of which 0 changes nothing.
  template <class C>
  KILN_HOST_DEVICE C operator()(C a, C b) const {
    return kind == Kind::largest ? math::max(a, b) : a + b;
  }
  KILN_HOST_DEVICE double finish(double total) const {
    return kind == Kind::squares ? math::sqrt(total) : kind == Kind::largest ? total : math::pow(total, 1 / p);
  }
};

// A rewrite changes each element of many tensors of one dtype, which follow `leading` scalars among its op's inputs.
// `bind` adds those scalars' addresses to its attributes, and on the device `start` reads them and gives the functor.

template <class C>
struct Multiply {
  C factor;
  bool is_idle;

  KILN_HOST_DEVICE C operator()(C x) const { return x * factor; }
};

/// After the tensors' norm.
struct ClipNorm {
  static constexpr const char* op = "clip_norm";
  static constexpr size_t leading = 1;
  static constexpr bool reports_overflow = false;

  double max_norm;

  struct Bound {
    double max_norm;
    Number norm;

    template <class C>
    KILN_HOST_DEVICE Multiply<C> start() const {
      const C factor = C(max_norm) / (norm.read<C>() + C(1e-6));
      return {factor, factor >= 1};
    }
  };
  Bound bind(const Call& call) const { return {max_norm, Number::of(call.input(0))}; }
};

struct ClipValue {
  static constexpr const char* op = "clip_value";
  static constexpr size_t leading = 0;
  static constexpr bool reports_overflow = false;

  double limit;

  template <class C>
  struct Clamp {
    static constexpr bool is_idle = false;
    C limit;

    KILN_HOST_DEVICE C operator()(C x) const { return x > limit ? limit : x < -limit ? -limit : x; }
  };
  template <class C>
  KILN_HOST_DEVICE Clamp<C> start() const {
    return {C(limit)};
  }
  ClipValue bind(const Call& /*call*/) const { return *this; }
};

/// After the scale, a bool that turns the op off, and two bools that it sets if a result is not finite.
struct Unscale {
  static constexpr const char* op = "unscale";
  static constexpr size_t leading = 4;
  static constexpr bool reports_overflow = true;

  struct Bound {
    Number scale;
    const bool* is_done;
    bool* flags[2];

    template <class C>
    KILN_HOST_DEVICE Multiply<C> start() const {
      return {1 / scale.read<C>(), *is_done};
    }
    KILN_HOST_DEVICE void report_overflow() const { *flags[0] = *flags[1] = true; }
  };
  static Bound bind(const Call& call) {
    return {Number::of(call.input(0)), call.in<bool>(1), {call.input(2).data<bool>(), call.input(3).data<bool>()}};
  }
};

template <class C>
KILN_HOST_DEVICE bool is_finite(C x) {
  return math::abs(x) < math::infinity<C>();
}

/// Writes its inputs: the scale, the count of finite steps, whether a gradient overflowed, and the sum of the losses
/// that were scaled. It clears the last two.
///
/// No scale cures a bad batch, and a scale that fell for each would soon round every gradient to zero. So it goes below
/// `floor` only where the losses were finite, and from there it grows at every step after `patience` finite ones.
struct UpdateScale {
  static constexpr const char* op = "update_loss_scale";
  static constexpr int64_t patience = 16;
  static constexpr double deepest =
      0x1p-14;                               // of `floor`: the least normal f16, so a gradient of 1 keeps its precision
  static constexpr double ceiling = 0x1p32;  // gradients that are all zero would let it grow without end

  double growth, backoff;
  int64_t interval;
  double floor = 1;

  template <class T>
  KILN_HOST_DEVICE void operator()(T* scale, int64_t* finite_steps, bool* overflowed, T* losses) const {
    const auto now = convert<double>(*scale);
    const bool is_due = *finite_steps >= interval - 1;
    double next = now;
    if (*overflowed) {
      next = math::max(now * backoff, is_finite(convert<double>(*losses)) ? 0 : math::min(now, floor));
    } else if (is_due || (now < floor && *finite_steps >= patience)) {
      next = math::max(now, math::min(now * growth, double{ceiling}));
    }
    const T rounded = convert<T>(math::max(next, math::max(floor * deepest, double{FLT_MIN})));
    if (is_finite(convert<double>(rounded))) *scale = rounded;
    *finite_steps = *overflowed || is_due ? 0 : *finite_steps + 1;
    *overflowed = false;
    *losses = convert<T>(0.0);
  }
};

/// Runs the op of these attributes.
template <class Attributes>
TensorList run(const Attributes& attributes, TensorList inputs) {
  static const Op& op = find_op(Attributes::op);
  return op.call(std::move(inputs), attributes);
}

}  // namespace kiln::optim::gradients
