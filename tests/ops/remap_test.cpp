// pad, flip and the augmentations.
#include <kiln/kernel/layout.h>

#include <algorithm>
#include <map>

#include "support/places.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Pad);
KILN_DEVICE_SUITE(Augment);

Tensor in_any_layout(RandomCases& cases, const Tensor& x) {
  return x.rank() == 4 && cases.below(2) == 0 ? to_channels_last(x) : cases.layout_of(x);
}

int64_t padded_source(int64_t i, int64_t size, PadMode mode) {
  if (mode == PadMode::reflect) return size - 1 - std::abs(size - 1 - std::abs(i));
  if (mode == PadMode::replicate) return std::clamp<int64_t>(i, 0, size - 1);
  return mode == PadMode::circular ? (i + size) % size : i;
}

TEST_P(Pad, GivesPyTorchsValues) {
  const Tensor x = floats({1, 2, 3, 4});
  EXPECT_TRUE(has_values(pad(x, {2, -1}, {.value = 9}), {9, 9, 1, 2, 3}));
  EXPECT_TRUE(has_values(pad(x, {2, 3}, {PadMode::reflect}), {3, 2, 1, 2, 3, 4, 3, 2, 1}));
  EXPECT_TRUE(has_values(pad(x, {-1, 3}, {PadMode::reflect}), {2, 3, 4, 3, 2, 1}));
  EXPECT_TRUE(has_values(pad(x, {2, 1}, {PadMode::replicate}), {1, 1, 1, 2, 3, 4, 4}));
  EXPECT_TRUE(has_values(pad(x, {1, 2}, {PadMode::circular}), {4, 1, 2, 3, 4, 1, 2}));
  EXPECT_TRUE(has_values(pad(x, {-1, 2}, {PadMode::circular}), {2, 3, 4, 2, 3}));
  EXPECT_TRUE(has_values(pad(floats({}), {1, 1}, {.value = 5}), {5, 5}));
}

TEST_P(Pad, AgreesWithLoops) {
  RandomCases cases(1);
  for (int i = 0; i < case_count(120, 4000); ++i) {
    const Shape shape = random_shape(cases);
    const auto mode = static_cast<PadMode>(i % 4);
    std::vector<int64_t> amounts;
    Shape padded = shape, before = Shape::filled(shape.rank(), 0);
    for (int64_t dim = shape.rank() - 1, last = cases.below(shape.rank()); dim >= last; --dim) {
      const int64_t cut = mode == PadMode::circular ? 0 : shape[dim] / 3;
      for (int side = 0; side < 2; ++side) amounts.push_back(cases.below(2) * (cases.below(shape[dim] + cut) - cut));
      before[dim] = amounts[amounts.size() - 2];
      padded[dim] += before[dim] + amounts.back();
    }
    SCOPED_TRACE(::testing::Message() << "mode " << i % 4 << ", amounts " << Shape(amounts));
    std::vector<int64_t> sources;
    for_each_place(padded, [&](Shape place) {
      for (int dim = 0; dim < shape.rank(); ++dim)
        place[dim] = padded_source(place[dim] - before[dim], shape[dim], mode);
      sources.push_back(number_of(place, shape));
    });
    const PadOptions options{mode, mode == PadMode::constant ? 201 : 0};
    const Tensor x = in_any_layout(cases, randint(0, 200, shape, on_device(random_numeric_dtype(cases))));
    expect_picks(
        x, [&](const Tensor& t) { return pad(t, amounts, options); }, sources, 201);
  }
}

TEST_P(Pad, FlipAgreesWithLoops) {
  RandomCases cases(2);
  for (int i = 0; i < case_count(60, 2000); ++i) {
    const Shape shape = i == 0 ? Shape{3, 33001} : random_shape(cases);
    Dims dims;
    for (int dim = 0; dim < shape.rank(); ++dim) {
      if (i == 0 || cases.below(2) == 0) dims.push_back(dim - shape.rank());
    }
    SCOPED_TRACE(::testing::Message() << "along " << dims);
    std::vector<int64_t> sources;
    for_each_place(shape, [&](Shape place) {
      for (const int64_t dim : dims) place[dim] = shape[dim] - 1 - place[dim];
      sources.push_back(number_of(place, shape));
    });
    const Tensor x = in_any_layout(cases, randint(0, 200, shape, on_device(random_numeric_dtype(cases))));
    expect_picks(
        x, [&](const Tensor& t) { return flip(t, dims); }, sources);
  }
}

TEST_P(Pad, FillsRoundAnEmptyTensor) {
  const Tensor padded = pad(zeros({2, 0}, on_device()), {1, 1}, {.value = 7});
  EXPECT_EQ(padded.shape(), Shape({2, 2}));
  EXPECT_TRUE(has_values(padded, {7, 7, 7, 7}));
}

TEST_P(Pad, KeepsChannelsLastBothWays) {
  const Tensor x = to_channels_last(randn({2, 8, 3, 4}, on_device())).requires_grad_();
  for (const Tensor& y : {pad(x, {1, 1, 2, 0}), pad(x, {1, 1, 2, 0}, {PadMode::reflect}), flip(x, {1, 3}),
                          random_horizontal_flip(x), random_crop(x, 3, {.padding = 1})}) {
    EXPECT_TRUE(is_channels_last(y)) << y.strides();
    EXPECT_TRUE(is_channels_last(grad(y, {x}, {.grad_outputs = {y.detach()}})[0]));
  }
}

