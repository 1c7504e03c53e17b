#include <stdexcept>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Compile);

/// Runs a test by default and with `fixed`.
template <class Test>
void in_both_modes(const Test& test) {
  for (const bool fixed : {false, true}) {
    SCOPED_TRACE(fixed ? "fixed" : "default");
    test(CompileOptions{.fixed = fixed});
  }
}

/// A small classifier with its optimizer, always starting from the same weights.
struct Learner {
  explicit Learner(Device device) : net(make_net(device)), optimizer(net.parameters(), {.lr = 0.01}) {}

  static nn::Sequential make_net(Device device) {
    manual_seed(7);
    nn::Sequential net(nn::Linear(6, 16), nn::ReLU(), nn::Dropout(0.25), nn::Linear(16, 3));
    net.to(device);
    return net;
  }

  Tensor loss(const Tensor& x, const Tensor& y) { return nll_loss(log_softmax(net(x), -1), y); }

  Tensor step(const Tensor& x, const Tensor& y) {
    Tensor value = loss(x, y);
    optimizer.zero_grad();
    value.backward();
    optimizer.step();
    return value;
  }

  /// Copies of the weights and of the gradients that exist.
  TensorList snapshot() const {
    TensorList copies;
    for (const Tensor& weight : net.parameters()) {
      copies.push_back(weight.detach().clone());
      if (weight.grad().defined()) copies.push_back(weight.grad().clone());
    }
    return copies;
  }

  nn::Sequential net;
  optim::AdamW optimizer;
};

/// A GPU's fused kernels add in another order than its eager ones.
void expect_same(const TensorList& actual, const TensorList& wanted) {
  ASSERT_EQ(actual.size(), wanted.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    const bool is_rounded = actual[i].device().is_cuda() && is_floating(actual[i].dtype());
    EXPECT_TRUE(is_rounded ? is_close(actual[i], wanted[i], 1e-5) : has_same_bits(actual[i], wanted[i]))
        << "tensor " << i;
  }
}

/// A run that changes, between steps, each kind of state that a plan depends on. Returns all that it saw.
template <class Step>
TensorList eventful_run(Learner& learner, Step& step, const Tensor& x, const Tensor& y) {
  TensorList seen;
  const auto take = [&](int64_t rows) {
    seen.push_back(step(x.slice(0, 0, rows), y.slice(0, 0, rows)).detach());
    for (const Tensor& tensor : learner.snapshot()) seen.push_back(tensor);
  };
  manual_seed(1);
  for (int i = 1; i <= 3; ++i) {
    learner.optimizer.set_lr(0.01 * i);
    take(8);
    seen.push_back(rand({2}));
  }
  take(4);
  manual_seed(UINT64_MAX - 5);
  take(8);
  learner.net.eval();
  take(8);
  learner.net.train();
  take(8);
  learner.net.parameters()[0].requires_grad_(false);
  take(8);
  learner.net.parameters()[0].requires_grad_(true);
  take(8);
  return seen;
}

TEST_P(Compile, FollowsTheEagerStepThroughEveryChangeOfState) {
  in_both_modes([&](const CompileOptions& options) {
    const Tensor x = randn({8, 6}, on_device()), y = randint(0, 3, {8}, on_device(DType::i64));
    Learner eager(device()), learner(device());
    auto eager_step = [&](const Tensor& a, const Tensor& b) { return eager.step(a, b); };
    auto step = compile([&](const Tensor& a, const Tensor& b) { return learner.step(a, b); }, options);
    const TensorList wanted = eventful_run(eager, eager_step, x, y);
    expect_same(eventful_run(learner, step, x, y), wanted);
    EXPECT_EQ(step.stats().traces, 4);  // the first, the smaller batch, eval, and the frozen weight
    EXPECT_EQ(step.stats().is_graph, device().is_cuda());
  });
}

