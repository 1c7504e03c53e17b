#pragma once

#include <optional>
#include <random>

#include "precision.h"
#include "subject.h"

namespace kiln::detail::gradients {

/// Random numbers of a check's own, which take nothing from the process's sequence.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int64_t below(int64_t count) { return static_cast<int64_t>(engine_() % count); }
  /// Of either sign, between 0.5 and 1.5 in size: never so small that it hides an element.
  double weight() {
    const uint64_t bits = engine_();
    return (0.5 + std::ldexp(static_cast<double>(bits >> 11), -53)) * ((bits & 1) != 0 ? 1 : -1);
  }
  Values weights(size_t count) {
    Values values(count);
    for (double& value : values) value = weight();
    return values;
  }

 private:
  std::mt19937_64 engine_;
};

/// A direction in which to differentiate: it moves a run of one variable's elements.
struct Line {
  size_t variable;
  int64_t first;
  Values direction;
  double step;
};

/// The derivative of one output element along a line.
struct Slope {
  double value = 0;
  /// How far the true value may lie from it, through rounding, curvature or a kink nearby. Infinite: nothing is known.
  double error = INFINITY;
  /// How much further it may lie if the output is rounded more coarsely than its size and its noise show, as
  /// log(1 + t) is for a tiny t. A derivative within that is neither blamed nor cleared.
  double doubt = 0;
  double step = 0;
  double left = 0, right = 0;
  bool is_kink = false;
  bool is_flat = false;  // no step changed the output
};

/// One for each element of all outputs.
using Slopes = std::vector<Slope>;

/// The value below which this share of the finite, non-zero magnitudes lie; 0 if there are none.
double typical_size(std::span<const double> values, double share);

/// Central differences that know their own error.
class Differences {
 public:
  /// `centre` holds the outputs at the variables' own values. `dtype` is the coarsest that they pass through.
  Differences(const Subject& subject, Values centre, DType dtype, std::optional<double> eps, Dice& dice);

  /// Along one element.
  Line axis(size_t variable, int64_t index) const;
  /// Along all of a variable's elements at once.
  Line random_line(size_t variable, Dice& dice) const;
  double largest_step() const { return *std::ranges::max_element(steps_); }
  bool is_f64() const { return precision_.digits > 24; }
  /// How many lines to ask for at once, so that their samples fit in memory.
  int64_t batch_size() const;

  /// From the first step alone: four evaluations a line.
  std::vector<Slopes> quick(const std::vector<Line>& lines) const { return measure(lines, {1}); }
  /// From a ladder of steps, of which each output element takes the one that suits it.
  std::vector<Slopes> careful(const std::vector<Line>& lines) const;

 private:
  void sample_noise(bool moves_all, Dice& dice);
  std::vector<Slopes> measure(const std::vector<Line>& lines, const Values& rungs) const;
  double step_rounding(const Line& line, double rung) const;

  const Subject& subject_;
  Precision precision_;
  Values centre_;
  Values steps_;                // for each element of the variables
  Values noise_;                // for each element of the outputs
  std::vector<bool> is_stuck_;  // likewise: whether it stood still while its noise was sampled, which so is unknown
};

}  // namespace kiln::detail::gradients
