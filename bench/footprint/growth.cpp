// Time and memory at one and at ten times the batch, and the tape's length, on one thread.
#include <kiln/kiln.h>
#include <malloc.h>

#include <string>

#include "../../examples/common/models.h"
#include "overhead.h"

using namespace kiln;

namespace {

size_t tensor_bytes() { return memory_stats(Device::cpu()).allocated_bytes; }

void report_mib(const std::string& name, size_t bytes) {
  std::printf("%s_mib %g\n", name.c_str(), static_cast<double>(bytes) / (1 << 20));
}

void report_step(const std::string& name, const nn::Sequential& model, const Shape& shape, int runs) {
  reset_peak_memory(Device::cpu());
  const Tensor x = randn(shape), y = randint(0, 10, {shape[0]});
  optim::AdamW optimizer(model.parameters());
  auto step = compile([&] {
    optimizer.zero_grad();
    cross_entropy(model(x), y).backward();
    optimizer.step();
  });
  footprint::report(name.c_str(), runs, 1, [&] { step(); });
  report_mib(name, memory_stats(Device::cpu()).peak_allocated_bytes);
}

void report_tape(const std::string& name, int length, int runs) {
  const Tensor factor = ones({1}).requires_grad_();
  const auto forward = [&] {
    Tensor y = factor;
    for (int i = 0; i < length; ++i) y = y * factor;
    return y;
  };
  footprint::report(name.c_str(), runs, 1, [&] { forward().backward(); });
  empty_cache();
  const size_t before = mallinfo2().uordblks + tensor_bytes();
  const Tensor y = forward();
  report_mib(name, mallinfo2().uordblks + tensor_bytes() - before);
}

}  // namespace

int main() {
  set_num_threads(1);
  for (const int times : {1, 10}) {
    const std::string suffix = '_' + std::to_string(times);
    const int64_t batch = int64_t{128} * times;
    report_step("mlp" + suffix, example::mlp(), {batch, 784}, 200 / times);
    report_step("cnn" + suffix, example::cnn(), {batch, 1, 28, 28}, 2 + 10 / times);
    report_tape("tape" + suffix, 1000 * times, 200 / times);
  }
}
