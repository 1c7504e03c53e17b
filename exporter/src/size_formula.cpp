// Finds how host code computed a number from sizes, by trying the ways in which programs do that. Each `try_` function
// works out the constants of one form, and keeps the formula only if it gives every value that was seen.
#include "size_formula.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>

namespace kiln::exporter {
namespace {

using Formula = SizeFormula;

bool is_known(double value) { return !std::isnan(value); }
bool is_whole_number(double value) { return std::abs(value) < 0x1p53 && value == std::floor(value); }
double floored_rest(double a, double b) { return b == 0 ? HUGE_VAL : a - b * std::floor(a / b); }

template <class Function = double (*)(double, double)>
Formula combined(const char* op, const Formula& a, const Formula& b, Function function) {
  Formula result{a.values, -1, op, {a, b}};
  for (size_t i = 0; i < result.values.size(); ++i)
    result.values[i] = is_known(a.values[i]) && is_known(b.values[i]) ? function(a.values[i], b.values[i]) : NAN;
  return result;
}

Formula applied(const char* op, const Formula& a, double (*function)(double)) {
  Formula result{a.values, -1, op, {a}};
  std::ranges::transform(a.values, result.values.begin(), function);
  return result;
}

Formula constant_like(const Formula& a, double value) { return {Series(a.values.size(), value)}; }

Formula operator+(const Formula& a, const Formula& b) { return combined("Add", a, b, std::plus()); }
Formula operator*(const Formula& a, const Formula& b) { return combined("Mul", a, b, std::multiplies()); }
Formula operator/(const Formula& a, const Formula& b) { return combined("Div", a, b, std::divides()); }
Formula operator%(const Formula& a, const Formula& b) { return combined("Mod", a, b, floored_rest); }
Formula lesser(const Formula& a, const Formula& b) { return combined("Min", a, b, std::fmin); }
Formula greater(const Formula& a, const Formula& b) { return combined("Max", a, b, std::fmax); }
Formula operator+(const Formula& a, double b) { return b == 0 ? a : a + constant_like(a, b); }
Formula operator*(const Formula& a, double b) { return b == 1 ? a : a * constant_like(a, b); }

/// ONNX rounds toward 0, so `a` must not be negative.
Formula rounded_down(const Formula& a, double divisor) {
  if (divisor == 1) return a;
  return combined("Div", a, constant_like(a, divisor), [](double x, double y) { return std::floor(x / y); });
}

/// The traces in which both are known and finite, ordered by x.
struct Point {
  double x, y;
};
std::vector<Point> points_of(const Series& x, const Series& y) {
  std::vector<Point> points;
  for (size_t i = 0; i < x.size(); ++i) {
    if (std::isfinite(x[i]) && std::isfinite(y[i])) points.push_back({x[i], y[i]});
  }
  std::ranges::sort(points, {}, &Point::x);
  return points;
}

/// Whether `int(x * 0.7)` and `x * 7 / 10`, for example, differ at some size, and so cannot be told apart by a few.
bool is_ambiguous(double numerator, double denominator, bool rounds_up) {
  for (int i = 1; numerator > 1 && i <= 1 << 16; ++i) {
    const double product = i * denominator * (numerator / denominator);
    if ((rounds_up ? std::ceil(product) : std::floor(product)) != i * numerator) return true;
  }
  return false;
}

/// (a x + b) / c, rounded down, for points on or just under a line. It takes a plain floor or ceiling where one fits.
std::optional<Formula> staircase(const Formula& x, const std::vector<Point>& points, bool may_scale) {
  const double run = points.back().x - points.front().x, rise = points.back().y - points.front().y;
  for (const auto& [place, height] : points) {
    if (std::abs(points.front().y + (place - points.front().x) * rise / run - height) >= 1) return {};
  }
  constexpr int64_t most_usual = 100;
  for (int64_t c = 1; c <= 1 << 17; ++c) {
    const int64_t a = may_scale && c <= most_usual ? std::llround(static_cast<double>(c) * rise / run) : 1;
    if (a < 1 || std::gcd(a, c) != 1) continue;
    double low = -HUGE_VAL, high = HUGE_VAL;  // of b
    const auto divisor = static_cast<double>(c), factor = static_cast<double>(a);
    for (auto point = points.rbegin(); point != points.rend() && low <= high; ++point) {
      low = std::max(low, divisor * point->y - factor * point->x);
      high = std::min(high, divisor * (point->y + 1) - factor * point->x - 1);
    }
    if (low > high) continue;
    const double plain = high - floored_rest(high, divisor), ceiling = high - floored_rest(high + 1, divisor);
    if (plain < low && ceiling < low && (c > most_usual || low < high)) continue;
    if (is_ambiguous(factor, divisor, plain < low)) return {};
    const double b = plain >= low ? plain : ceiling >= low ? ceiling : low;
    return rounded_down(x * factor + floored_rest(b, divisor), divisor) + std::floor(b / divisor);
  }
  return {};
}

class Search {
 public:
  Search(const Series& wanted, std::span<const Series> sizes) : wanted_{wanted} {
    for (int i = 0; i < std::ssize(sizes); ++i) sizes_.push_back({sizes[i], i});
    is_whole_ = std::ranges::all_of(wanted, [](double value) { return !is_known(value) || is_whole_number(value); });
  }

