// What ops cost when they have next to no work. One source for kiln's tensors and LibTorch's.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <ctime>
#include <stdexcept>

namespace footprint {

/// This thread's own time, which other processes on its core do not lengthen.
inline double thread_us() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) * 1e6 + static_cast<double>(now.tv_nsec) / 1e3;
}

/// Prints the microseconds of one call of `work`, from the fastest of `runs` runs of `calls` calls.
template <class Work>
void report(const char* name, int runs, int calls, const Work& work) {
  double least = INFINITY;
  for (int run = 0; run < runs; ++run) {
    const double start = thread_us();
    for (int call = 0; call < calls; ++call) work();
    least = std::min(least, thread_us() - start);
  }
  std::printf("%s %g\n", name, least / calls);
}

template <class Tensor>
void expect_near(const Tensor& tensor, double expected) {
  if (!(std::abs(tensor.template item<double>() / expected - 1) < 1e-2)) throw std::runtime_error("a wrong result");
}

/// All that a program does whose start-up is timed. `full(count, value)` makes an f32 tensor of that many elements.
template <class Full>
void run_one_op(const Full& full) {
  expect_near(full(1, 1) + full(1, 2), 3);
}

template <class Full>
void report_overheads(const Full& full) {
  // Reference counts and malloc are cheaper in a process that never had a second thread, unlike one that trains.
  const auto large = full(1 << 20, 1);
  expect_near((large + large)[0], 2);

  const auto a = full(1, 1), b = full(1, 2), tracked = full(1, 3).requires_grad_();
  expect_near(tracked + a + b, 6);
  report("add", 300, 1000, [&] { return a + b; });
  report("tracked_add", 300, 1000, [&] { return tracked + b; });

  constexpr float rate = 1.0001F;
  const auto factor = full(1, rate);
  report("chain", 100, 1, [&] {
    const auto x = full(1, 1).requires_grad_();
    auto y = x;
    for (int i = 0; i < 1000; ++i) y = y * factor;
    y.backward();
    expect_near(x.grad(), std::pow(rate, 1000));
  });
}

}  // namespace footprint
