// Checks and times the three passes of ordinary convolutions, in both layouts, beside the best that a search among
// cuDNN's engines finds. The rules of ops/conv2d/table.cpp come from its output with --each.
#include <fcntl.h>
#include <kiln/detail/gpu.h>
#include <kiln/kiln.h>
#include <sys/file.h>
#include <unistd.h>

#include <cmath>
#include <future>
#include <iomanip>
#include <iostream>
#include <regex>

#include "common/arguments.h"
#include "common/program.h"
#include "conv2d/common/images.h"
#include "convolutions/layers.h"
#include "convolutions/search.h"
#include "timing.h"

namespace bench {
namespace {

namespace conv = detail::conv;
using conv::ConvPass;

struct Settings {
  std::string filter, lock;
  bool each = false, no_tf32 = false;
};

/// One pass of one layer.
struct Task {
  std::string name;
  conv::ConvAttrs attrs;
  conv::cudnn::CudnnProblem problem;
};

constexpr std::array op_names{"conv2d", "conv2d_input_grad", "conv2d_weight_grad"};

std::vector<Task> tasks_for(const std::regex& filter) {
  std::vector<Task> tasks;
  for (const auto& [name, g] : ordinary_layers()) {
    const std::array<std::array<int64_t, 4>, 3> shapes{
        {{g.batch, g.in_channels, g.in_height, g.in_width},
         {g.out_channels, g.in_per_group(), g.filter_height, g.filter_width},
         {g.batch, g.out_channels, g.out_height, g.out_width}}};
    for (int i = 0; i < 12; ++i) {
      const DType dtype = i < 6 ? DType::f32 : DType::bf16;
      const bool channels_last = i / 3 % 2 == 1;
      const Task task{
          detail::concat(name, ' ', dtype, channels_last ? " nhwc " : " nchw ", std::array{"y", "dx", "dw"}[i % 3]),
          {g, channels_last, channels_last},
          {static_cast<ConvPass>(i % 3),
           dtype,
           channels_last,
           dtype == DType::f32 && allow_tf32(),
           shapes,
           {g.stride_height, g.stride_width},
           {g.pad_top, g.pad_left},
           {g.dilation_height, g.dilation_width}}};
      if (std::regex_search(task.name, filter)) tasks.push_back(task);
    }
  }
  return tasks;
}

/// The least time of one call, from graphs of enough calls to hide the time between graphs.
class Stopwatch {
 public:
  double us(const std::function<void()>& work) {
    const auto graph = capture(Device::cuda(), [&] {
      for (int i = 0; i < calls_; ++i) work();
    });
    double least = graph->replay_us(1)[0] / calls_;
    if (least < 2 * best_ || calls_ > 1) least = std::min(least, std::ranges::min(graph->replay_us(2)) / calls_);
    best_ = std::min(best_, least);
    return least;
  }

  /// Sets the calls in a graph by a first timing.
  explicit Stopwatch(const std::function<void()>& work) { calls_ = std::clamp(static_cast<int>(80 / us(work)), 1, 4); }

