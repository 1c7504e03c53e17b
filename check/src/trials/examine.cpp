// A right kernel gives the same results whatever its buffers and their surroundings held. Where poison there changes a
// result, bisection finds the buffer. Its poison is then left out and the search goes on, so that one hides no other.
#include <cmath>

#include "kiln/detail/unravel_index.h"
#include "kiln/kernel/require.h"
#include "trial.h"

namespace kiln::checking {
namespace {

constexpr size_t most_buffers_blamed = 8;

class Examination {
 public:
  explicit Examination(const Trial& trial) : trial_(trial), clean_(run(trial)) {}

  Outcome finish() {
    Poison poison = Poison::everywhere();
    Outcome poisoned = run_with(poison);
    add_damage(poisoned);
    if (!first_change(poisoned, Sameness::bits)) return std::move(clean_);

    const Outcome again = run_with({});
    while (const auto change = first_change(again, Sameness::values)) add_unrepeatable(*change);
    while (const auto change = first_change(poisoned, Sameness::values)) {
      if (poison.spared.size() == most_buffers_blamed) return std::move(clean_);
      if (const std::optional<int> spot = blame_a_spot(poison.spared, 2 * std::ssize(clean_.buffers))) {
        poison.spared.push_back(*spot);
        poisoned = run_with(poison);
      } else {
        add_unrepeatable(*change);
      }
    }
    auto noise = first_change(again, Sameness::bits);
    if (!noise) noise = first_change(poisoned, Sameness::bits);
    if (noise) {
      clean_.noise = flaw_in(*noise, Fault::not_repeatable,
                             "rounding noise: the same call gives other last bits, as atomic additions in another "
                             "order do, which is no sign of a wrong rule");
    }
    return std::move(clean_);
  }

 private:
  /// A result of the clean run, and how another run differs from it.
  struct Changed : Change {
    Result* result;
    const Result* other;  // null if that run threw
  };

  /// Poison can make a run throw, as an index of -1 does. It then has no results.
  Outcome run_with(const Poison& poison) const {
    try {
      return run(trial_, {.poison = poison});
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error&) {
      return {};
    }
  }

  /// A stray write of what the guard held anyway shows only in the other run.
  void add_damage(const Outcome& other) {
    for (const Flaw& flaw : other.flaws) {
      const auto is_same = [&](const Flaw& known) {
        return known.fault == flaw.fault && known.operand == flaw.operand;
      };
      if (flaw.fault != Fault::wrong_gradient && std::ranges::none_of(clean_.flaws, is_same))
        clean_.flaws.push_back(flaw);
    }
  }

  std::optional<Changed> first_change(const Outcome& other, Sameness sameness) {
    for (auto& [key, result] : clean_.effects) {
      if (std::ranges::count(unrepeatable_, &result) > 0) continue;
      if (!other.effects.contains(key)) return Changed{{{}, "is computed, then the call throws"}, &result, nullptr};
      if (auto change = change_between(result, other.effects.at(key), sameness))
        return Changed{std::move(*change), &result, &other.effects.at(key)};
    }
    return {};
  }

  static Flaw flaw_in(const Changed& change, Fault fault, const std::string& cause) {
    const Result& result = *change.result;
    return {fault, concat(cause, ": ", result.title(), ' ', change.text), result.operand,
            result.role == Role::gradient};
  }

  // A race strikes other elements each time, so none of the result can be trusted.
  void add_unrepeatable(const Changed& change) {
    clean_.flaws.push_back(
        flaw_in(change, Fault::not_repeatable, "the same call gives other values, by more than rounding explains"));
    std::ranges::fill(change.result->slack, INFINITY);
    unrepeatable_.push_back(change.result);
  }

  /// Adds the flaw of the first spot whose poison changes a result, and gives that spot.
  std::optional<int> blame_a_spot(const std::vector<int>& spared, int spots) {
    const auto matters = [&](int count) {
      return first_change(run_with({count, spared}), Sameness::values).has_value();
    };
    int harmless = 0, harmful = spots;
    while (harmful - harmless > 1) {
      const int middle = (harmless + harmful) / 2;
      (matters(middle) ? harmful : harmless) = middle;
    }
    // A race need not show on every run, so the poison is blamed only if it does the same twice more.
    const Outcome guilty = run_with({harmful, spared}), twin = run_with({harmful, spared});
    const auto change = first_change(guilty, Sameness::values), repeat = first_change(twin, Sameness::values);
    if (spots == 0 || !change || !repeat || change->places != repeat->places || matters(harmless)) return {};

    const BufferLabel& buffer = clean_.buffers[harmless / 2];
    Flaw flaw = harmless % 2 == 0 ? explain_contents(*change, buffer)
                                  : flaw_in(*change, Fault::reads_outside,
                                            concat("the result depends on memory outside ", buffer.title()));
    flaw.message += buffer.footnote();
    // A sum into zeros is right, and worth comparing.
    if (flaw.fault != Fault::reads_uninitialized) {
      for (const int64_t place : change->places) change->result->slack[place] = INFINITY;
    }
    clean_.flaws.push_back(std::move(flaw));
    return harmless;
  }

  static Flaw explain_contents(const Changed& change, const BufferLabel& buffer) {
    const Result& result = *change.result;
    const auto is_untouched = [&](int64_t i) {
      const double poisoned = change.other->values[i];
      return result.values[i] == 0 && (std::isnan(poisoned) || poisoned == -1 || poisoned == UINT8_MAX);
    };
    if (change.places.empty() || !std::ranges::all_of(change.places, is_untouched)) {
      return flaw_in(change, Fault::reads_uninitialized,
                     concat(buffer.title(), " is not cleared before it is read or added to, so what it held matters"));
    }
    const std::string message =
        concat(change.places.size(), " of the ", result.values.size(), " elements of ", result.title(),
               " were not written, the first at ", detail::unravel_index(change.places[0], result.tensor.shape()),
               buffer.title() == result.title() ? "" : concat("\nthey come from ", buffer.title()),
               result.role == Role::gradient ? "\na gradient's buffer that is written in part must be cleared" : "");
    return {Fault::unwritten_output, message, result.operand, result.role == Role::gradient};
  }

  const Trial& trial_;
  Outcome clean_;
  std::vector<const Result*> unrepeatable_;
};

}  // namespace

Outcome examine(const Trial& trial) { return Examination(trial).finish(); }

}  // namespace kiln::checking