TEST_P(Pad, ExplainsWhatItRefuses) {
  const Tensor x = zeros({2, 3}, on_device(DType::u8)), images = x.view({1, 1, 2, 3});
  EXPECT_TRUE(fails_with([&] { pad(x, {1}); }, {"pad: ", "two amounts", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { pad(x, {3, 0}, {PadMode::reflect}); }, {"pad: ", "reflection", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { pad(x, {0, 4}, {PadMode::circular}); }, {"pad: ", "only once"}));
  EXPECT_TRUE(fails_with([&] { pad(x, {-2, -2}); }, {"pad: ", "cuts more"}));
  EXPECT_TRUE(fails_with([&] { pad(x, {INT64_MAX, 1}); }, {"pad: ", "too many"}));
  EXPECT_TRUE(fails_with([&] { pad(x, {1, 1}, {.value = 300}); }, {"pad: ", "300", "u8"}));
  EXPECT_TRUE(fails_with([&] { flip(x, {1, -1}); }, {"flip: ", "twice"}));
  EXPECT_TRUE(fails_with([&] { random_horizontal_flip(x); }, {"random_horizontal_flip: ", "[N, C, H, W]"}));
  EXPECT_TRUE(fails_with([&] { random_horizontal_flip(images, 1.5); }, {"1.5"}));
  EXPECT_TRUE(fails_with([&] { random_crop(images, 5, {.padding = 1}); }, {"random_crop: ", "[5, 5]", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { random_crop(images, 1, {.padding = -1}); }, {"random_crop: ", "[-1, -1]"}));
}

TEST_P(Augment, MirrorsEachImageByItsOwnCoin) {
  const Tensor image = arange(24, on_device(DType::u8)).view({1, 3, 2, 4}), images = image.expand({2000, 3, 2, 4});
  const auto count_equal = [](const Tensor& a, const Tensor& b) {
    return sum(sum(a != b, {1, 2, 3}) == 0).item<int64_t>();
  };
  const Tensor some = random_horizontal_flip(to_channels_last(images), 0.25);
  const int64_t mirrored = count_equal(some, flip(image, 3));
  EXPECT_NEAR(mirrored, 500, 70);
  EXPECT_EQ(count_equal(some, image), 2000 - mirrored);
  EXPECT_TRUE(has_same_bits(random_horizontal_flip(images, 0), images));
  EXPECT_TRUE(has_same_bits(random_horizontal_flip(images, 1), flip(images, 3)));
}

TEST_P(Augment, CropsAtEveryPlaceAboutEquallyOften) {
  const Tensor image = arange(24, on_device()).view({1, 2, 3, 4});
  const Tensor padded = pad(image, {2, 2, 1, 1}, {.value = -1}).to(Device::cpu());
  const auto cuts = random_crop(image.expand({1500, 2, 3, 4}), {3, 4}, {{1, 2}, -1}).to_vector<float>();
  std::map<std::vector<float>, int> counts;
  for (auto cut = cuts.begin(); cut != cuts.end(); cut += 24) ++counts[{cut, cut + 24}];
  for_each_place({3, 5}, [&](const Shape& corner) {
    const Tensor cut = padded.slice(2, corner[0], corner[0] + 3).slice(3, corner[1], corner[1] + 4);
    EXPECT_NEAR(counts[cut.to_vector<float>()], 100, 35) << "at " << corner;
  });
  EXPECT_EQ(counts.size(), 15U);
}

Tensor augment(const Tensor& images) { return random_crop(random_horizontal_flip(images), {4, 16}, {.padding = 2}); }

TEST_P(Augment, DependsOnlyOnTheDrawAndSendsGradientsBack) {
  RandomCases cases(3);
  const Shape shape{7, 3, 5, 16};
  manual_seed(5);
  const auto sources = (augment(arange(1, shape.numel() + 1).view(shape)) - 1).to_vector<int64_t>();
  EXPECT_EQ(random_state().draw, 2U);
  for (int i = 0; i < 14; ++i) {
    const Tensor x = in_any_layout(cases, randint(0, 200, shape, on_device(static_cast<DType>(i % 7))));
    manual_seed(5);
    expect_picks(x, augment, sources);
  }
}

TEST_P(Augment, DrawsAfreshInEachCompiledCall) {
  const Tensor images = randint(0, 256, {9, 3, 5, 16}, on_device(DType::u8));
  auto step = compile([](const Tensor& x) { return augment(x); });
  for (int i = 0; i < 3; ++i) {
    const RandomState state = random_state();
    const Tensor compiled = step(images);
    set_random_state(state);
    const KernelLog log;
    const Tensor eager = augment(images);
    EXPECT_EQ(log.entries().size(), 2U);
    EXPECT_TRUE(has_same_bits(compiled, eager));
  }
}

}  // namespace
}  // namespace kiln::test
