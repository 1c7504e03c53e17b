#include <kiln/kernel.h>

#include "compiler/generated.h"
#include "compiler/launches.h"
#include "compiler/random_program.h"

namespace kiln::test {
namespace {

KILN_FUNCTOR(Cube, numeric, (T x), { return x * x * x; });

const Op& cube() {
  static const Op& op = define_elementwise<Cube>({.name = "cube_to_fuse"});
  return op;
}

KILN_DEVICE_SUITE(Fusion);

/// Expects these launches, and the eager bits.
template <class Body, class... Tensors>
void expect_fused(const std::string& launches, const Body& body, const Tensors&... arguments) {
  auto step = compile([&](const Tensors&... list) { return TensorList{body(list...)}; });
  EXPECT_EQ(Launches::of(step, arguments...), launches);
  manual_seed(5);
  const TensorList compiled = step(arguments...);
  manual_seed(5);
  const TensorList eager = {body(arguments...)};
  for (size_t i = 0; i < eager.size(); ++i) EXPECT_TRUE(has_same_bits(compiled[i], eager[i])) << "result " << i;
}

TEST_P(Fusion, RoundsEachIntermediateAsEagerDoes) {
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    SCOPED_TRACE(dtype);
    const auto body = [](const Tensor& a, const Tensor& b) { return relu(a * b + a) / 3; };
    expect_fused("mul+add+relu+div", body, randn({2051}, on_device(dtype)), randn({2051}, on_device(dtype)));
  }
}

TEST_P(Fusion, TakesBroadcastStridedAndMixedOperands) {
  const Tensor wide = randn({6, 41}, on_device()), row = randn({16}, on_device(DType::bf16));
  const Tensor column = randn({6, 1}, on_device()), turned = randn({16, 6}, on_device()).transpose(0, 1);
  const auto body = [&](const Tensor& x) {
    return ((x + row) * column - wide.slice(1, 1, 17) + turned).to(DType::f16);
  };
  expect_fused("add+mul+sub+add+copy", body, randn({6, 16}, on_device(DType::bf16)));

  const Tensor channels = randn({8, 1, 1}, on_device());
  const auto biased = [&](const Tensor& x) { return relu(x + channels); };
  const Tensor images = randn({2, 8, 3, 5}, on_device());
  expect_fused("add+relu", biased, images);
  expect_fused("add+relu", biased, to_channels_last(images));
}

TEST_P(Fusion, JoinsTreesPredicatesIntegersAndUsersFunctors) {
  expect_fused(
      "copy+cube_to_fuse+lt+where",
      [&](const Tensor& x) {
        const Tensor cubed = cube()({x.to(DType::i64)});
        return where(x > 0.5, cubed, -7);
      },
      randn({37}, on_device()) * 9);
}

TEST_P(Fusion, SeesThroughAReshapeATransposeAndASlice) {
  const Tensor x = randn({4, 4}, on_device());
  expect_fused(
      "mul+add",
      [](const Tensor& a) {
        return (a * 2).view({2, 8}) + 1;
      },
      x);
  expect_fused(
      "mul+add", [](const Tensor& a) { return a + (a * 2).transpose(0, 1); }, x);
  expect_fused(
      "mul+add", [](const Tensor& a) { return (a * 2).slice(0, 1) + 1; }, x);
}

TEST_P(Fusion, StoresOnlyTheIntermediatesThatAreNeeded) {
  const auto body = [](const Tensor& x) {
    const Tensor middle = x * 2 + 1, between = cumsum(middle, 0);
    return TensorList{between, middle * 3};
  };
  const Tensor x = randn({1024}, on_device());
  expect_fused("mul+add+mul cumsum", body, x);
  auto chain = compile([](const Tensor& a) { return ((a + 1) * 2 - 3) * a; });
  chain(x);
  EXPECT_EQ(chain.stats().planned_bytes, 2 * x.nbytes());
}

TEST_P(Fusion, MovesNoCallPastAWriteThatItWouldNotice) {
  const auto body = [](const Tensor& x) {
    const Tensor a = cumsum(x, 0), doubled = a * 2;
    a[0].fill_(9);
    return doubled + a;
  };
  expect_fused("cumsum mul+fill+add", body, randn({8}, on_device()));
}

TEST_P(Fusion, UpdatesInPlace) {
  const Tensor average = floats({2, 4, 6, 8});
  auto step = compile([&](const Tensor& x) {
    const Tensor odd = average.slice(0, 1, 4, 2);
    odd *= 0.5;
    odd += x * 2;
  });
  EXPECT_EQ(Launches::of(step, floats({1, 2})), "mul+mul+add");
  EXPECT_TRUE(has_values(average, {2, 4, 6, 8}));  // a fixed point, for this argument
  step(floats({0, 1}));
  EXPECT_TRUE(has_values(average, {2, 2, 6, 6}));
}

TEST_P(Fusion, DropsTheElementsThatEagerDoes) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto body = [](const Tensor& x) { return dropout(relu(x), 0.3) + x; };
    expect_fused("relu+dropout+add", body, randn({2051}, on_device(dtype)));
  }
}

