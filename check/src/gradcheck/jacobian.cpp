#include "jacobian.h"

namespace kiln::detail::gradients {

Projection::Projection(std::span<const Slope> slopes, const Values& upstream) {
  double sum_of_errors = 0;
  for (size_t i = 0; i < slopes.size(); ++i) {
    const double term = upstream[i] * slopes[i].value, term_error = std::abs(upstream[i]) * slopes[i].error;
    value += term;
    size += term * term;
    sum_of_errors += term_error;
    doubt = std::max(doubt, std::abs(upstream[i]) * slopes[i].doubt);
    error += term_error * term_error;
    if (!slopes[i].is_flat) likely_error += term_error * term_error;
    if (!slopes[i].is_flat) step = std::max(step, slopes[i].step);
    if (slopes[i].is_kink) kink += term_error;
  }
  size = std::sqrt(size);
  likely_error = std::sqrt(likely_error);
  error = std::min(sum_of_errors, 3 * std::sqrt(error));
}

Values one_hot(const Part& output, int64_t index) {
  Values values(output.size());
  values[index] = 1;
  return values;
}

std::vector<Slopes> Jacobian::columns(size_t variable, std::span<const int64_t> indices) const {
  std::vector<Line> lines, doubtful;
  for (const int64_t index : indices) lines.push_back(differences.axis(variable, index));
  std::vector<Slopes> slopes = differences.quick(lines);

  const auto is_sharp = [&](const Slopes& column) {
    for (size_t o = 0; o < subject.outputs().size(); ++o) {
      const Tolerance& tolerance = tolerances[variable][o];
      for (const Slope& slope : subject.outputs()[o].of(column)) {
        if (slope.error > tolerance.at(slope.value) + 1e-7 * tolerance.scale) return false;
        if (!slope.is_flat && slope.error > std::max(tolerance.least_atol, std::abs(slope.value) / 4)) return false;
      }
    }
    return true;
  };
  std::vector<size_t> places;
  for (size_t k = 0; k < lines.size(); ++k) {
    if (is_sharp(slopes[k])) continue;
    places.push_back(k);
    doubtful.push_back(lines[k]);
  }
  std::vector<Slopes> better = differences.careful(doubtful);
  for (size_t k = 0; k < places.size(); ++k) slopes[places[k]] = std::move(better[k]);
  return slopes;
}

std::vector<Values> Jacobian::rows(size_t output, std::span<const int64_t> indices) const {
  return subject.pull_back(subject.first_run(), indices.size(), [&](size_t k) {
    return subject.upstream_for(output, one_hot(subject.outputs()[output], indices[k]));
  });
}

double Jacobian::unevenness(size_t variable, int64_t index, size_t output, const Values& upstream, double step) const {
  const Part& part = subject.variables()[variable];
  const auto own = part.of(subject.variable_values());
  Subject::Point point = {{variable, Values(own.begin(), own.end())}};
  Values g;
  for (int k = -4; k <= 4; ++k) {
    point[0].second[index] = own[index] + k * step / 2;
    const auto feed = [&](size_t) { return subject.upstream_for(output, upstream); };
    g.push_back(subject.pull_back(subject.run(point), 1, feed)[0][part.offset + index]);
  }
  // A single jump adds four times its height to the third differences.
  double total = 0;
  for (size_t k = 3; k < g.size(); ++k) total += std::abs(g[k] - 3 * g[k - 1] + 3 * g[k - 2] - g[k - 3]);
  return total / 4;
}

double Jacobian::jitter(size_t variable, int64_t index, size_t output, const Values& upstream, double value) const {
  constexpr size_t runs = 6;
  for (size_t k = nudged_runs.size(); k < runs; ++k) {
    Dice dice(k);
    const Subject::Point point = subject.moved([&](const Part& part, size_t i) {
      const double x = subject.variable_values()[i];
      if (x == 0 || !std::isfinite(x)) return x;
      const double length = precision_of(*part.options.dtype).spacing(x) * static_cast<double>(dice.below(3));
      return x - std::copysign(length, x);  // towards 0, which stays inside most domains
    });
    try {
      nudged_runs.push_back(subject.run(point));
    } catch (const Error&) {
      nudged_runs.push_back(subject.first_run());
    }
  }
  double spread = 0;
  for (const Subject::Run& run : nudged_runs) {
    const Values gradient =
        subject.pull_back(run, 1, [&](size_t) { return subject.upstream_for(output, upstream); })[0];
    spread = std::max(spread, std::abs(subject.variables()[variable].of(gradient)[index] - value));
  }
  return spread;
}

// A fixed atol would pass any gradient of a function whose values are small, so it is a share of a typical derivative.
Tolerances choose_tolerances(const Jacobian& jacobian, DType dtype, const GradcheckOptions& options,
                             const Repeats& repeats, Dice& dice) {
  const Subject& subject = jacobian.subject;
  const Precision precision = precision_of(dtype);
  std::vector<Line> lines;
  lines.reserve(subject.variables().size());
  for (size_t v = 0; v < subject.variables().size(); ++v) lines.push_back(jacobian.differences.random_line(v, dice));
  const std::vector<Slopes> responses = jacobian.differences.quick(lines);

  Tolerances tolerances(lines.size());
  for (size_t v = 0; v < lines.size(); ++v) {
    for (size_t o = 0; o < subject.outputs().size(); ++o) {
      const Part& output = subject.outputs()[o];
      const double largest_output = typical_size(output.of(subject.output_values()), 1);
      const auto gradient = subject.variables()[v].of(jacobian.pullbacks[o][0].gradient);
      double scale = typical_size(gradient, 0.75);
      const double atol = options.atol.value_or(precision.atol * scale);
      const bool may_shrink = dtype == DType::f32 && !options.atol;
      const double least_atol = may_shrink ? 8 * precision.roundoff() * typical_size(gradient, 1) : INFINITY;
      double extra = options.nondet_tol.value_or(4 * repeats.gradient_noise[v]);
      // A rule such as 1 - y² is only as good as the output that it reads.
      extra += 4 * std::min(precision.roundoff(), precision_of(DType::f32).roundoff()) * std::min(largest_output, 1.0);

      // Where the true gradient is zero, as of a bias before a normalisation, the rules give only their rounding.
      const double rounding = std::max(64 * precision.roundoff() * std::max(largest_output, 1.0),
                                       cancellation_in(jacobian.pullbacks[o][0].gradient, dtype));
      const auto is_still = [](const Slope& slope) { return std::abs(slope.value) <= 2 * slope.error; };
      if (jacobian.differences.is_f64() && scale <= rounding &&
          std::ranges::all_of(output.of(responses[v]), is_still)) {
        extra += rounding;
        scale = 1;
      }
      tolerances[v].push_back({atol + extra, options.rtol.value_or(precision.rtol), scale, least_atol + extra});
    }
  }
  return tolerances;
}

}  // namespace kiln::detail::gradients
