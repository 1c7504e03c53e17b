// The context of the fragments in docs/debugging.md.
#include <kiln/kiln.h>

#include <fstream>

#include "printed.h"

using namespace kiln;

namespace {

void list_the_tape(const Tensor& x, const Tensor& y) {
  const Printed printed;
#include "debugging/1.inc"
  printed.require(
      {"5 entries, 4 leaves, 30.50 KiB kept", "%1: f32 [32, 128] = relu(%0) in 1; keeps output 0 (16.00 KiB)"});
}

void hook_gradients() {
  const Tensor weight = tensor<float>({1}).requires_grad_();
  const Tensor hidden = weight * 5;
  const Tensor loss = sum(hidden * 8);
  const Printed printed;
#include "debugging/2.inc"
  printed.require({"[8"});
  require(weight.grad().item<float>() == 4, "the hook left the gradient ", weight.grad());
}

void find_an_infinity() {
  const Printed printed;
  try {
#include "debugging/3.inc"
  } catch (const AnomalyError& error) {
    std::cout << error.what();
  }
  printed.require({"sqrt_grad: wrote inf at [1] of output 0, f32 [2] on cpu, in the backward rule of sqrt"});
}

void profile_steps(const Tensor& x, const Tensor& y) {
  auto step = compile([](const Tensor& logits, const Tensor& target) { return cross_entropy(logits, target); });
  const Printed printed;
#include "debugging/4.inc"
  printed.require({"cross_entropy", "step"});
  require(profile.ranges.size() == 100, "the profile has ", profile.ranges.size(), " ranges");
}

}  // namespace

int main() {
  const Tensor x = randn({32, 64}), y = randint(0, 10, {32});
  list_the_tape(x, y);
  hook_gradients();
  find_an_infinity();
  profile_steps(x, y);
}
