// What the CPU's vector loops do in ways of their own: maths in f32, narrow floats, and copies by tiles.
#include <bit>
#include <cmath>
#include <limits>

#include "kiln/detail/float_math.h"
#include "support/support.h"

namespace kiln::test {
namespace {

using Limits = std::numeric_limits<float>;

/// Floats of every size and both signs, with those at which some function changes its course.
std::vector<float> floats_of_every_size() {
  std::vector<float> values;
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 40009) values.push_back(std::bit_cast<float>(uint32_t(bits)));
  for (const float edge : {0.0F, Limits::denorm_min(), 0.625F, 1.0F, 4.0F, 10.0F, 30.0F, 87.3F, 88.72F, 88.73F, 103.9F,
                           104.1F, 65504.0F, 65520.0F, Limits::max(), Limits::infinity()})
    values.insert(values.end(), {edge, -edge});
  return values;
}

/// Results below `least` may be 0.
void expect_within_ulps(const std::vector<float>& found, double (*exact)(double), double ulps, double least = 0) {
  const std::vector<float> inputs = floats_of_every_size();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const double wanted = exact(inputs[i]);
    const auto rounded = static_cast<float>(wanted);
    if (std::isnan(wanted)) {
      ASSERT_TRUE(std::isnan(found[i])) << found[i];
    } else if (std::isinf(rounded)) {
      ASSERT_EQ(found[i], rounded) << "at " << inputs[i];
    } else {
      const double ulp = std::nextafter(std::abs(rounded), Limits::infinity()) - std::abs(rounded);
      ASSERT_NEAR(found[i], wanted, std::abs(wanted) < least ? least : ulps * ulp) << "at " << inputs[i];
      ASSERT_EQ(std::signbit(found[i]), std::signbit(wanted)) << "at " << inputs[i];
    }
  }
}

TEST(CpuLoops, MathsIsRightToTheLastPlacesForFloatsOfEverySize) {
  std::vector<float> values = floats_of_every_size();
  const Tensor x = tensor(values);
  expect_within_ulps(
      exp(x).to_vector<float>(), [](double at) { return std::exp(at); }, 1.5);
  expect_within_ulps(
      tanh(x).to_vector<float>(), [](double at) { return std::tanh(at); }, 2);
  expect_within_ulps(
      sigmoid(x).to_vector<float>(), [](double at) { return 1 / (1 + std::exp(-at)); }, 3, 3e-39);
  for (float& value : values) value = detail::float_math::erf(value);  // which the op uses only without glibc's
  expect_within_ulps(
      values, [](double at) { return std::erf(at); }, 2);
}

template <class T>
void expect_to_round_as_one_element_does() {
  const std::vector<float> values = floats_of_every_size();
  const std::vector<float> found = tensor(values).to(dtype_of<T>).to(DType::f32).template to_vector<float>();
  for (size_t i = 0; i < values.size(); ++i) {
    const float wanted = T(values[i]);
    ASSERT_TRUE(std::isnan(wanted) ? std::isnan(found[i])
                                   : std::bit_cast<uint32_t>(found[i]) == std::bit_cast<uint32_t>(wanted))
        << values[i] << " became " << found[i] << " and not " << wanted;
  }
}

TEST(CpuLoops, RowsOfNarrowFloatsRoundAsOneElementDoes) {
  expect_to_round_as_one_element_does<Half>();
  expect_to_round_as_one_element_does<BFloat16>();
}

TEST(CpuLoops, CopiesOfPermutedSlicesKeepEveryElement) {
  for (const DType dtype : {DType::f32, DType::i64}) {
    for (const Shape& shape : {Shape{3, 67, 131}, Shape{5, 4, 9}, Shape{2, 2, 8300}, Shape{70, 33, 3}}) {
      const Tensor whole = arange(shape.numel()).to(dtype).view(shape);
      Shape order{0, 1, 2};
      do {
        const Tensor view = whole.slice(2, 1, shape[2]).permute(order);
        const std::vector<int64_t> found = view.contiguous().to(DType::i64).to_vector<int64_t>();
        for (int64_t i = 0; i < view.numel(); ++i) {
          int64_t wanted = 1, rest = i;
          for (int dim = 2; dim >= 0; rest /= view.size(dim--)) wanted += rest % view.size(dim) * view.strides()[dim];
          ASSERT_EQ(found[i], wanted) << "element " << i << " of " << dtype << ' ' << shape << " in order " << order;
        }
      } while (std::next_permutation(order.begin(), order.end()));
    }
  }
}

}  // namespace
}  // namespace kiln::test