TEST_P(Compile, GradientsAccumulateOverCalls) {
  in_both_modes([&](const CompileOptions& options) {
    const Tensor x = randn({8, 6}, on_device()), y = randint(0, 3, {8}, on_device(DType::i64));
    const auto run = [&](Learner& learner, auto backward, auto update) {
      manual_seed(1);
      TensorList seen;
      for (int round = 0; round < 3; ++round) {
        for (int i = 0; i < 3; ++i) backward(x * (i + 1), y);
        for (const Tensor& tensor : learner.snapshot()) seen.push_back(tensor);
        update();
      }
      for (const Tensor& tensor : learner.snapshot()) seen.push_back(tensor);
      return seen;
    };
    const auto backward = [](Learner& learner) {
      return [&learner](const Tensor& a, const Tensor& b) { learner.loss(a, b).backward(); };
    };
    const auto update = [](Learner& learner) {
      return [&learner] {
        learner.optimizer.step();
        learner.optimizer.zero_grad();
      };
    };
    Learner eager(device()), learner(device());
    const TensorList wanted = run(eager, backward(eager), update(eager));
    expect_same(run(learner, compile(backward(learner), options), compile(update(learner), options)), wanted);
  });
}

TEST_P(Compile, LaterCallsOverwriteNoResultOrGradient) {
  in_both_modes([&](const CompileOptions& options) {
    const Tensor w = floats({1, 2}).requires_grad_();
    auto step = compile(
        [&](const Tensor& x) {
          w.set_grad({});
          Tensor loss = sum(w * x);
          loss.backward();
          return loss;
        },
        options);
    const Tensor first = step(floats({3, 4})), first_grad = w.grad();
    EXPECT_TRUE(has_values(step(floats({5, 6})), {17}));
    EXPECT_FALSE(first.requires_grad());
    EXPECT_TRUE(has_values(first, {11}));
    EXPECT_TRUE(has_values(first_grad, {3, 4}));
    EXPECT_TRUE(has_values(w.grad(), {5, 6}));
  });
}

TEST_P(Compile, AFailedTraceChangesNothing) {
  in_both_modes([&](const CompileOptions& options) {
    const Tensor x = randn({8, 6}, on_device()), y = randint(0, 3, {8}, on_device(DType::i64));
    Learner learner(device());
    enum class Fault { read, exception, none } fault = Fault::read;
    auto step = compile(
        [&](const Tensor& a, const Tensor& b) {
          const Tensor loss = learner.step(a, b);
          if (fault == Fault::read) loss.item<float>();
          if (fault == Fault::exception) throw std::logic_error("the user's own");
        },
        options);
    const TensorList before = learner.snapshot();
    const RandomState random = random_state();
    EXPECT_TRUE(fails_with([&] { step(x, y); }, {"item", "compiled step"}));
    fault = Fault::exception;
    EXPECT_THROW(step(x, y), std::logic_error);
    expect_same(learner.snapshot(), before);
    EXPECT_EQ(random_state(), random);
    fault = Fault::none;
    step(x, y);
    EXPECT_FALSE(has_same_bits(learner.snapshot()[0], before[0]));
  });
}

TEST_P(Compile, WritesReachArgumentsAndCapturedTensorsAndRaiseVersions) {
  in_both_modes([&](const CompileOptions& options) {
    const Tensor total = floats({0, 0}), w = floats({1, 1}).requires_grad_();
    auto step = compile(
        [&](const Tensor& x) {
          const Tensor constant = floats({1, 2});
          constant *= 2;
          x += constant;
          total += x;
        },
        options);
    const Tensor x = floats({0, 9, 0, 9});
    step(x.slice(0, 0, 4, 2));
    const Tensor uses_total = sum(w * total);
    step(x.slice(0, 0, 4, 2));
    EXPECT_TRUE(has_values(x, {4, 9, 8, 9}));
    EXPECT_TRUE(has_values(total, {6, 12}));
    EXPECT_TRUE(fails_with([&] { uses_total.backward(); }, {"mul", "written in place"}));
    if (options.fixed) {
      EXPECT_TRUE(fails_with([&] { step(total); }, {"argument 0", "shares"}));
    } else {
      step(total);
      EXPECT_TRUE(has_values(total, {16, 32}));
    }
  });
}