  std::optional<Formula> run() && {
    if ((is_whole_ && try_whole_forms()) || try_real_forms()) return std::move(found_);
    return {};
  }

 private:
  using Attempt = std::function<bool(const Formula&)>;

  bool any_size(const Attempt& attempt) const { return std::ranges::any_of(sizes_, attempt); }

  /// Tries the sizes, then their products of two, and so on.
  bool any_product(int most_factors, const Attempt& attempt) const {
    const std::function<bool(const Formula&, size_t, int)> extend = [&](const Formula& product, size_t first,
                                                                        int more) {
      if (more == 0) return attempt(product);
      for (size_t i = first; i < sizes_.size(); ++i) {
        if (extend(product * sizes_[i], i, more - 1)) return true;
      }
      return false;
    };
    for (int more = 0; more < most_factors && std::pow(sizes_.size(), more + 1) < 1e5; ++more) {
      if (any_size([&](const Formula& size) { return extend(size, size.size, more); })) return true;
    }
    return false;
  }

  bool try_whole_forms() {
    const auto beside = [&](const Formula& other, bool rounds) {
      return any_product(
          2, [&](const Formula& x) { return try_line(x, other, rounds) || try_line(x, other * -1, rounds); });
    };
    return any_size([&](const Formula& x) { return keep(x); }) ||
           any_product(4, [&](const Formula& x) { return try_line(x, {}, false); }) ||
           any_size([&](const Formula& other) { return beside(other, false); }) ||
           any_size([&](const Formula& x) { return try_bounds(x) || try_bounds(x * -1) || try_wrapped_shift(x); }) ||
           any_product(2, [&](const Formula& x) { return try_line(x, {}, true); }) ||
           any_size([&](const Formula& other) { return beside(other, true); });
  }

  /// other + k x + d, where x may first be divided and rounded down, as in `t - t / 8 * 8`.
  bool try_line(const Formula& x, const std::optional<Formula>& other, bool rounds) {
    std::vector<Point> points = points_of(x.values, other ? (wanted_ + *other * -1).values : wanted_.values);
    if (points.empty() || points.front().x == points.back().x || points.front().y == points.back().y) return false;
    const auto [first_x, first_y] = points.front();
    const double slope = (points.back().y - first_y) / (points.back().x - first_x);
    const auto with_other = [&](const Formula& rest) { return other ? *other + rest : rest; };
    if (!rounds) return is_whole_number(slope) && keep(with_other(x * slope + (first_y - slope * first_x)));

    int64_t unit = 0;
    for (const Point& point : points) {
      if (!is_whole_number(point.y)) return false;
      unit = std::gcd(unit, static_cast<int64_t>(point.y - first_y));
    }
    const double scale = std::copysign(static_cast<double>(unit), slope);
    for (Point& point : points) point.y = (point.y - first_y) / scale;
    const std::optional<Formula> steps = staircase(x, points, !other);
    return steps && keep(with_other(*steps * scale + first_y));
  }