 private:
  int calls_ = 1;
  double best_ = HUGE_VAL;
};

/// kiln's time over the best of cuDNN's engines, and over the best of those that repeat their bits.
struct Ratios {
  double any, deterministic;
};

Ratios measure(const Task& task, const std::vector<Engine>& engines, const Tensor& workspace, bool each) {
  const auto& problem = task.problem;
  const auto pass = static_cast<size_t>(problem.pass);
  TensorList operands;  // x, the weight and y
  for (const auto& [n, c, h, w] : problem.shapes) {
    const TensorOptions options{problem.dtype, workspace.device()};
    operands.push_back(problem.channels_last ? randn({n, h, w, c}, options).permute({0, 3, 1, 2})
                                             : randn({n, c, h, w}, options));
  }
  const Tensor& written = operands[std::array{2, 0, 1}[pass]];
  const Op& op = find_op(op_names[pass]);
  const auto by_kiln = [&] { return op({operands[pass == 1 ? 2 : 0], operands[pass == 2 ? 2 : 1]}, task.attrs); };
  const auto by_cudnn = [&](const Engine& engine) {
    conv::cudnn::execute(workspace.device(), static_cast<cudaStream_t>(Stream::current(workspace.device()).handle()),
                         engine.plan, {operands[0].raw_data(), operands[1].raw_data(), operands[2].raw_data()},
                         workspace.raw_data());
  };
  const auto fits = [&](const Engine& engine) { return engine.plan.workspace_bytes <= workspace.nbytes(); };
  const auto reference = std::ranges::find_if(
      engines, [&](const Engine& engine) { return fits(engine) && engine.plan.suggestion.is_acceptable(problem); });
  if (reference == engines.end()) throw Error("cuDNN has no engine to check " + task.name + " by");
  by_cudnn(*reference);
  const Tensor wanted = written.to(DType::f32).clone();
  const double allowed = (problem.dtype == DType::f32 ? 4e-6 : 1e-4) * sum(wanted * wanted).item<double>();
  const auto run_and_check = [&] {
    const KernelLog log;
    const Tensor error = by_kiln().to(DType::f32) - wanted;
    const std::string kernel = std::ranges::find(log.entries(), op.name(), &KernelLog::Entry::op)->kernel;
    if (!(sum(error * error).item<double>() <= allowed)) throw Error(kernel + " is wrong");
    return kernel;
  };

  const std::string chosen = run_and_check();
  Stopwatch stopwatch(by_kiln);
  const double own = stopwatch.us(by_kiln);
  std::ostringstream details;
  details << std::fixed << std::setprecision(1);
  for (const Kernel& kernel : op.kernels()) {
    if (!each || kernel.device != DeviceType::cuda) continue;
    const ForceKernel force(op.name(), kernel.name);
    try {
      run_and_check();
      const double us = stopwatch.us(by_kiln);
      details << ' ' << kernel.name << '=' << us;
    } catch (const Error& error) {
      if (std::string_view(error.what()).find("does not accept") == std::string_view::npos)
        details << " (" << error.what() << ')';
    }
  }
  double best = HUGE_VAL, best_deterministic = HUGE_VAL;
  for (const Engine& engine : engines) {
    if (!fits(engine)) continue;
    const double us = stopwatch.us([&] { by_cudnn(engine); });
    best = std::min(best, us);
    if (engine.is_deterministic) best_deterministic = std::min(best_deterministic, us);
    if (each) details << ' ' << engine.name << '=' << us;
  }
  std::cout << std::left << std::setw(48) << task.name << std::setw(13) << chosen << std::right << std::fixed
            << std::setprecision(1) << std::setw(8) << own << std::setw(8) << best << std::setw(8) << best_deterministic
            << std::setprecision(2) << std::setw(7) << own / best << details.str() << '\n';
  return {own / best, own / best_deterministic};
}

void summarise_ratios(const char* peer, const std::vector<Ratios>& all, double Ratios::*ratio) {
  double logs = 0, worst = 0;
  for (const Ratios& one : all) {
    logs += std::log(one.*ratio);
    worst = std::max(worst, one.*ratio);
  }
  std::cout << "Over cuDNN's " << peer << ": geometric mean " << std::exp(logs / static_cast<double>(all.size()))
            << ", worst " << worst << "; "
            << std::ranges::count_if(all, [&](const Ratios& one) { return one.*ratio > 1.3; }) << " of " << all.size()
            << " are above 1.3\n";
}

/// Planning takes longer than timing, so a batch of tasks is planned at once, and then timed while nothing else runs.
bool sweep(const Settings& settings) {
  set_allow_tf32(!settings.no_tf32);
  const std::vector<Task> tasks = tasks_for(std::regex(settings.filter));
  if (tasks.empty()) throw Error("no case matches \"" + settings.filter + '"');
  const int lock = settings.lock.empty() ? -1 : open(settings.lock.c_str(), O_CREAT | O_RDWR, 0644);
  if (lock < 0 && !settings.lock.empty()) throw Error("cannot open " + settings.lock);
  const Device device = Device::cuda();
  const StreamScope scope(Stream::create(device));  // the default stream cannot be captured
  const Tensor workspace = empty({1 << 30}, {DType::u8, device});

  std::cout << "Microseconds on " << detail::gpu::properties(device).name
            << ": kiln's kernel and time, cuDNN's best, its best deterministic, and kiln over its best\n";
  constexpr size_t batch = 12;
  std::vector<Ratios> ratios;
  for (size_t first = 0; first < tasks.size(); first += batch) {
    const size_t count = std::min(batch, tasks.size() - first);
    std::vector<std::future<std::vector<Engine>>> plans(count);
    for (size_t i = 0; i < count; ++i)
      plans[i] = std::async(std::launch::async, engines_to_search, device, tasks[first + i].problem);
    for (size_t i = 0; i < count; ++i) conv::cudnn::find_cudnn_plan(device, tasks[first + i].problem);
    for (const auto& plan : plans) plan.wait();
    if (lock >= 0) flock(lock, LOCK_EX);
    for (size_t i = 0; i < count; ++i) {
      try {
        ratios.push_back(measure(tasks[first + i], plans[i].get(), workspace, settings.each));
      } catch (const Error& error) {
        std::cout << tasks[first + i].name << " failed: " << error.what() << '\n';
      }
    }
    if (lock >= 0) flock(lock, LOCK_UN);
    std::cout.flush();
  }
  summarise_ratios("best", ratios, &Ratios::any);
  summarise_ratios("best deterministic", ratios, &Ratios::deterministic);
  return ratios.size() == tasks.size();
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return example::exit_status([&] {
    bench::Settings settings;
    CLI::App app("Checks and times ordinary convolutions, beside cuDNN's search.", "bench convolutions");
    app.add_option("filter", settings.filter, "Only cases whose names hold this text or regular expression");
    app.add_flag("--each", settings.each, "Also list the time of each of kiln's kernels and of cuDNN's engines");
    app.add_flag("--no-tf32", settings.no_tf32, "Do not round f32 to TF32");
    app.add_option("--lock", settings.lock, "Lock this file while timing, so that several sweeps can share a GPU")
        ->type_name("FILE");
    return !example::parse_or_help(app, argc, argv) || bench::sweep(settings) ? 0 : 1;
  });
}
