// The optimizer's launch, where it also clips and writes the weights' 16-bit copies.
#include <kiln/detail/foreign_array.h>
#include <memory>

#include "compiler/launches.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(UpdatePasses);

using Optimizer = std::unique_ptr<optim::Optimizer>;
using MakeOptimizer = Optimizer (*)(const TensorList&);

Optimizer adam(const TensorList& weights) {
  return std::make_unique<optim::AdamW>(weights, optim::AdamWOptions{.lr = 0.1});
}
Optimizer sgd(const TensorList& weights) {
  return std::make_unique<optim::SGD>(weights, optim::SGDOptions{.lr = 0.01});
}
Optimizer momentum(const TensorList& weights) {
  return std::make_unique<optim::SGD>(weights, optim::SGDOptions{.lr = 0.01, .momentum = 0.9, .weight_decay = 0.1});
}
Optimizer two_groups(const TensorList& weights) {
  return std::make_unique<optim::AdamW>(
      std::vector<optim::AdamGroup>{{{weights[0]}}, {{weights.begin() + 1, weights.end()}}});
}

/// Its loss and gradients show every bit of the weights' copies, and no pass rounds them differently.
struct Model : nn::Module {
  explicit Model(const TensorOptions& options, MakeOptimizer make = adam, DType cast_dtype = DType::bf16)
      : dtype(cast_dtype) {
    manual_seed(3);
    for (const Shape& shape : {Shape{5003}, Shape{}, Shape{3, 7}})
      add_parameter(detail::concat("w", shape.rank()), randn(shape, options));
    optimizer = make(parameters());
  }

  Tensor loss(const Tensor& x) const {
    const UnfusedSums exact(x.device());
    Tensor total = sum(x);
    for (const Tensor& weight : parameters()) {
      const Tensor copy = weight.to(dtype).to(DType::f32);
      total = total + sum(copy * copy * x[0]);
    }
    return total;
  }

  Tensor backward(const Tensor& x) const {
    optimizer->zero_grad();
    Tensor total = loss(x);
    total.backward();
    return total;
  }

  Tensor train(const Tensor& x) const {
    Tensor total = backward(x);
    optimizer->step();
    return total;
  }

  DType dtype;
  Optimizer optimizer;
};

void expect_same_state(const Model& actual, const Model& wanted) {
  for (size_t i = 0; i < wanted.parameters().size(); ++i) {
    EXPECT_TRUE(has_same_bits(actual.parameters()[i], wanted.parameters()[i])) << "weight " << i;
    EXPECT_TRUE(has_same_bits(actual.parameters()[i].grad(), wanted.parameters()[i].grad())) << "gradient " << i;
  }
  const StateDict state = actual.optimizer->state_dict();
  for (const auto& [name, tensor] : wanted.optimizer->state_dict())
    EXPECT_TRUE(has_same_bits(state.at(name), tensor)) << name;
}

using Body = std::function<Tensor(Model&, const Tensor&)>;

/// Runs `body` compiled on one model and eagerly on its twin, with gradients large and small, and `between` after each
/// step on both. Gives the compiled step's explanation, and then its launches.
std::pair<std::string, std::string> expect_eager(
    const TensorOptions& options, const Body& body, MakeOptimizer make = adam, DType dtype = DType::bf16,
    const std::function<void(Model&)>& between = [](Model&) {}) {
  Model compiled(options, make, dtype), eager(options, make, dtype);
  auto step = compile([&](const Tensor& x) { return body(compiled, x); });
  const Tensor x = zeros({2}, {.device = options.device});
  for (const double size : {1.0, 1e-3, 0.5, 2.0}) {
    SCOPED_TRACE(size);
    x.fill_(size);
    EXPECT_TRUE(has_same_bits(step(x), body(eager, x).detach()));
    expect_same_state(compiled, eager);
    between(compiled);
    between(eager);
  }
  const std::string launches = Launches::of(step, x);
  return {step.explain(), launches};
}

