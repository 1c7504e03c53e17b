#include "differences.h"

#include <array>

namespace kiln::detail::gradients {
namespace {

constexpr std::array<double, 4> stencil = {-2, -1, 1, 2};

/// What the five points at one step say of a slope. `bend` and `gap` fall quickly with the step where the function is
/// smooth, and together they bound the error that one kink between the points causes.
struct Rung {
  double step, value, left, right;
  double bend;   // between the central differences at the step and at twice it
  double gap;    // between the slopes on the two sides, less what curvature explains
  double noise;  // of a difference
  double error;

  double roughness() const { return bend + gap; }
  bool is_flat() const { return value == 0 && roughness() == 0; }
  /// Whether the roughness is more than rounding can cause.
  bool is_rough() const { return roughness() > 8 * noise; }
};

/// `rises` are the outputs at the stencil's points, less the centre's.
Rung rung_of(const std::array<double, 4>& rises, double step, double noise, double step_rounding) {
  const double near = (rises[2] - rises[1]) / (2 * step), far = (rises[3] - rises[0]) / (4 * step);
  Rung rung{};
  rung.step = step;
  rung.value = (4 * near - far) / 3;
  rung.left = -rises[1] / step;
  rung.right = rises[2] / step;
  rung.bend = std::abs(near - far);
  rung.gap = std::abs(2 * (rises[1] + rises[2]) - (rises[0] + rises[3]) / 2) / step;
  rung.noise = noise / step + step_rounding * std::abs(near);
  rung.error = rung.roughness() + 2 * rung.noise;
  return rung;
}

/// Climbs from the smallest step, as rounding matters less and less, until the function's own shape shows. What lies
/// higher cannot be trusted: from far enough, any bounded function looks flat.
Slope best_of(const std::vector<Rung>& rungs) {
  Slope slope;
  slope.is_flat = !rungs.empty() && std::ranges::all_of(rungs, &Rung::is_flat);
  for (size_t i = 0; i < rungs.size(); ++i) {
    const Rung& rung = rungs[i];
    if (rung.error < slope.error && std::abs(rung.value - slope.value) <= rung.error + slope.error) {
      slope.value = rung.value;
      slope.error = rung.error;
      slope.step = rung.step;
    }
    if (!rung.is_rough()) continue;
    // Curvature grows at least fourfold from one rung to the next. A kink stays, and a jump shrinks.
    const bool stays =
        i + 1 < rungs.size() ? rungs[i + 1].roughness() < 2 * rung.roughness() : rung.gap > 2 * rung.bend;
    slope.is_kink = stays && slope.error > rung.roughness() / 2;
    const Rung& clearest = i + 1 < rungs.size() ? rungs[i + 1] : rung;
    slope.left = clearest.left;
    slope.right = clearest.right;
    if (slope.is_kink) slope.value = (slope.left + slope.right) / 2;
    break;
  }
  // Flat from near and straight from afar is a staircase, most likely of rounding: then either may be the slope.
  for (const Rung& rung : rungs) {
    if (rungs[0].is_flat() && slope.value == 0 && rung.error < std::abs(rung.value) / 8)
      slope.error = std::max(slope.error, 2 * std::abs(rung.value));
  }
  return slope;
}

}  // namespace

double typical_size(std::span<const double> values, double share) {
  Values sizes;
  for (const double value : values) {
    if (value != 0 && std::isfinite(value)) sizes.push_back(std::abs(value));
  }
  if (sizes.empty()) return 0;
  const auto place = sizes.begin() + std::min<int64_t>(std::ssize(sizes) - 1, share * sizes.size());
  std::ranges::nth_element(sizes, place);
  return *place;
}

Differences::Differences(const Subject& subject, Values centre, DType dtype, std::optional<double> eps, Dice& dice)
    : subject_(subject), precision_(precision_of(dtype)), centre_(std::move(centre)) {
  for (const Part& variable : subject.variables()) {
    const auto values = variable.of(subject.variable_values());
    const double median = typical_size(values, 0.5), least = median == 0 ? 1 : std::clamp(median, 1e-4, 1.0);
    for (const double value : values) {
      const double size = std::isfinite(value) ? std::max(std::abs(value), least) : least;
      steps_.push_back(eps.value_or(std::ldexp(1.0, std::ilogb(size * M_SQRT2) + precision_.first_step)));
    }
  }

  noise_.assign(centre_.size(), 0);
  sample_noise(true, dice);
  sample_noise(false, dice);  // only the positive elements, as the moves of all may cancel in a sum
  // A few samples can be lucky, so an element is given no less than its neighbours, and a margin where there is room.
  const double margin = precision_.digits < 24 ? 1.5 : 4;
  for (const Part& output : subject_.outputs()) {
    Values ranked(output.of(noise_).begin(), output.of(noise_).end());
    std::ranges::nth_element(ranked, ranked.begin() + output.size() / 4);
    const double usual = ranked[output.size() / 4];
    for (int64_t i = output.offset; i < output.offset + output.size(); ++i)
      noise_[i] = std::max(margin * std::max(noise_[i], usual),
                           precision_.roundoff() * std::abs(centre_[i]) + precision_.spacing(0));
  }
}

// An output's size says little of its rounding error where terms cancel, or where it passed through a coarser dtype. So
// it is sampled along a very short ray, on which its fourth differences are all noise. The ray leads towards zero, so
// that its points are exact and inside most domains, and it leaves a kink at the centre behind. They are unevenly
// spaced, or the rounding errors of a linear function would repeat. They still can if the ray's unit is nearly a whole
// number of the output's, so in f64, which has the digits, that unit is small.
void Differences::sample_noise(bool moves_all, Dice& dice) {
  using Places = std::array<double, 12>;
  const Places places = is_f64() ? Places{61, 131, 257, 331, 449, 643, 701, 839, 1021, 1091, 1217, 1409}
                                 : Places{1, 2, 4, 5, 7, 10, 11, 13, 16, 17, 19, 22};
  constexpr size_t window = 5;
  const Values& x = subject_.variable_values();
  Values ray(x.size());
  for (size_t j = 0; j < x.size(); ++j) {
    if (!std::isfinite(x[j]) || (!moves_all && x[j] < 0)) continue;
    const double size = x[j] != 0 ? std::abs(x[j]) : std::ldexp(steps_[j], -precision_.first_step);
    const double spacing = precision_.spacing(size);
    const double length = is_f64() ? std::max(std::ldexp(std::min(size, 1.0), -30), spacing)
                                   : spacing * (precision_.digits == 24 ? 16 : 1);
    ray[j] = std::copysign(std::ceil(length / spacing * std::abs(dice.weight()) / 1.5) * spacing, -x[j]);
  }
  const auto point = [&](size_t k) {
    return subject_.moved([&](const Part& /*variable*/, size_t i) { return x[i] + places[k] * ray[i]; });
  };
  const std::vector<Values> samples = subject_.evaluate(places.size(), point, true);

  for (size_t first = 0; first + window <= places.size(); ++first) {
    std::array<double, window> weights{};  // of a divided difference
    double norm = 0;
    for (size_t k = 0; k < window; ++k) {
      weights[k] = 1;
      for (size_t l = 0; l < window; ++l) weights[k] /= l == k ? 1 : places[first + k] - places[first + l];
      norm = std::hypot(norm, weights[k]);
    }
    for (size_t i = 0; i < noise_.size(); ++i) {
      double difference = 0;
      for (size_t k = 1; k < window; ++k) difference += weights[k] * (samples[first + k][i] - samples[first][i]);
      if (std::isfinite(difference)) noise_[i] = std::max(noise_[i], std::abs(difference) / norm);
    }
  }
  for (size_t i = 0; moves_all && i < noise_.size(); ++i) {
    is_stuck_.push_back(std::ranges::all_of(samples, [&](const Values& sample) { return sample[i] == samples[0][i]; }));
    // The likeliest noise of a tiny output that sticks is that of a number near 1.
    if (is_stuck_[i] && is_f64() && centre_[i] != 0) noise_[i] = precision_.roundoff();
  }
}

Line Differences::axis(size_t variable, int64_t index) const {
  return {variable, index, {1}, subject_.variables()[variable].of(steps_)[index]};
}

Line Differences::random_line(size_t variable, Dice& dice) const {
  const auto steps = subject_.variables()[variable].of(steps_);
  Line line{variable, 0, {}, *std::ranges::min_element(steps)};
  for (const double step : steps) line.direction.push_back(dice.weight() * step / line.step);
  return line;
}

int64_t Differences::batch_size() const { return std::clamp<int64_t>((1 << 18) / std::ssize(centre_), 1, 1024); }

std::vector<Slopes> Differences::careful(const std::vector<Line>& lines) const {
  Values rungs;
  for (int power = precision_.lowest_rung; power <= precision_.highest_rung; power += precision_.rung_spacing)
    rungs.push_back(std::ldexp(1.0, power));
  return measure(lines, rungs);
}

/// By what share the steps that the function sees differ from those that are meant.
double Differences::step_rounding(const Line& line, double rung) const {
  const auto x = subject_.variables()[line.variable].of(subject_.variable_values()).subspan(line.first);
  double worst = 0;
  for (const double place : stencil) {
    double squares = 0;
    for (size_t j = 0; j < line.direction.size(); ++j) {
      const double unit = rung * line.step * line.direction[j];
      const double miss = (precision_.round(x[j] + place * unit) - precision_.round(x[j])) / unit - place;
      if (std::isfinite(x[j])) squares += miss * miss;
    }
    worst = std::max(worst, std::sqrt(squares / line.direction.size()) / std::abs(place));
  }
  return worst;
}

std::vector<Slopes> Differences::measure(const std::vector<Line>& lines, const Values& rungs) const {
  if (lines.empty()) return {};
  Values places;  // neighbouring rungs may share points
  std::vector<size_t> place_of;
  for (const double rung : rungs) {
    for (const double place : stencil) {
      place_of.push_back(std::ranges::find(places, rung * place) - places.begin());
      if (place_of.back() == places.size()) places.push_back(rung * place);
    }
  }
  const size_t per_line = places.size();
  const auto point = [&](size_t k) {
    const Line& line = lines[k / per_line];
    const auto own = subject_.variables()[line.variable].of(subject_.variable_values());
    const double distance = line.step * places[k % per_line];
    Subject::Point moved(1, {line.variable, {}});
    moved[0].second.assign(own.begin(), own.end());
    for (size_t j = 0; j < line.direction.size(); ++j) moved[0].second[line.first + j] += distance * line.direction[j];
    return moved;
  };
  // The higher rungs may leave the function's domain.
  const std::vector<Values> samples = subject_.evaluate(lines.size() * per_line, point, true);

  std::vector<Slopes> slopes(lines.size(), Slopes(centre_.size()));
  std::vector<Rung> usable;
  // The rounding of a number in the thousands in f64, or near 1 in f32. More would hide mistakes.
  const double hidden_rounding = is_f64() ? 0x1p-40 : 0x1p-23;
  for (size_t l = 0; l < lines.size(); ++l) {
    Values rounding;
    for (const double rung : rungs) rounding.push_back(step_rounding(lines[l], rung));
    for (size_t i = 0; i < centre_.size(); ++i) {
      usable.clear();
      for (size_t r = 0; r < rungs.size(); ++r) {
        std::array<double, 4> rises{};
        for (size_t k = 0; k < 4; ++k) rises[k] = samples[l * per_line + place_of[r * 4 + k]][i] - centre_[i];
        const double noise = noise_[i] + precision_.roundoff() * std::abs(rises[3] - rises[0]) / 4;
        const Rung rung = rung_of(rises, lines[l].step * rungs[r], noise, rounding[r]);
        if (std::isfinite(rung.error) && rounding[r] < 0.25) usable.push_back(rung);
      }
      Slope& slope = slopes[l][i];
      slope = best_of(usable);
      if (is_stuck_[i] || slope.is_flat) slope.doubt = hidden_rounding / lines[l].step;
    }
  }
  return slopes;
}

}  // namespace kiln::detail::gradients
