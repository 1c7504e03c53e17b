#include <numeric>

#include "jacobian.h"
#include "kiln/kernel/require.h"

namespace kiln::detail::gradients {
namespace {

constexpr size_t listed_kinks = 8;
// Fast mode splits a suspect range of elements this many ways, at most this often for one variable.
constexpr int64_t branches = 8;
constexpr int max_splits = 32;
constexpr size_t most_faint_columns = 8;

std::vector<int64_t> count_from(int64_t first, int64_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

/// The worst of the wrong derivatives of one output by one variable.
struct Worst {
  int64_t column = -1, row = -1;  // without a row, the values are for a whole upstream gradient
  double analytic = 0, numeric = 0;
  int64_t count = 0;

  void add(int64_t at_column, int64_t at_row, double got, double wanted) {
    if (count++ > 0 && (std::isnan(analytic) || std::abs(got - wanted) <= std::abs(analytic - numeric))) return;
    *this = {at_column, at_row, got, wanted, count};
  }
};

/// What a projection says of a range of elements, from the best news to the worst.
enum class Suspicion { none, unclear, wrong };

/// Compares the derivatives by one variable.
class Comparison {
 public:
  /// `rows` holds backward's Jacobian for each output, or nothing in fast mode.
  Comparison(const Jacobian& jacobian, size_t v, const std::vector<std::vector<Values>>& rows, Report& report)
      : jacobian_(jacobian),
        v_(v),
        variable_(jacobian.subject.variables()[v]),
        outputs_(jacobian.subject.outputs()),
        rows_(rows),
        report_(report),
        entries_(outputs_.size()),
        wholes_(outputs_.size()) {}

  void check_columns(int64_t first, int64_t count) {
    const int64_t batch = jacobian_.differences.batch_size();
    for (int64_t start = first; start < first + count; start += batch) {
      const std::vector<int64_t> indices = count_from(start, std::min(batch, first + count - start));
      const std::vector<Slopes> columns = jacobian_.columns(v_, indices);
      for (size_t k = 0; k < indices.size(); ++k) check_column(indices[k], columns[k]);
    }
  }

  // A projection never blames. It clears a range of elements, or has it split, down to single columns.
  void check_projections(Dice& dice) {
    // A few columns cost no more than the projections, and in a coarse dtype they show more.
    if (variable_.size() <= (jacobian_.differences.is_f64() ? 4 : 16)) return check_columns(0, variable_.size());
    std::vector<std::pair<Suspicion, Line>> suspects;
    for (int k = 0; k < 3; ++k) {
      const Line line = jacobian_.differences.random_line(v_, dice);
      Suspicion suspicion = judge(line, jacobian_.differences.quick({line})[0], true);
      if (suspicion != Suspicion::none) suspicion = judge(line, jacobian_.differences.careful({line})[0], false);
      if (suspicion > (suspects.empty() ? Suspicion::none : suspects[0].first)) suspects = {{suspicion, line}};
      if (suspicion == Suspicion::wrong) break;
    }
    if (suspects.empty()) checked_ += variable_.size() * output_count();

    for (int splits = 0; !suspects.empty() && splits < max_splits && !has_mismatch(); ++splits) {
      const auto next = std::ranges::max_element(suspects, {}, [](const auto& suspect) {
        return std::pair(suspect.first, -std::ssize(suspect.second.direction));
      });
      const Line line = std::move(next->second);
      suspects.erase(next);
      split(line, suspects);
    }
    for (const auto& suspect : suspects) {
      if (!has_mismatch()) report_.unresolved_entries += std::ssize(suspect.second.direction) * output_count();
    }
    for (size_t o = 0; o < outputs_.size(); ++o) check_faint_columns(o);
  }

  void conclude(Dice& dice) {
    for (size_t o = 0; o < outputs_.size(); ++o) {
      const Worst& worst = entries_[o].count > 0 ? entries_[o] : wholes_[o];
      if (worst.count == 0) continue;
      const bool is_finite = std::isfinite(worst.analytic);
      Report::Mismatch mismatch =
          mismatch_of(is_finite ? Fault::wrong_gradient : Fault::not_finite,
                      entry_at({&variable_, worst.column}, {&outputs_[o], worst.row}, worst.analytic, worst.numeric),
                      worst.row >= 0 ? "backward gives {a}, finite differences {n}"
                                     : "for a random upstream gradient, backward gives {a}, finite differences {n}",
                      worst.count);
      if (is_finite) diagnose(jacobian_, v_, o, worst.column, worst.row, dice, report_.order, mismatch);
      if (mismatch.diagnosis == Report::Diagnosis::zero && report_.order == 1 && o > 0) {
        mismatch.message +=
            concat("\nif ", outputs_[o].name, " needs no gradient, declare that: `constant_outputs` in ",
                   "an op's record, `mark_non_differentiable` in a Function");
      }
      report_.mismatches.push_back(std::move(mismatch));
    }
    // A gradient does not depend on the inputs of a linear function, and that is worth checking.
    if (report_.order == 1 && !jacobian_.subject.reaches(v_) && !has_mismatch())
      return report_.notes.push_back(concat("no output depends on ", variable_.name));
    report_.checked_entries += checked_;
    if (checked_ == 0 && !has_mismatch())
      report_.notes.push_back(concat("no derivative by ", variable_.name, " could be checked"));
  }

 private:
  // Elements with a far smaller gradient than the rest vanish in a projection, so a few are checked alone.
  void check_faint_columns(size_t o) {
    std::vector<std::pair<double, int64_t>> faint;
    for (int64_t column = 0; column < variable_.size() && std::isfinite(tolerance(o).least_atol); ++column) {
      double size = 0;
      for (const Pullback& pullback : jacobian_.pullbacks[o])
        size = std::max(size, std::abs(gradient(pullback, column)));
      if (size > tolerance(o).least_atol && size < tolerance(o).scale / 100) faint.emplace_back(size, column);
    }
    std::ranges::sort(faint);
    const int64_t checked = checked_;
    for (size_t k = 0; k < faint.size() && !has_mismatch(); k += 1 + faint.size() / most_faint_columns)
      check_columns(faint[k].second, 1);
    checked_ = checked;  // a projection has counted them
  }

  int64_t output_count() const { return std::ssize(jacobian_.subject.output_values()); }
  const Tolerance& tolerance(size_t o) const { return jacobian_.tolerances[v_][o]; }
  double gradient(const Pullback& pullback, int64_t column) const { return variable_.of(pullback.gradient)[column]; }

  bool has_mismatch() const {
    const auto is_found = [](const Worst& worst) { return worst.count > 0; };
    return std::ranges::any_of(entries_, is_found) || std::ranges::any_of(wholes_, is_found);
  }

  bool is_kink(const Slope& slope, size_t o) const {
    return slope.is_kink && slope.error > tolerance(o).at(slope.value);
  }

  /// By how much a derivative is further from the differences than is allowed.
  double excess(double analytic, const Slope& slope, size_t o) const {
    if (!std::isfinite(analytic)) return INFINITY;
    return std::abs(analytic - slope.value) - tolerance(o).between(analytic, slope.value).at(slope.value) - slope.error;
  }

  // A coarse dtype's gradient may be mostly rounding, where terms cancel. And its long steps can cross so many small
  // kinks that the function looks smooth, with a slope that is not the one at the centre. Backward shows those, as
  // jumps. Once a fault is sure, neither is worth asking again.
  bool is_excused(double excess, int64_t column, size_t o, const Values& upstream, double analytic, double step) const {
    if (report_.dtype == DType::f64 || !std::isfinite(excess) || entries_[o].count > 0 || wholes_[o].count > 0)
      return false;
    if (excess <= 4 * jacobian_.jitter(v_, column, o, upstream, analytic)) return true;
    return !jacobian_.differences.is_f64() && excess <= jacobian_.unevenness(v_, column, o, upstream, step);
  }

  /// Records the entry if it is wrong beyond doubt.
  bool blame(int64_t column, size_t o, int64_t row, double analytic, const Slope& slope) {
    const double over = excess(analytic, slope, o) - slope.doubt;
    if (over <= 0 || is_excused(over, column, o, one_hot(outputs_[o], row), analytic, slope.step)) return false;
    entries_[o].add(column, row, analytic, slope.value);
    return true;
  }

  // The zeros beside a kink are no evidence: they would pass relu at nothing but 0.
  void check_column(int64_t column, const Slopes& all_slopes) {
    int64_t zeros = 0, skipped = 0;
    for (size_t o = 0; o < outputs_.size(); ++o) {
      const auto slopes = outputs_[o].of(all_slopes);
      for (int64_t row = 0; row < std::ssize(slopes); ++row) {
        const Slope& slope = slopes[row];
        if (is_kink(slope, o)) {
          add_kink(column, o, row, slope);
          ++skipped;
          continue;
        }
        // Fast mode does not know single entries.
        const double analytic = rows_.empty() ? slope.value : variable_.of(rows_[o][row])[column];
        if (blame(column, o, row, analytic, slope)) {
          ++checked_;
        } else if (slope.is_flat && analytic == 0) {
          ++zeros;
        } else if (excess(analytic, slope, o) <= 0 && tolerance(o).resolves(slope.value, slope.error)) {
          ++(std::abs(slope.value) > slope.error ? checked_ : zeros);
        } else {
          ++report_.unresolved_entries;
          ++skipped;
        }
      }
      if (std::ranges::none_of(slopes, [&](const Slope& slope) { return is_kink(slope, o); }))
        check_whole_upstream(column, o, slopes);
    }
    if (skipped == 0) checked_ += zeros;
  }

  // One-hot upstream gradients miss a rule that is not linear in them.
  void check_whole_upstream(int64_t column, size_t o, std::span<const Slope> slopes) {
    for (const Pullback& pullback : jacobian_.pullbacks[o]) {
      const Projection wanted(slopes, pullback.upstream);
      const double got = gradient(pullback, column), miss = std::abs(got - wanted.value);
      const Tolerance allowed = tolerance(o).between(got, wanted.value);
      const bool is_suspect = miss > allowed.at(wanted.size) + wanted.likely_error;
      if (rows_.empty() && is_suspect && entries_[o].count == 0 && wholes_[o].count == 0)
        find_row(column, o, slopes, pullback);
      const double over = miss - wanted.slack(allowed) - wanted.doubt;
      if (over > 0 && !is_excused(over, column, o, pullback.upstream, got, wanted.step))
        return wholes_[o].add(column, -1, got, wanted.value);
    }
  }

  /// Halves the upstream gradient until one element is left, and checks that entry.
  void find_row(int64_t column, size_t o, std::span<const Slope> slopes, const Pullback& pullback) {
    int64_t first = 0, last = std::ssize(slopes);
    while (last - first > 1) {
      const int64_t middle = (first + last) / 2;
      std::array<Values, 2> halves;
      for (int64_t i = 0; i < std::ssize(slopes); ++i) {
        halves[0].push_back(i >= first && i < middle ? pullback.upstream[i] : 0);
        halves[1].push_back(i >= middle && i < last ? pullback.upstream[i] : 0);
      }
      const Subject& subject = jacobian_.subject;
      const std::vector<Values> got =
          subject.pull_back(subject.first_run(), 2, [&](size_t k) { return subject.upstream_for(o, halves[k]); });
      const auto miss = [&](int k) {
        return std::abs(variable_.of(got[k])[column] - Projection(slopes, halves[k]).value);
      };
      (miss(0) >= miss(1) ? last : first) = middle;
    }
    const double analytic = variable_.of(jacobian_.rows(o, std::array{first})[0])[column];
    blame(column, o, first, analytic, slopes[first]);
  }

  void add_kink(int64_t column, size_t o, int64_t row, const Slope& slope) {
    ++report_.kink_count;
    if (report_.kinks.size() == listed_kinks) return;
    const double analytic = variable_.of(rows_.empty() ? jacobian_.rows(o, std::array{row})[0] : rows_[o][row])[column];
    report_.kinks.push_back(
        {entry_at({&variable_, column}, {&outputs_[o], row}, analytic, slope.value), slope.left, slope.right});
  }

  /// With `must_be_sharp`, the differences' own error counts against the line.
  Suspicion judge(const Line& line, const Slopes& slopes, bool must_be_sharp) const {
    Suspicion suspicion = Suspicion::none;
    for (size_t o = 0; o < outputs_.size(); ++o) {
      for (const Pullback& pullback : jacobian_.pullbacks[o]) {
        double got = 0, size = 0, length = 0;
        for (size_t j = 0; j < line.direction.size(); ++j) {
          const double term = gradient(pullback, line.first + j) * line.direction[j];
          got += term;
          size += term * term;
          length += line.direction[j] * line.direction[j];
        }
        const Projection wanted(outputs_[o].of(slopes), pullback.upstream);
        size = std::max(std::sqrt(size), std::abs(wanted.value));
        length = std::sqrt(length);
        const double allowed = tolerance(o).atol * length + tolerance(o).rtol * size;
        // One wrong element is diluted among the others, and a false suspicion costs only time.
        if (std::abs(got - wanted.value) > allowed / 4 + wanted.likely_error + wanted.kink) return Suspicion::wrong;
        const bool is_clear = must_be_sharp ? wanted.likely_error <= allowed + 1e-7 * tolerance(o).scale * length
                                            : tolerance(o).resolves(size / length, wanted.likely_error / length);
        if (wanted.kink > allowed || !is_clear) suspicion = Suspicion::unclear;
      }
    }
    return suspicion;
  }

  void split(const Line& line, std::vector<std::pair<Suspicion, Line>>& suspects) {
    const int64_t size = std::ssize(line.direction);
    if (size <= branches) return check_columns(line.first, size);
    std::vector<Line> parts;
    for (int64_t k = 0; k < branches; ++k) {
      const auto begin = line.direction.begin() + k * size / branches;
      const auto end = line.direction.begin() + (k + 1) * size / branches;
      parts.push_back({v_, line.first + k * size / branches, {begin, end}, line.step});
    }
    const std::vector<Slopes> slopes = jacobian_.differences.quick(parts);
    for (size_t k = 0; k < parts.size(); ++k) {
      // In f64 a part that is not sharp holds something unusual, such as a kink, which could hide a fault.
      const Suspicion suspicion = judge(parts[k], slopes[k], jacobian_.differences.is_f64());
      if (suspicion == Suspicion::none) {
        checked_ += std::ssize(parts[k].direction) * output_count();
      } else {
        suspects.emplace_back(suspicion, std::move(parts[k]));
      }
    }
  }

  const Jacobian& jacobian_;
  size_t v_;
  const Part& variable_;
  const std::vector<Part>& outputs_;
  const std::vector<std::vector<Values>>& rows_;
  Report& report_;
  std::vector<Worst> entries_, wholes_;  // for each output
  int64_t checked_ = 0;
};

}  // namespace

void compare_jacobian(const Jacobian& jacobian, Dice& dice, Report& report) {
  const Subject& subject = jacobian.subject;
  std::vector<std::vector<Values>> rows;
  for (size_t o = 0; !report.fast_mode && o < subject.outputs().size(); ++o)
    rows.push_back(jacobian.rows(o, count_from(0, subject.outputs()[o].size())));
  for (size_t v = 0; v < subject.variables().size(); ++v) {
    if (is_spoiled(report, subject.variables()[v])) continue;
    Comparison comparison(jacobian, v, rows, report);
    if (report.fast_mode) {
      comparison.check_projections(dice);
    } else {
      comparison.check_columns(0, subject.variables()[v].size());
    }
    comparison.conclude(dice);
  }
}

}  // namespace kiln::detail::gradients