bool mentions(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

Tensor train(Model& model, const Tensor& x) { return model.train(x); }

Tensor clip_and_train(Model& model, const Tensor& x) {
  model.backward(x);
  Tensor norm = clip_grad_norm_(model.parameters(), 1);
  model.optimizer->step();
  return norm;
}

TEST_P(UpdatePasses, ClippingCostsOnlyTheNorm) {
  const std::pair<MakeOptimizer, std::string> cases[] = {
      {adam, "adam"}, {sgd, "sgd"}, {momentum, "sgd_momentum"}, {two_groups, "adam adam"}};
  for (const auto& [make, updates] : cases) {
    for (const DType dtype : {DType::f32, DType::f64, DType::bf16}) {
      SCOPED_TRACE(detail::concat(updates, ' ', dtype));
      const auto [text, launches] = expect_eager(on_device(dtype), clip_and_train, make);
      EXPECT_TRUE(launches.ends_with(" total_norm " + updates)) << launches;
      EXPECT_TRUE(mentions(text, ", clip_norm")) << text;
    }
  }
}

TEST_P(UpdatePasses, AClipStaysWhereTheUpdateCannotDoIt) {
  const Tensor yes = full({}, true, {.device = device()});
  const Body bodies[] = {[](Model& model, const Tensor& x) {  // a clipped gradient is read first
                           model.backward(x);
                           clip_grad_norm_(model.parameters(), 1);
                           Tensor total = sum(model.parameters()[0].grad());
                           model.optimizer->step();
                           return total;
                         },
                         [](Model& model, const Tensor& x) {  // only some are clipped
                           model.backward(x);
                           Tensor norm = clip_grad_norm_({model.parameters()[0]}, 1);
                           model.optimizer->step();
                           return norm;
                         },
                         [](Model& model, const Tensor& x) {  // the norm changes
                           model.backward(x);
                           Tensor norm = clip_grad_norm_(model.parameters(), 1);
                           norm *= 2;
                           model.optimizer->step();
                           return norm;
                         },
                         [&](Model& model, const Tensor& x) {  // the update is skipped
                           model.backward(x);
                           Tensor norm = clip_grad_norm_(model.parameters(), 1);
                           model.optimizer->step_unless(yes);
                           return norm;
                         }};
  for (const Body& body : bodies)
    EXPECT_TRUE(mentions(expect_eager(on_device(), body).second, "clip_norm")) << &body - bodies;
}

// The second layer is used twice, so its weight is read again long after its first gradient.
TEST_P(UpdatePasses, LayersAreUpdatedBesideTheBackwardPassOnAGpuUnlessClipped) {
  for (const bool clips : {false, true}) {
    const auto trained = [&](bool is_compiled) {
      manual_seed(4);
      const int64_t width = device().is_cuda() ? 1024 : 16;
      TensorList weights;
      for (int i = 0; i < 8; ++i) {
        weights.push_back((randn({width, width}, on_device()) / width).requires_grad_());
        weights.push_back(zeros({width}, on_device()).requires_grad_());
      }
      optim::SGD optimizer(weights, {.lr = 0.5, .momentum = 0.9});
      const Tensor x = randn({16, width}, on_device()), y = randn({16, width}, on_device());
      const auto body = [&] {
        optimizer.zero_grad();
        Tensor h = x;
        for (const size_t layer : {0, 1, 2, 3, 4, 5, 6, 1, 7})
          h = h + tanh(linear(h, weights[2 * layer], weights[2 * layer + 1]));
        mse_loss(h, y).backward();
        if (clips) clip_grad_norm_(weights, 0.5);
        optimizer.step();
      };
      auto step = compile(body);
      for (int i = 0; i < 3; ++i) is_compiled ? step() : body();
      if (is_compiled) {
        const std::string text = step.explain();
        EXPECT_EQ(text.find("sgd_momentum") < text.rfind("matmul"), device().is_cuda() && !clips) << text;
      }
      TensorList values;
      for (const Tensor& weight : weights) values.push_back(weight.detach().flatten());
      return cat(values);
    };
    EXPECT_TRUE(is_close(trained(true), trained(false), 1e-6));
  }
}

TEST_P(UpdatePasses, AStepUnderAutocastCastsNoWeight) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const auto losses = [&](bool is_compiled) {
      manual_seed(4);
      nn::Sequential net(nn::Linear(8, 32), nn::Linear(32, 8));
      net.to(device());
      optim::SGD optimizer(net.parameters(), {.lr = 0.25});
      const auto body = [&](const Tensor& x) {
        const Autocast autocast(dtype);
        Tensor loss = mse_loss(net(x), x);
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        return loss.detach();
      };
      auto step = compile(body);
      const Tensor x = randn({16, 8}, on_device(dtype));
      TensorList seen;
      while (seen.size() < 6) seen.push_back(is_compiled ? step(x) : body(x));
      if (!is_compiled) return stack(seen);
      const std::string calls = Launches::of(step, x);  // no cast comes first
      EXPECT_TRUE(calls.starts_with("linear ") || calls.starts_with("fused_linear ") ||
                  calls.starts_with("fused_rows "))
          << step.explain();
      EXPECT_TRUE(mentions(step.explain(), "kept between calls: 1.08 KiB of the planned memory, for 4 weights"))
          << step.explain();
      return stack(seen);
    };
    EXPECT_TRUE(is_close(losses(true), losses(false), 0.01)) << dtype;
  }
}

