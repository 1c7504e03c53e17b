#include "harder.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <set>

#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::checking {
namespace {

using Kind = Derived::Kind;
using Numbers = std::vector<double>;

/// Each is odd, and just past a usual block: a warp, and blocks of 256, 4096 and 16,384 elements.
constexpr int64_t tail_size = 37, block_size = 259, row_sizes[] = {4099, 16411};
/// A derived sample's inputs and results may have this many elements, plus five times those of the given one.
constexpr int64_t spare_elements = int64_t{1} << 16;
constexpr int most_extreme_inputs = 4;
constexpr int large_factor = 64;

bool has_floats(const Tensor& input) { return holds_floats(input) && input.numel() > 0; }

/// In the dtype and the memory order of `like`.
Tensor tensor_like(const Tensor& like, const Shape& shape, const Numbers& values) {
  return detail::empty_strided(shape, strides_like(shape, like), like.dtype(), {}).copy_(tensor(values, shape));
}

/// New values that are spread as the old ones are. Each lies between two neighbours, on the same side of 0, so that it
/// stays in the function's domain and ties with no other. Whole numbers that repeat, as in a mask, stay whole.
Numbers drawn_like(const Tensor& input, int64_t count, Dice& dice) {
  Numbers known = input.to_vector<double>(), values(count);
  std::erase_if(known, [](double value) { return std::isnan(value); });
  if (known.empty()) known.push_back(NAN);
  std::ranges::sort(known);
  const bool has_repeats = !is_floating(input.dtype()) || std::ranges::adjacent_find(known) != known.end();
  const bool is_whole =
      has_repeats && std::ranges::all_of(known, [](double value) { return value == std::round(value); });
  for (double& value : values) {
    const int64_t i = dice.below(std::ssize(known));
    value = known[i];
    double other = known[i + 1 < std::ssize(known) ? i + 1 : std::max<int64_t>(i - 1, 0)];
    if (value * other <= 0) other = value / 2;
    if (!is_whole && std::isfinite(value * other)) value += (other - value) * (std::abs(dice.weight()) - 0.5);
  }
  return values;
}

Shape with_size(Shape shape, int64_t size, int64_t new_size) {
  std::replace(shape.begin(), shape.end(), size, new_size);
  return shape;
}

int64_t elements_with(const TensorList& inputs, int64_t size, int64_t new_size) {
  int64_t count = 0;
  for (const Tensor& input : inputs) count += input.defined() ? with_size(input.shape(), size, new_size).numel() : 0;
  return count;
}

/// Dimensions of one size mostly have to agree, so all of them change together.
Derived resized(TensorList inputs, int64_t size, int64_t new_size, Dice& dice) {
  for (Tensor& input : inputs) {
    if (!input.defined() || std::ranges::count(input.shape(), size) == 0) continue;
    const Shape shape = with_size(input.shape(), size, new_size);
    for (int dim = 0; new_size < size && dim < shape.rank(); ++dim) input = input.slice(dim, 0, shape[dim]);
    input = new_size < size ? empty_like(input).copy_(input)
                            : tensor_like(input, shape, drawn_like(input, shape.numel(), dice));
  }
  return {std::move(inputs), new_size == 0 ? Kind::emptied : Kind::resized,
          new_size == 0 ? "emptied" : concat("with size ", size, " made ", new_size), size};
}

/// Integers may be indices, which must stay in range and perhaps distinct, or offsets, which must end where a dimension
/// does. A kernel may well trust them.
bool integers_allow(const TensorList& inputs, int64_t size, int64_t new_size) {
  return std::ranges::all_of(inputs, [&](const Tensor& input) {
    if (!input.defined() || is_floating(input.dtype()) || input.dtype() == DType::boolean) return true;
    const std::vector<int64_t> values = input.to_vector<int64_t>();
    const int64_t largest = std::ranges::max(values);
    const bool has_size = std::ranges::count(input.shape(), size) > 0;
    if (values.size() > 1 && values[0] == 0 && std::ranges::is_sorted(values) && (has_size || largest == size))
      return false;
    return new_size > size ? !has_size : largest < new_size || largest > size;
  });
}

bool is_row_size(const TensorList& inputs, int64_t size) {
  return std::ranges::any_of(inputs,
                             [&](const Tensor& x) { return has_floats(x) && x.rank() > 0 && x.size(-1) == size; });
}

/// Grows one size by steps, for as long as the last step promises that the next is affordable.
void try_longer(const TensorList& inputs, int64_t size, int64_t result_elements, Dice& dice,
                const TrySample& try_sample) {
  const int64_t budget = spare_elements + 5 * (elements_with(inputs, size, size) + result_elements);
  std::vector<int64_t> steps = {std::max(tail_size, (size + 1) | 1), block_size};
  if (is_row_size(inputs, size)) steps.insert(steps.end(), std::begin(row_sizes), std::end(row_sizes));
  int64_t reached = size;
  for (const int64_t step : steps) {
    // A function that needs whole blocks may still take a multiple of its size.
    for (const int64_t new_size : std::set{step, ceil_div(step, size) * size}) {
      if (step <= reached || !integers_allow(inputs, size, new_size)) break;
      if (elements_with(inputs, size, new_size) + result_elements * new_size / reached > budget) return;
      if (const auto elements = try_sample(resized(inputs, size, new_size, dice))) {
        result_elements = *elements;
        reached = new_size;
      }
    }
  }
}

void try_extremes(const TensorList& inputs, size_t i, const std::string& name, const TrySample& try_sample) {
  const Tensor& input = inputs[i];
  const Numbers given = input.to_vector<double>();
  const int64_t middle = input.numel() / 2, row = input.rank() > 0 ? input.size(-1) : 1;
  const auto try_with = [&](Kind kind, const std::string& words, const Numbers& values) {
    Derived sample{inputs, kind, concat("with ", words, " in ", name)};
    sample.inputs[i] = tensor_like(input, input.shape(), values);
    try_sample(sample);
  };
  const auto filled = [&](int64_t first, int64_t count, double value) {
    Numbers values = given;
    std::fill_n(values.begin() + first, count, value);
    return values;
  };
  if (row > 1) try_with(Kind::masked, "half a row of -inf", filled(0, row / 2, -INFINITY));
  try_with(Kind::infinite, "a row of -inf", filled(0, row, -INFINITY));
  try_with(Kind::infinite, "an inf", filled(middle, 1, INFINITY));
  try_with(Kind::not_a_number, "a NaN", filled(middle, 1, NAN));
  Numbers large = given;
  for (double& value : large) value *= large_factor;
  try_with(Kind::large, concat("values ", large_factor, " times as large"), large);
}

}  // namespace

