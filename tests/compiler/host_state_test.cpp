// A compiled step runs its host code at each call, so it follows all that this code reads and does.
#include <kiln/kernel.h>

#include <cstring>
#include <stdexcept>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(CompileHostState);

TEST_P(CompileHostState, AnAssignedVariableCarriesItsValue) {
  for (const int64_t size : {1, 1 << 19}) {
    Tensor h = zeros({size}, on_device());
    auto step = compile([&](const Tensor& x) { h = h * 0.5 + x; });
    TensorList history;
    for (int i = 0; i < 8; ++i) {
      step(floats({1}));
      history.push_back(h[0]);
    }
    EXPECT_TRUE(has_values(stack(history), {1, 1.5, 1.75, 1.875, 1.9375, 1.96875, 1.984375, 1.9921875}, 0));
    EXPECT_LE(step.stats().traces, 3);
  }
}

TEST_P(CompileHostState, StateMadeAtTheFirstCallIsKept) {
  Tensor velocity;
  auto step = compile([&](const Tensor& gradient) {
    if (!velocity.defined()) velocity = zeros_like(gradient);
    velocity *= 0.5;
    velocity += gradient;
    return velocity.clone();
  });
  for (const double wanted : {1.0, 1.5, 1.75}) EXPECT_TRUE(has_values(step(floats({1})), {wanted}));
}

TEST_P(CompileHostState, ANumberThatChangesCostsOnePlanMoreInEveryDtype) {
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::u8}) {
    SCOPED_TRACE(dtype);
    const Tensor x = (arange(9).to(device()) * 0.1 * (is_floating(dtype) ? 1 : 10)).to(dtype);
    const auto work = [](const Tensor& v, double real, int64_t whole) {
      return TensorList{v * real,    whole + v,           v == real,        v < whole * 100,
                        v[3] - real, full_like(v, whole), maximum(v, real), where(v > 0, v, real)};
    };
    for (const bool rewrite : {false, true}) {
      auto step = compile(work, {.rewrite = rewrite});
      for (int64_t i = 1; i < 6; ++i) {
        const double real = 0.1 * static_cast<double>(i);
        const TensorList actual = step(x, real, i), wanted = work(x, real, i);
        for (size_t j = 0; j < wanted.size(); ++j) EXPECT_TRUE(has_same_bits(actual[j], wanted[j])) << i << ' ' << j;
      }
      EXPECT_EQ(step.stats().traces, 2);
    }
  }
}

TEST_P(CompileHostState, SlicesOfCapturedDataMayMove) {
  const Tensor data = randn({40, 30}, on_device()), buffer = zeros({40, 30}, on_device());
  int64_t row = 0;
  auto step = compile([&] {
    buffer.select(1, row) = data.select(1, 29 - row) * 2;
    return data.slice(0, row, row + 4) - data.slice(0, 2 * row + 1, 2 * row + 5);
  });
  for (; row < 10; ++row) {
    EXPECT_TRUE(has_same_bits(step(), data.slice(0, row, row + 4) - data.slice(0, 2 * row + 1, 2 * row + 5)));
  }
  EXPECT_TRUE(has_same_bits(buffer.slice(1, 0, 10).contiguous(), flip(data.slice(1, 20), {1}) * 2));
  EXPECT_TRUE(has_values(sum(abs(buffer.slice(1, 10))), {0}));
  EXPECT_EQ(step.stats().traces, 2);
}

TEST_P(CompileHostState, FollowsBranchesSchedulesAndNewModels) {
  const auto train = [&](const auto& wrap) {
    manual_seed(2);
    const Tensor x = randn({8, 4}, on_device());
    std::unique_ptr<nn::Sequential> net;
    std::unique_ptr<optim::Adam> optimizer;
    std::unique_ptr<optim::Scheduler> scheduler;
    int calls = 0;
    auto step = wrap([&] {
      Tensor loss = mean(pow((*net)(x)-1, 2));
      loss.backward();
      if (++calls % 3 == 0) {
        optimizer->step();
        optimizer->zero_grad();
        scheduler->step();
      }
      return loss;
    });
    TensorList losses;
    for (int model = 0; model < 3; ++model) {
      net = std::make_unique<nn::Sequential>(nn::Linear(4, 8), nn::Tanh(), nn::Linear(8, 1));
      net->to(device());
      optimizer = std::make_unique<optim::Adam>(net->parameters(), optim::AdamOptions{.lr = 0.1});
      scheduler = std::make_unique<optim::Scheduler>(*optimizer, optim::cosine(6));
      for (int i = 0; i < 15; ++i) losses.push_back(step().detach());
    }
    return stack(losses);
  };
  EXPECT_TRUE(is_close(train([](auto step) { return compile(step); }), train([](auto step) { return step; }), 1e-3));
}

