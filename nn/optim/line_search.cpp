// The search has two stages. It lengthens the step until an acceptable one must lie between the last two, and then
// narrows that interval. Each next length is the minimum of the cubic through two points' losses and slopes.
#include "optim/line_search.h"

#include <algorithm>
#include <cmath>

namespace kiln::optim {
namespace {

constexpr double sufficient_decrease = 1e-4, sufficient_flattening = 0.9;

/// Within the bounds; their middle if the cubic has no minimum, or a loss is not finite.
double cubic_minimum(const LinePoint& a, const LinePoint& b, double least, double most) {
  const LinePoint &left = a.length <= b.length ? a : b, &right = a.length <= b.length ? b : a;
  const double width = right.length - left.length;
  const double bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width;
  const double root = std::sqrt(bend * bend - left.slope * right.slope);
  const double length = right.length - width * (right.slope + root - bend) / (right.slope - left.slope + 2 * root);
  return std::isnan(length) ? (least + most) / 2 : std::min(std::max(length, least), most);
}

class WolfeSearch {
 public:
  WolfeSearch(const std::function<LinePoint(double)>& evaluate, const LinePoint& start, int64_t most_trials)
      : evaluate_(evaluate), start_(start), most_trials_(most_trials) {}

  LinePoint run(double first, double resolution) {
    LinePoint previous = start_, point = evaluate_(first);
    for (; trials_ < most_trials_; ++trials_) {
      if (!has_fallen(point) || (trials_ > 1 && point.loss >= previous.loss))
        return narrow(previous, point, resolution);
      if (is_flat(point)) return point;
      if (point.slope >= 0) return narrow(previous, point, resolution);
      const double least = point.length + 0.01 * (point.length - previous.length);
      const double next = cubic_minimum(previous, point, least, 10 * point.length);
      previous = point;
      point = evaluate_(next);
    }
    return point.loss < start_.loss ? point : start_;
  }

 private:
  /// False for a loss that is NaN.
  bool has_fallen(const LinePoint& point) const {
    return point.loss <= start_.loss + sufficient_decrease * point.length * start_.slope;
  }

  bool is_flat(const LinePoint& point) const { return std::abs(point.slope) <= -sufficient_flattening * start_.slope; }

  /// `best` is kept as the end with the lower loss.
  LinePoint narrow(LinePoint best, LinePoint other, double resolution) {
    if (other.loss < best.loss) std::swap(best, other);
    bool was_near_an_end = false;
    for (; trials_ < most_trials_ && std::abs(best.length - other.length) >= resolution; ++trials_) {
      const double least = std::min(best.length, other.length), most = std::max(best.length, other.length);
      const double margin = 0.1 * (most - least);
      double length = cubic_minimum(best, other, least, most);
      // A trial near an end narrows little, so it is allowed only once in a row.
      const bool is_near_an_end = std::min(most - length, length - least) < margin;
      const bool moves_inward = is_near_an_end && (was_near_an_end || length <= least || length >= most);
      if (moves_inward) length = std::clamp(length, least + margin, most - margin);
      was_near_an_end = is_near_an_end && !moves_inward;

      LinePoint point = evaluate_(length);
      if (!has_fallen(point) || point.loss >= best.loss) {
        other = point;
        if (other.loss < best.loss) std::swap(best, other);
        continue;
      }
      if (is_flat(point)) return point;
      if (point.slope * (other.length - best.length) >= 0) other = best;
      best = point;
    }
    return best;
  }

  const std::function<LinePoint(double)>& evaluate_;
  const LinePoint& start_;
  int64_t most_trials_, trials_ = 0;
};

}  // namespace

LinePoint search_strong_wolfe(const std::function<LinePoint(double)>& evaluate, const LinePoint& start, double first,
                              int64_t most_trials, double resolution) {
  return WolfeSearch(evaluate, start, most_trials).run(first, resolution);
}

}  // namespace kiln::optim
