// Tries an answer to exercise 8, which is exercise.cpp or solution.cpp.
#include "../../common/program.h"
#include "against_kiln.h"

namespace mini {
Tensor operator/(Tensor a, Tensor b);
Tensor softmax(Tensor x);
}  // namespace mini

int main() {
  using namespace lesson;
  return example::exit_status([] {
    const auto quotient = [](const auto& in) { return in[0] / in[1]; };
    const auto our_softmax = [](const MiniTensors& in) { return softmax(in[0]); };
    const auto kilns_softmax = [](const kiln::TensorList& in) { return softmax(in[0], -1); };
    kiln::manual_seed(0);
    std::printf("Lesson 8: build a tape: the exercise\n\n");
    print_heading();
    const std::vector<bool> verdicts = {
        agree("[2, 3] / [2, 3]", {normal({2, 3}), exp(normal({2, 3}))}, quotient, quotient),
        agree("[3] / [2, 1]", {normal({3}), exp(normal({2, 1}))}, quotient, quotient),
        agree("softmax of [5]", {normal({5})}, our_softmax, kilns_softmax),
        agree("softmax of [2, 3, 4]", {normal({2, 3, 4})}, our_softmax, kilns_softmax)};
    if (std::ranges::count(verdicts, false) == 0) {
      std::printf("\nThe exercise is solved.\n");
      return 0;
    }
    std::printf(
        "\nFAILED: every difference should be below 1e-10.\n"
        "\nHint: b stands below the bar, so its slope is -a / b². In softmax each x raises its own y, and lowers all "
        "of "
        "its row through their sum.\n");
    return 1;
  });
}