void derive_samples(const TensorList& inputs, int64_t result_elements, const Derivation& derivation,
                    const TrySample& try_sample) {
  std::set<int64_t> sizes;
  for (const Tensor& input : inputs) {
    if (input.defined()) sizes.insert(input.shape().begin(), input.shape().end());
  }
  if (sizes.contains(0)) return;
  for (const int64_t size : derivation.fixed_sizes) sizes.erase(size);

  Dice dice(derivation.seed);
  for (const int64_t size : sizes) {
    if (!derivation.resizes || size == 1) continue;  // which is mostly one that broadcasts
    try_longer(inputs, size, result_elements, dice, try_sample);
    if (integers_allow(inputs, size, 1)) try_sample(resized(inputs, size, 1, dice));
  }
  for (size_t i = 0, taken = 0; derivation.has_reference && i < inputs.size(); ++i) {
    if (has_floats(inputs[i]) && ++taken <= most_extreme_inputs)
      try_extremes(inputs, i, name_in(derivation.input_names, "input", i), try_sample);
  }
  for (const int64_t size : sizes) {
    if (derivation.empties) try_sample(resized(inputs, size, 0, dice));
  }
}

TensorList with_other_values(const TensorList& inputs, uint64_t seed) {
  Dice dice(seed);
  TensorList others = inputs;
  for (Tensor& input : others) {
    if (!has_floats(input)) continue;
    Numbers values = drawn_like(input, input.numel(), dice);
    for (double& value : values) value = value == 0 ? dice.weight() / 2 : value * std::abs(dice.weight()) / 1.5;
    input = tensor_like(input, input.shape(), values);
  }
  return others;
}

// Whether inf - inf or 0 * inf comes about depends on the order of the arithmetic. So the reference's NaN asks nothing,
// except that one in an input must not vanish altogether, and a kernel may give NaN where an infinity has led the
// reference to one, or to another infinity. Of large values, only a finite result is asked.
void relax_for(Derived::Kind kind, Effects& wanted, const Effects& actual) {
  const auto is_number = [](double value) { return !std::isnan(value); };
  const auto is_finite = [](double value) { return std::isfinite(value); };
  if (!all_outputs(wanted, is_number) || (kind == Kind::large && !all_outputs(actual, is_finite)))
    std::erase_if(wanted, [](const auto& entry) { return entry.second.role == Role::gradient; });
  for (auto& [key, result] : wanted) {
    if (kind == Kind::not_a_number && actual.contains(key) && std::ranges::all_of(actual.at(key).values, is_number))
      continue;
    const bool is_at_hand = actual.contains(key) && actual.at(key).values.size() == result.values.size();
    const bool may_spread = kind != Kind::not_a_number && !std::ranges::all_of(result.values, is_number);
    for (size_t i = 0; is_at_hand && i < result.values.size(); ++i) {
      const double want = result.values[i];
      bool is_open = !is_number(want) || (!is_number(actual.at(key).values[i]) && (may_spread || !is_finite(want)));
      if (kind == Kind::large || result.role == Role::gradient) is_open = !(std::abs(want) < FLT_MAX);
      result.slack[i] = is_open ? INFINITY : kind == Kind::large ? FLT_MAX : 0;
    }
  }
}

}  // namespace kiln::checking