  /// x + d held between constants, as in `min(t, 512)`, or the lesser or greater of two sizes.
  bool try_bounds(const Formula& x) {
    if (any_size([&](const Formula& y) { return keep(lesser(x, y)) || keep(greater(x, y)); })) return true;
    const std::vector<Point> points = points_of(x.values, wanted_.values);
    return std::ranges::any_of(points, [&](const Point& point) {
      const Formula line = x + (point.y - point.x), low = constant_like(x, points.front().y);
      const Formula high = constant_like(x, points.back().y);
      return keep(lesser(line, high)) || keep(greater(line, low)) || keep(lesser(greater(line, low), high));
    });
  }

  /// k % x, or x less that, as `roll` has it.
  bool try_wrapped_shift(const Formula& x) {
    const std::vector<Point> points = points_of(x.values, wanted_.values);
    if (points.empty()) return false;
    const auto [size, last] = points.back();
    const auto wrapped = [&](double shift) { return constant_like(x, shift) % x; };
    return keep(wrapped(last)) || keep(wrapped(last - size)) || keep(x + wrapped(size - last) * -1) ||
           keep(x + wrapped(-last) * -1);
  }

  bool try_real_forms() {
    const Formula one = constant_like(wanted_, 1);
    const auto try_functions = [&](const Formula& x) {
      const Formula root = applied("Sqrt", x, std::sqrt);
      return try_scaled(x) || try_scaled(one / x) || try_scaled(root) || try_scaled(one / root) ||
             try_scaled(applied("Log", x, std::log)) || try_inverse_line(x);
    };
    // The steps between evenly spaced points, with and without both ends.
    const auto try_ratios = [&](const Formula& below) {
      const Formula gaps = greater(below + -1, one);
      return try_scaled(one / gaps) || any_size([&](const Formula& above) {
               return try_scaled(above / below) || try_scaled((above + -1) / gaps);
             });
    };
    return any_product(1, try_functions) || any_size(try_ratios) || any_product(4, try_functions);
  }

  /// The line through the first and the last point; with `offset` off, the one through 0 and the last.
  static std::optional<Formula> real_line(const Formula& x, const Series& y, bool offset) {
    const std::vector<Point> points = points_of(x.values, y);
    if (points.empty() || points.front().x == points.back().x) return {};
    const Point first = offset ? points.front() : Point{0, 0};
    const double slope = (points.back().y - first.y) / (points.back().x - first.x);
    if (!std::isfinite(slope)) return {};
    return x * slope + (first.y - slope * first.x);
  }

  bool try_scaled(const Formula& x) {
    return keep_real(real_line(x, wanted_.values, false)) || keep_real(real_line(x, wanted_.values, true));
  }

  bool try_inverse_line(const Formula& x) {
    const Formula one = constant_like(x, 1);
    const std::optional<Formula> line = real_line(x, (one / wanted_).values, true);
    return line && keep_real(one / *line);
  }

  bool keep(const Formula& formula) {
    if (!agree(formula.values, wanted_.values)) return false;
    found_ = formula;
    return true;
  }

  /// The host code may have computed it in f32.
  bool keep_real(const std::optional<Formula>& formula) {
    const auto is_near = [](double a, double b) {
      return !is_known(a) || !is_known(b) || a == b || std::abs(a - b) <= 3e-7 * std::min(std::abs(b), 1e300) + 1e-15;
    };
    if (!formula || !std::ranges::equal(formula->values, wanted_.values, is_near)) return false;
    if (is_whole_ && !keep(applied("Round", *formula, std::nearbyint))) return false;
    if (!is_whole_) found_ = formula;
    found_->is_real = true;
    return true;
  }

  Formula wanted_;
  std::vector<Formula> sizes_;
  bool is_whole_;
  std::optional<Formula> found_;
};

}  // namespace

bool agree(const Series& a, const Series& b) {
  return std::ranges::equal(a, b, [](double x, double y) { return !std::islessgreater(x, y); });
}

std::optional<double> constant_value(const Series& series) {
  const auto known = std::ranges::find_if(series, is_known);
  const double first = known != series.end() ? *known : NAN;
  return agree(series, Series(series.size(), first)) ? std::optional(first) : std::nullopt;
}

std::optional<SizeFormula> find_formula(const Series& wanted, std::span<const Series> sizes) {
  return Search(wanted, sizes).run();
}

}  // namespace kiln::exporter
