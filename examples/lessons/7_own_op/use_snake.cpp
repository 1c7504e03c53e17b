// What comes after the kernels: check the rule, train with the op, and see where the step's time goes.
#include <kiln/kernel.h>
#include <kiln/kiln.h>

#include <iostream>

#include "snake.h"

namespace lesson {
namespace {

using namespace kiln;

/// A first attempt at the rule, which forgets that alpha also stands below the fraction bar.
Tensor snake_with_a_slip(const Tensor& x, const Tensor& alpha) {
  const CustomGradient function{
      .name = "snake_with_a_slip",
      .forward = [](const TensorList& in) -> TensorList { return {snake(in[0], in[1])}; },
      .keeps = {keep_input(0), keep_input(1)},
      .backward = [](const Backward& b) -> TensorList {
        const Tensor twice = sin(2 * b.input(1) * b.input(0));
        return {b.grad() * (1 + twice), sum(b.grad() * b.input(0) * twice / b.input(1), 0)};
      },
  };
  return function({x, alpha});
}

void check_the_rule() {
  const TensorList inputs = {tensor<double>({-1, 0.5, 2, 1.5}, {2, 2}).requires_grad_(),
                             tensor<double>({0.5, 1}).requires_grad_()};
  const GradcheckReport slip = gradcheck(snake_with_a_slip, inputs);
  std::cout << "\nA rule with a slip in it:\n" << slip << '\n';
  require(!slip.ok(), "gradcheck missed the slip");

  const GradcheckReport first = gradcheck(snake, inputs), second = gradgradcheck(snake, inputs);
  std::cout << "\nThe op's own rule:\n" << first << '\n' << second << '\n';
  require(first.ok() && second.ok(), "the rule is wrong");
}

struct Net : nn::Module {
  static constexpr int64_t width = 32;

  nn::Linear& hidden = add_module("hidden", nn::Linear(1, width));
  Tensor& alpha = add_parameter("alpha", ones({width}));
  nn::Linear& head = add_module("head", nn::Linear(width, 1));

  Tensor operator()(const Tensor& x) const { return head(snake(hidden(x), alpha)); }
};

void train_and_look(Device device) {
  manual_seed(1);
  Net net;
  net.to(device);
  const Tensor x = ((arange(512, {DType::f32}) - 256) / 64).unsqueeze(1).to(device), wave = 0.5 * x + sin(3 * x);
  optim::AdamW optimizer(net.parameters(), {.lr = 0.02});
  auto step = compile([&] {
    optimizer.zero_grad();
    Tensor loss = mse_loss(net(x), wave);
    loss.backward();
    optimizer.step();
    return loss;
  });

  std::cout << "\nLearning x / 2 + sin(3x):\n";
  float loss = 0;
  for (int i = 0; i <= 400; ++i) {
    loss = step().item<float>();
    if (i % 100 == 0) std::cout << "step " << i << "  loss " << loss << '\n';
  }
  require(loss < 0.05, "the net did not learn: its loss is ", loss);
  std::cout << "\nstep.explain():\n" << step.explain() << '\n';

  Profiler profiler;
  for (int i = 0; i < 100; ++i) step();
  std::cout << "The profile of 100 steps:\n" << profiler.stop();
}

}  // namespace

void use_snake(Device device) {
  check_the_rule();
  // Steps all have one priority, so name the fastest. On the CPU it would be simulated, and the op's own kernel runs.
  const ForceKernel fastest("snake_grad", device.is_cuda() ? "3 bands of rows" : "loops");
  train_and_look(device);
}

}  // namespace lesson