TEST_P(CompileHostState, APlanKeepsNoModelAlive) {
  auto layer = std::make_unique<nn::Linear>(512, 512);
  layer->to(device());
  const NoGrad no_grad;
  auto step = compile([&](const Tensor& x) { return (*layer)(x); });
  step(ones({1, 512}, on_device()));
  const size_t before = memory_stats(device()).allocated_bytes;
  layer.reset();
  EXPECT_GE(before - memory_stats(device()).allocated_bytes, 512 * 512 * sizeof(float));
}

TEST_P(CompileHostState, AStepMayFreezeANetworkAndChangeItsMode) {
  nn::Linear maker(2, 2);
  nn::Sequential judge{nn::Dropout(1), nn::Linear(2, 1)};
  maker.to(device());
  judge.to(device());
  auto step = compile([&](const Tensor& x) {
    maker.zero_grad();
    judge.requires_grad_(false);
    judge.eval();
    sum(judge(maker(x))).backward();
    judge.train();
    judge.requires_grad_(true);
  });
  for (int i = 0; i < 3; ++i) step(floats({1, 1}, {1, 2}));
  EXPECT_FALSE(judge.parameters()[0].grad().defined());
  EXPECT_TRUE(is_close(maker.bias.grad(), judge.parameters()[0].detach()[0]));
  EXPECT_EQ(step.stats().traces, 1);
}

TEST_P(CompileHostState, ALeafMadeInsideNeedsNoNewPlan) {
  for (const bool fixed : {false, true}) {
    const Tensor w = floats({2}).requires_grad_(), points = floats({1, 3});
    auto step = compile(
        [&] {
          w.set_grad({});
          const Tensor x = points.detach().requires_grad_();
          sum(pow(grad(sum(w * x * x), {x}, {.create_graph = true})[0], 2)).backward();
        },
        {.fixed = fixed});
    for (int i = 0; i < 4; ++i) step();
    EXPECT_TRUE(has_values(w.grad(), {160}));  // of 4 w² (1 + 9)
    EXPECT_EQ(step.stats().traces, 1);
  }
}

TEST(CompileHostMemory, SeesAWeightWrittenThroughAPointer) {
  for (const bool fixed : {false, true}) {
    nn::Linear layer(8, 1, {.bias = false});
    optim::SGD still(layer.parameters(), {.lr = 0});
    auto step = compile(
        [&](const Tensor& x) {
          const Autocast autocast(DType::bf16);
          still.zero_grad();
          const Tensor y = sum(layer(x));
          y.backward();
          still.step();
          return y;
        },
        {.fixed = fixed});
    step(ones({1, 8}));
    float* const weights = layer.weight.data<float>();
    for (const float value : {1.0F, 2.0F}) {
      std::fill_n(weights, 8, value);
      EXPECT_TRUE(has_values(step(ones({1, 8})), {8 * value}));
    }
  }
}

TEST(CompileHostMemory, BorrowedBuffersThatOverlapActAsInEagerCode) {
  const auto run = [](const auto& wrap) {
    std::vector<float> values(2000, 1);
    const Tensor later = from_blob(values.data() + 1, {1999}), earlier = from_blob(values.data(), {1999});
    auto step = wrap([&] {
      later += earlier;
      return earlier * 2;
    });
    step();
    return step();
  };
  const Tensor wanted = run([](auto step) { return step; });
  EXPECT_TRUE(has_values(wanted.slice(0, 0, 4), {2, 6, 8, 8}));
  EXPECT_TRUE(has_same_bits(run([](auto step) { return compile(step); }), wanted));
}

TEST(CompileHostMemory, ABufferThatIsFilledAgainTooSoonIsAnError) {
  for (const int64_t size : {3, 100000}) {
    std::vector<float> batch(size, 1);
    const Tensor x = from_blob(batch.data(), {size}), w = ones({size}).requires_grad_();
    const auto refill = [&] { std::ranges::fill(batch, batch[0] + 1); };
    auto step = compile([&] {
      Tensor total = sum(x);
      refill();
      return total;
    });
    EXPECT_TRUE(fails_with([&] { step(); }, {"pointer or another library", "outside the step"}));
    const Tensor loss = sum(w * x);
    refill();
    EXPECT_TRUE(fails_with([&] { loss.backward(); }, {"mul", "written in place"}));
  }
}

TEST_P(CompileHostState, AFailedStepLeavesItsVariablesUsable) {
  Tensor h = floats({1}), spoilt;
  const Tensor total = floats({0});
  bool fails = true;
  auto step = compile([&] {
    h = h + 1;
    total += h;
    spoilt = total * 2;
    if (fails) throw std::logic_error("the user's own");
  });
  EXPECT_THROW(step(), std::logic_error);
  EXPECT_TRUE(has_values(h, {2}));
  EXPECT_TRUE(has_values(total, {0}));
  EXPECT_TRUE(fails_with([&] { spoilt.item<float>(); }, {"no values", "failed"}));
  EXPECT_TRUE(fails_with([&] { compile([&] { return spoilt + 1; })(); }, {"no values", "failed"}));
  fails = false;
  step();
  EXPECT_TRUE(has_values(spoilt, {6}));
}