TEST_P(Fusion, CutsALongChain) {
  auto step = compile([](Tensor x) {
    for (int i = 0; i < 100; ++i) x = x + 1;
    return x;
  });
  EXPECT_TRUE(has_values(step(floats({1, 2})), {101, 102}));
  EXPECT_EQ(step.stats().calls, 2);
}

TensorList cast_around(const TensorList& weights) {
  TensorList results;
  for (const Tensor& weight : weights) results.push_back(cumsum(weight.to(DType::bf16), 0).to(DType::f32));
  return results;
}

TEST_P(Fusion, CastsManyTensorsInOneLaunch) {
  TensorList weights;
  for (const int64_t size : {1, 4099, 8, 2048}) weights.push_back(randn({size}, on_device()));
  const std::string casts = "copy+copy+copy+copy";
  expect_fused(casts + " cumsum cumsum cumsum cumsum " + casts, [&] { return cast_around(weights); });

  while (weights.size() < 130) weights.push_back(randn({16}, on_device()));
  auto step = compile([&] { return cast_around(weights); });
  const TensorList compiled = step(), eager = cast_around(weights);
  EXPECT_EQ(step.stats().calls, 130 + 4);
  for (size_t i = 0; i < eager.size(); ++i) EXPECT_TRUE(has_same_bits(compiled[i], eager[i])) << i;
}

TEST_P(Fusion, RaisesManyCountersInOneLaunch) {
  for (const int count : {3, 130}) {
    TensorList counters;
    for (int i = 0; i < count; ++i) counters.push_back(full({}, i, on_device(DType::i64)));
    auto step = compile([&](Tensor x) {
      for (int i = 0; i < count; ++i) {
        x = cumsum(x, 0);
        counters[i] += i + 1;
      }
      return x;
    });
    for (int run = 0; run < 2; ++run) step(zeros({2}, on_device()));
    EXPECT_EQ(step.stats().calls, count + (count == 3 ? 1 : 2));
    for (int i = 0; i < count; ++i) EXPECT_EQ(counters[i].item<int64_t>(), 3 * i + 2);
  }
}

TEST_P(Fusion, RaisesACounterBetweenItsReaders) {
  Tensor a = full({1}, 1, on_device(DType::i64)), b = full({1}, 5, on_device(DType::i64)), c = b.clone();
  auto step = compile([&] {
    a += 1;
    const Tensor after = cumsum(a, 0), before = cumsum(b, 0);
    b += 1;
    c += 1;
    return cat({after, before, b, c});
  });
  EXPECT_TRUE(has_values(step(), {2, 5, 6, 6}));
  EXPECT_TRUE(has_values(step(), {3, 6, 7, 7}));
}

TEST_P(Fusion, KeepsACastAfterWhatItReads) {
  const auto body = [](const Tensor& x) { return cumsum(cumsum(x.to(DType::f64), 0).to(DType::f32), 0); };
  expect_fused("copy cumsum copy cumsum", body, randn({8}, on_device()));
}

class FusedSource : public WithNvrtc {};

TEST_F(FusedSource, CompilesForEveryKindOfTerm) {
  const Tensor row = randn({16}), column = randn({6, 1}, {DType::f64}), wide = randn({6, 33}, {DType::f16});
  TensorList weights;
  while (weights.size() < 120) weights.push_back(randn({8 + std::ssize(weights) % 2}));
  KernelCompiler compiler({75, 90});
  compile([&](const Tensor& x) {
    const Tensor mixed = dropout(gelu(x + row), 0.5) * column + wide.slice(1, 1, 17);
    return where(mixed > 0, cube()({mixed.to(DType::i32)}), 2).to(DType::u8);
  })(randn({6, 16}, {DType::bf16}));
  compile([](const Tensor& x) { x.slice(0, 0, 9, 2) += dropout(x.slice(0, 0, 5), 0.5); })(randn({9}));
  compile([&] { return cast_around(weights); })();
  compile([](const Tensor& x) { return sum(tanh(x), 0); })(randn({2048, 1024}, {DType::bf16}));
  EXPECT_GE(compiler.count, 4);
}

TEST_F(FusedSource, CompilesForRandomPrograms) {
  KernelCompiler compiler({75, 90});
  for (int seed = 1; seed <= case_count(1, 30); ++seed) {
    RandomProgram program(seed, Device::cpu(), false);
    compile([&](const Tensor& x) { return program.step(x); })(program.make_argument());
  }
  EXPECT_GT(compiler.count, 0);
}

}  // namespace
}  // namespace kiln::test