TEST_P(Compile, ReturnsTuplesListsAndItsOwnArguments) {
  in_both_modes([&](const CompileOptions& options) {
    auto pair = compile([](const Tensor& x) { return std::pair{x, x * 2}; }, options);
    auto list = compile([&](const Tensor& x) { return TensorList{pair(x + 1).second, {}}; }, options);
    const auto [same, twice] = pair(floats({1}));
    pair(floats({5}));
    EXPECT_TRUE(has_values(same, {1}));
    EXPECT_TRUE(has_values(twice, {2}));
    EXPECT_TRUE(has_values(list(floats({1}))[0], {4}));
    EXPECT_FALSE(list(floats({1}))[1].defined());
  });
}

TEST_P(Compile, AnArgumentGetsItsGradientIfItIsALeaf) {
  in_both_modes([&](const CompileOptions& options) {
    auto step = compile([](const Tensor& x) { sum(x * x).backward(); }, options);
    const Tensor a = floats({1, 2}).requires_grad_(), b = floats({3, 4}).requires_grad_();
    for (const Tensor& x : {a, b, a}) step(x);
    EXPECT_TRUE(has_values(a.grad(), {4, 8}));
    EXPECT_TRUE(has_values(b.grad(), {6, 8}));
    const Tensor outside = a * 2;
    auto captures = compile([&] { sum(outside).backward(); }, options);
    if (options.fixed) {
      EXPECT_TRUE(fails_with([&] { step(outside); }, {"argument 0", "detach"}));
      EXPECT_TRUE(fails_with([&] { captures(); }, {"mul", "before the compiled step"}));
    } else {
      step(outside);
      captures();
      EXPECT_TRUE(has_values(a.grad(), {4 + 8 + 2, 8 + 16 + 2}));
    }
  });
}

TEST_P(Compile, ATensorThatTheStepKeepsShowsTheLastReplay) {
  in_both_modes([&](const CompileOptions& options) {
    Tensor kept;
    auto step = compile(
        [&](const Tensor& x) {
          kept = x + 1;
          return kept * 2 * 2 * 2;
        },
        options);
    step(floats({1}));
    step(floats({2}));
    EXPECT_TRUE(has_values(kept, {3}));
  });
}

TEST_P(Compile, FollowsAModelThatMoves) {
  in_both_modes([&](const CompileOptions& options) {
    nn::Linear layer(2, 2);
    auto forward = compile(
        [&](const Tensor& x) { return layer(x.to(layer.parameters()[0].device()).to(layer.parameters()[0].dtype())); },
        options);
    const NoGrad no_grad;
    const Tensor x = randn({3, 2}), before = forward(x);
    layer.to(device());
    layer.to(DType::f64);
    const Tensor after = forward(x);
    EXPECT_EQ(after.device(), device());
    EXPECT_EQ(after.dtype(), DType::f64);
    EXPECT_TRUE(is_close(before, after));
  });
}

TEST_P(Compile, ReusesMemory) {
  auto chain = compile(
      [](Tensor x) {
        for (int i = 0; i < 50; ++i) x = x + 1;
        return x;
      },
      {.rewrite = false});
  const Tensor x = zeros({1024}, on_device());
  EXPECT_TRUE(is_close(chain(x), x + 50));
  EXPECT_EQ(chain.stats().calls, 50);
  EXPECT_EQ(chain.stats().planned_bytes, 3 * x.nbytes());  // one is the argument
}

TEST_P(Compile, ABadLabelIsReportedAndTheNextCallWorks) {
  in_both_modes([&](const CompileOptions& options) {
    auto loss = compile([](const Tensor& x, const Tensor& y) { return nll_loss(x, y); }, options);
    const Tensor x = floats({-1, -2}, {1, 2});
    EXPECT_TRUE(fails_with([&] { loss(x, indices({41})); }, {"nll_loss", "41"}));
    EXPECT_TRUE(has_values(loss(x, indices({1})), {2}));
  });
}

TEST_P(Compile, ReplaysOnTheCurrentStream) {
  in_both_modes([&](const CompileOptions& options) {
    const Tensor total = zeros({1 << 20}, on_device());
    auto step = compile([&] { total += 1; }, options);
    for (int i = 0; i < 6; ++i) {
      const StreamScope scope(i % 2 == 0 ? Stream(device()) : Stream::create(device()));
      step();
    }
    synchronize();
    EXPECT_TRUE(has_values(mean(total), {6}, 0));
  });
}

}  // namespace
}  // namespace kiln::test
