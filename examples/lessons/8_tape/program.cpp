// Lesson 8: runs the two tapes, holds them to kiln's, and trains a net on each.
#include "../../common/program.h"
#include "against_kiln.h"
#include "scalar.h"

namespace lesson {
namespace {

bool show_scalars() {
  const scalar::Number x = scalar::record(2), y = scalar::record(3);
  const scalar::Number product = x * y, z = product + sin(x);
  const std::vector<double> grads = backward(z);

  std::printf("\nz = x * y + sin(x), at x = 2 and y = 3\n  place  gradient  inputs, with their slopes\n");
  for (int place = 0; place <= z.place; ++place) {
    std::printf("  %5d  %8.3f", place, grads[place]);
    for (const auto& [input, slope] : scalar::tape[place].inputs) std::printf("  %d (%.3f)", input, slope);
    std::printf("\n");
  }
  const kiln::Tensor both = kiln::tensor<double>({2, 3}).requires_grad_();
  const kiln::Tensor exact = kiln::grad(both[0] * both[1] + sin(both[0]), {both})[0];
  return distance({{2}, {grads[x.place], grads[y.place]}}, exact) < 1e-10;
}

// The operators have the same names on both tapes, so one lambda serves for both.
constexpr auto net = [](const auto& in) { return matmul(tanh(matmul(in[0], in[1]) + in[2]), in[3]) + in[4]; };

bool show_tensors() {
  const auto both = [](const char* label, const kiln::TensorList& inputs, auto f) {
    return agree(label, inputs, f, f);
  };
  const auto product = [](const auto& in) { return in[0] * in[1]; };
  const auto reused = [](const auto& in) { return in[0] * in[0] - tanh(in[0]); };
  std::printf("\n");
  print_heading();
  const std::vector<bool> verdicts = {
      both("[2, 3] * [2, 3]", {normal({2, 3}), normal({2, 3})}, product),
      both("[2, 3] * [3]", {normal({2, 3}), normal({3})}, product),
      both("[4, 1, 3] * [2, 1]", {normal({4, 1, 3}), normal({2, 1})}, product),
      both("[] * [2, 3]", {normal({}), normal({2, 3})}, product),
      both("x * x - tanh(x)", {normal({5})}, reused),
      both("a net of two layers", {normal({6, 2}), normal({2, 4}), normal({4}), normal({4, 3}), normal({3})}, net)};
  return std::ranges::count(verdicts, false) == 0;
}

/// Learns sin(x) by gradient descent, from the same start on each tape.
bool train() {
  constexpr int points = 16, width = 8, steps = 200;
  constexpr double rate = 0.005;
  const kiln::Tensor x = (kiln::arange(points, {kiln::DType::f64}).unsqueeze(1) - 7.5) / 3, target = sin(x);
  kiln::TensorList theirs = {normal({1, width}), normal({width}), normal({width, 1}) / width, normal({1})};
  std::vector<mini::Array> ours(theirs.size());
  std::ranges::transform(theirs, ours.begin(), to_array);

  std::printf("\nLearning sin(x)\n  step  this tape's loss  kiln's loss\n");
  for (int step = 0;; ++step) {
    mini::tape.clear();
    MiniTensors leaves = {mini::record(to_array(x))};
    for (const mini::Array& weight : ours) leaves.push_back(mini::record(weight));
    const mini::Tensor error = net(leaves) - mini::record(to_array(target)), loss = sum_to(error * error, {});
    const std::vector<mini::Array> grads = grad(loss, {leaves.begin() + 1, leaves.end()});
    for (size_t i = 0; i < ours.size(); ++i) ours[i] = ours[i] - mini::Array{{}, {rate}} * grads[i];

    kiln::TensorList tracked = {x};
    for (kiln::Tensor& weight : theirs) tracked.push_back(weight.requires_grad_());
    const kiln::Tensor their_error = net(tracked) - target, their_loss = sum(their_error * their_error);
    const kiln::TensorList exact = kiln::grad(their_loss, theirs);
    for (size_t i = 0; i < theirs.size(); ++i) theirs[i] = (theirs[i] - rate * exact[i]).detach();

    if (step % 50 == 0) std::printf("  %4d  %16.8f  %11.8f\n", step, loss.value().values[0], their_loss.item<double>());
    if (step == steps) return distance(loss.value(), their_loss) < 1e-8 && their_loss.item<double>() < 0.5;
  }
}

}  // namespace
}  // namespace lesson

int main() {
  return example::exit_status([] {
    std::printf("Lesson 8: build a tape\n");
    kiln::manual_seed(0);
    const bool is_right = lesson::show_scalars() && lesson::show_tensors() && lesson::train();
    std::printf("\n%s\n", is_right ? "Both tapes agree with kiln's." : "FAILED: the last table differs from kiln's.");
    return is_right ? 0 : 1;
  });
}