TEST_P(CompileHostState, AFailedStepLeavesTheRateAsItWas) {
  const Tensor w = floats({0}).requires_grad_();
  optim::SGD optimizer({w}, {.lr = 1});
  optim::Scheduler scheduler(optimizer, optim::warmup(3));
  w.grad() = 1;
  optimizer.step();
  const double rate = optimizer.lr();
  auto step = compile([&] {
    scheduler.step();
    w.item<float>();
  });
  EXPECT_TRUE(fails_with([&] { step(); }, {"item"}));
  EXPECT_EQ(optimizer.lr(), rate);
  optimizer.step();
  EXPECT_TRUE(has_values(w, {-2 * rate}));
  scheduler.step();
  EXPECT_EQ(optimizer.lr(), 2 * rate);
}

TEST_P(CompileHostState, ManyShapesInRotationAllGetPlans) {
  for (const bool fixed : {false, true}) {
    const Tensor x = ones({100}, on_device());
    auto step = compile([](const Tensor& v) { return sum(v); }, {.fixed = fixed});
    for (int round = 0; round < 4; ++round) {
      for (int length = 1; length <= 100; ++length)
        ASSERT_TRUE(has_values(step(x.slice(0, 0, length)), {1.0 * length}));
    }
    EXPECT_EQ(step.stats().traces, 100);
    EXPECT_LT(step.stats().unplanned_calls, 100);
  }
}

TEST_P(CompileHostState, AStepThatNeverRepeatsStopsGettingPlans) {
  const auto run = [&](const auto& wrap, const auto& check) {
    manual_seed(3);
    const Tensor w = randn({16}, on_device()).requires_grad_();
    auto step = wrap([&](double p) {
      w.set_grad({});
      sum(dropout(w, p) * w).backward();
      const NoGrad no_grad;
      w -= 0.01 * w.grad();
    });
    for (int i = 1; i <= 200; ++i) step(i / 400.0);
    check(step);
    return w.detach();
  };
  const auto check = [](const auto& step) {
    EXPECT_EQ(step.stats().traces, 64);
    EXPECT_EQ(step.stats().unplanned_calls, 136);
  };
  EXPECT_TRUE(is_close(run([](auto step) { return compile(step, {.rewrite = false}); }, check),
                       run([](auto step) { return step; }, [](const auto&) {}), 0));
}

/// Leaves other bytes on the stack each time, for the padding of the next call's attributes.
[[gnu::noinline]] void soil_stack(int pattern) {
  char junk[1 << 15];
  std::memset(junk, pattern, sizeof(junk));
  asm volatile("" : : "r"(junk) : "memory");
}

struct Padded {
  bool flag;
  double value;
  char letter;
};

const Op& padded_op = define_op({
    .name = "test_padded",
    .infer = [](Call& call) { call.will_write(0); },
    .kernels = {{.name = "nothing", .run = [](const Call& /*call*/) {}}},
});

TEST(CompileAttributes, StrayBytesInThemCauseNoNewPlan) {
  const Tensor x = randn({2, 4, 6, 6}).requires_grad_(), filters = randn({4, 4, 3, 3}).requires_grad_();
  const Tensor labels = randint(0, 4, {2}), statistic = ones({4}), spread = ones({4});
  const std::vector<std::function<Tensor()>> ops = {
      [&] {
        return cat({x, x.clone()}, 1);
      },
      [&] { return unbind(x, 1)[2].to(DType::f64); },
      [&] { return layer_norm(x, {6}) + rms_norm(x, {6}); },
      [&] { return batch_norm(x, statistic, spread, {}, {}, {.training = true}); },
      [&] { return avg_pool2d(max_pool2d(conv2d(x, filters), 2), 2); },
      [&] { return scaled_dot_product_attention(x, x, x); },
      [&] { return positional_encoding(x, 4); },
      [&] {
        return cross_entropy(mean(x, {2, 3}), labels);
      },
      [&] {
        return embedding(labels, x.reshape({8, 36}));
      },
      [&] {
        return pad(flip(cumsum(softmax(x, 1), 2), {3}), {1, 1});
      },
      [&] { return topk(dropout(x, 0.5), 2).values; },
      [&] {
        const Tensor y = zeros({1});
        Padded padded;
        padded.flag = true, padded.value = 1, padded.letter = 'a';
        padded_op.call({y}, padded);
        return x + y;
      }};
  for (size_t i = 0; i < ops.size(); ++i) {
    int pattern = 0;
    auto step = compile([&] {
      soil_stack(++pattern);
      const Tensor loss = sum(ops[i]());
      soil_stack(++pattern);
      grad(loss, {x, filters}, {.allow_unused = true});
    });
    for (int call = 0; call < 3; ++call) step();
    EXPECT_EQ(step.stats().traces, 1) << "op " << i;
  }
}

}  // namespace
}  // namespace kiln::test