TEST_P(UpdatePasses, CopiesFollowEveryWriteBetweenReplays) {
  const std::function<void(Model&)> writes[] = {
      [](Model&) {},
      [&](Model& model) { model.load_state_dict(Model(on_device()).state_dict()); },
      [](Model& model) { model.train(floats({1})); },
      [](Model& model) { compile([&](const Tensor& x) { return model.train(x); })(floats({1})); },
      [](Model& model) { model.parameters()[2].detach()[1].fill_(7); },
      [](Model& model) { compile([](const Tensor& w) { w *= 2; })(model.parameters()[0].detach()); },
      [](Model& model) {  // as another library would, through storage with a version of its own
        const Tensor weight = model.parameters()[0].detach();
        const detail::ExportedTensor exported(weight, std::nullopt);
        from_blob(weight.raw_data(), weight.shape(), {.device = weight.device()}).fill_(3);
      },
      [](Model& model) {
        model.to(DType::f64);
        model.to(DType::f32);
      }};
  for (const auto& write : writes) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      SCOPED_TRACE(detail::concat("write ", &write - writes, ' ', dtype));
      const bool keeps_moving = &write == std::end(writes) - 1;  // so that its weights are copied in at each call
      EXPECT_NE(mentions(expect_eager(on_device(), train, adam, dtype, write).first, "for 3 weights in 16 bits"),
                keeps_moving);
    }
  }
}

TEST_P(UpdatePasses, AReplayRefreshesOnlyWhatAnotherHasWritten) {
  const Model compiled(on_device()), eager(on_device());
  auto step = compile([&](const Tensor& x) { return compiled.train(x); });
  const auto copies_in = [&](const Tensor& x) {
    const Tensor wanted = eager.train(x).detach();
    const KernelLog log;
    const Tensor loss = step(x);
    const auto count = log.count("copy");
    EXPECT_TRUE(has_same_bits(loss, wanted));
    return count;
  };
  const Tensor one = floats({1}), two = floats({1, 2});
  copies_in(one);
  copies_in(two);
  EXPECT_EQ(copies_in(two), 0);
  EXPECT_EQ(copies_in(one), 0);  // the plans share the copies
  for (const Model* model : {&compiled, &eager}) model->parameters()[0].detach() *= 0.5;
  step.explain({.measure = true});
  EXPECT_EQ(copies_in(two), 1);
  step.explain({.measure = true});
  EXPECT_EQ(copies_in(two), 0);
  expect_same_state(compiled, eager);
}

TEST_P(UpdatePasses, ASkippedStepLeavesTheCopiesRight) {
  const Model compiled(on_device(), adam, DType::f16), eager(on_device(), adam, DType::f16);
  optim::GradScaler ours(device(), {.init_scale = 4}), theirs(device(), {.init_scale = 4});
  const auto body = [](const Model& model, optim::GradScaler& scaler, const Tensor& x) {
    model.optimizer->zero_grad();
    const Tensor loss = model.loss(x);
    scaler.scale(loss).backward();
    scaler.step(*model.optimizer);
    scaler.update();
    return loss.detach();
  };
  auto step = compile([&](const Tensor& x) { return body(compiled, ours, x); });
  for (const double size : {1e9, 1.0, 1e9, 1.0})
    EXPECT_TRUE(has_same_bits(step(floats({size})), body(eager, theirs, floats({size})))) << size;
  EXPECT_EQ(ours.get_scale(), 1);
  EXPECT_TRUE(mentions(step.explain(), "for 3 weights")) << step.explain();
  expect_same_state(compiled, eager);
}

TEST_P(UpdatePasses, NoCopyIsKeptThatTheStepItselfWouldOutdate) {
  const Body bodies[] = {[](Model& model, const Tensor& x) {
                           model.parameters()[0].detach() *= 0.5;
                           return model.train(x);
                         },
                         [](Model& model, const Tensor& x) {
                           Tensor loss = model.train(x);
                           model.parameters()[0].detach() *= 0.5;
                           return loss;
                         },
                         [](Model& model, const Tensor& x) {
                           const Tensor old = model.parameters()[0].detach().to(DType::bf16);
                           model.train(x);
                           return cumsum(old, 0);
                         }};
  for (const Body& body : bodies)
    EXPECT_TRUE(mentions(expect_eager(on_device(), body).first, "for 2 weights")) << &body - bodies;
}

}  // namespace
}  // namespace kiln::test
