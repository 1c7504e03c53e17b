// The context of the fragments in docs/checking.md.
#include <kiln/kernel.h>
#include <kiln/kiln.h>

#include "printed.h"

using namespace kiln;

namespace {

// It forgets the elements after the last four.
void square_by_fours(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() {
    for (int64_t i = 0; i < call.output().numel() / 4 * 4; ++i)
      call.out<T>()[i] = convert<T>(call.in<T>(0)[i] * call.in<T>(0)[i]);
  });
}

std::vector<Sample> square_samples() { return {{{randn({3, 7}, {DType::f64})}}}; }

const Op& square_op = define_op({
    .name = "square",
    .infer = [](Call& call) { call.add_output(call.input(0).shape(), call.input(0).dtype()); },
    .kernels = {{.name = "by_fours", .run = square_by_fours}},
    .keeps = {keep_input(0)},
    .backward = [](const Backward& b) -> TensorList { return {2 * b.input(0) * b.grad()}; },
    .samples = square_samples,
    .reference = [](const TensorList& in, const Attrs& /*attrs*/) -> TensorList { return {in[0] * in[0]}; },
});

void check_a_function() {
  const auto my_softmax = [](const Tensor& t) { return exp(log_softmax(t, -1)); };
  const Tensor x = randn({4, 8}).requires_grad_();
#include "checking/1.inc"
  require(report.ok(), "a right function failed");
}

// Only compiled: finding the floor takes a second and 1 GiB.
[[maybe_unused]] void time_against_the_floor() {
#include "checking/4.inc"
}

}  // namespace

int main() {
  check_a_function();
  const Printed printed;
#include "checking/2.inc"
  printed.require({"backward gives 3, finite differences 6 (the worst of 2)", "the true gradient times 0.5 (1/2)"});
#include "checking/3.inc"
  printed.require({"check_op square: FAILED, 1 fault", "unwritten_output in kernel \"by_fours\" on cpu",
                   "1 of the 21 elements of output 0 were not written, the first at [2, 6]"});
}
