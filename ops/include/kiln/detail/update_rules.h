#pragma once

#include <cmath>
#include <cstdint>

#include "kiln/kernel/math.h"
#include "kiln/tensor.h"

/// An optimizer's maths, written once for every device. A rule is its op's attributes. Its `at` folds them, the
/// learning rate and the number of a step, from 1, into a functor that updates one element and its moments.
namespace kiln::optim::rules {

struct Sgd {
  static constexpr const char* op = "sgd";
  static constexpr int moments = 0;
  static constexpr int operations = 4;

  double weight_decay;

  template <class C>
  struct Step {
    C lr, weight_decay;

    KILN_HOST_DEVICE C decayed(C parameter, C gradient) const {
      return weight_decay == 0 ? gradient : gradient + weight_decay * parameter;  // 0 times infinity would be NaN
    }
    KILN_HOST_DEVICE void operator()(C& parameter, C gradient, C* /*moments*/) const {
      parameter -= lr * decayed(parameter, gradient);
    }
  };

  template <class C>
  KILN_HOST_DEVICE Step<C> at(C lr, int64_t /*step*/) const {
    return {lr, C(weight_decay)};
  }
};

struct SgdMomentum {
  static constexpr const char* op = "sgd_momentum";
  static constexpr int moments = 1;
  static constexpr int operations = 9;

  Sgd plain;
  double momentum, dampening;
  bool nesterov;

  template <class C>
  struct Step {
    Sgd::Step<C> plain;
    C momentum, intake, look_ahead;

    KILN_HOST_DEVICE void operator()(C& parameter, C gradient, C* velocity) const {
      gradient = plain.decayed(parameter, gradient);
      *velocity = momentum * *velocity + intake * gradient;
      parameter -= plain.lr * (look_ahead == 0 ? *velocity : gradient + look_ahead * *velocity);
    }
  };

  /// The velocity starts at 0, and takes in the whole of the first gradient.
  template <class C>
  KILN_HOST_DEVICE Step<C> at(C lr, int64_t step) const {
    return {plain.at(lr, step), C(momentum), C(step == 1 ? 1 : 1 - dampening), C(nesterov ? momentum : 0)};
  }
};

/// Adam, and with decoupled weight decay AdamW.
struct Adam {
  static constexpr const char* op = "adam";
  static constexpr int moments = 2;
  static constexpr int operations = 14;

  Adam(double first_beta, double second_beta, double epsilon, double decay, bool is_decoupled)
      : beta1(first_beta),
        beta2(second_beta),
        log_beta1(std::log(first_beta)),
        log_beta2(std::log(second_beta)),
        eps(epsilon),
        coupled{is_decoupled ? 0 : decay},
        decoupled(is_decoupled ? decay : 0) {}

  double beta1, beta2, log_beta1, log_beta2, eps;
  Sgd coupled;
  double decoupled;

  template <class C>
  struct Step {
    Sgd::Step<C> coupled;
    C shrink, intake1, beta2, intake2, step_size, unbias2, eps;

    KILN_HOST_DEVICE void operator()(C& parameter, C gradient, C* averages) const {
      gradient = coupled.decayed(parameter, gradient);
      averages[0] += intake1 * (gradient - averages[0]);
      averages[1] = beta2 * averages[1] + intake2 * gradient * gradient;
      parameter = shrink * parameter - step_size * (averages[0] / (math::sqrt(averages[1]) * unbias2 + eps));
    }
  };

  /// Taken from expm1, 1 - beta^step keeps its precision in f32, even for a beta close to 1.
  template <class C>
  KILN_HOST_DEVICE Step<C> at(C lr, int64_t step) const {
    const C bias1 = -std::expm1(C(step) * C(log_beta1));
    const C bias2 = -std::expm1(C(step) * C(log_beta2));
    return {coupled.at(lr, step), 1 - lr * C(decoupled), C(1 - beta1), C(beta2), C(1 - beta2),
            lr / bias1,           1 / math::sqrt(bias2), C(eps)};
  }
};

/// Runs the rule's op on the inputs that ops/optimizer/update.h lists.
void apply(const Sgd& rule, TensorList inputs);
void apply(const SgdMomentum& rule, TensorList inputs);
void apply(const Adam& rule, TensorList inputs);

}  // namespace kiln::optim::rules
