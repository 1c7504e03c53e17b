// Checks and times the three passes of ordinary convolutions, in both layouts, beside the best that a search among
// cuDNN's engines finds. fit.py makes the rates of kiln's estimates from its --counts.
#include <fcntl.h>
#include <kiln/detail/gpu.h>
#include <kiln/kiln.h>
#include <sys/file.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <future>
#include <iomanip>
#include <iostream>
#include <regex>

#include "common/arguments.h"
#include "common/program.h"
#include "convolutions/layers.h"
#include "convolutions/search.h"
#include "timing.h"

namespace bench {
namespace {

namespace conv = detail::conv;
using conv::ConvPass;

struct Settings {
  std::string filter, lock, counts;
  size_t random = 0;
  unsigned seed = 0;
  bool each = false, no_tf32 = false;
};

/// One pass of one layer.
struct Task {
  std::string name;
  conv::ConvAttrs attrs;
  conv::cudnn::CudnnProblem problem;
};

constexpr std::array op_names{"conv2d", "conv2d_input_grad", "conv2d_weight_grad"};

std::vector<Task> tasks_for(const Settings& settings) {
  const std::regex filter(settings.filter);
  const int multiprocessors = detail::gpu::properties(Device::cuda()).multiprocessors;
  std::vector<Task> tasks;
  for (const auto& [name, g] :
       settings.random > 0 ? random_layers(settings.random, settings.seed) : ordinary_layers()) {
    for (int i = 0; i < 12; ++i) {
      const DType dtype = i < 6 ? DType::f32 : DType::bf16;
      const bool channels_last = i / 3 % 2 == 1;
      const Task task{
          detail::concat(name, ' ', dtype, channels_last ? " nhwc " : " nchw ", std::array{"y", "dx", "dw"}[i % 3]),
          {g, channels_last, channels_last},
          {{g, static_cast<ConvPass>(i % 3), static_cast<int64_t>(size_of(dtype)), channels_last,
            dtype != DType::f32 || allow_tf32(), multiprocessors},
           dtype}};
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

  /// Sets the calls in a graph by a first timing of the faster of two ways.
  Stopwatch(const std::function<void()>& one, const std::function<void()>& other) {
    calls_ = std::clamp(static_cast<int>(80 / std::min(us(one), us(other))), 1, 4);
  }

 private:
  int calls_ = 1;
  double best_ = HUGE_VAL;
};

/// kiln's time over the best of cuDNN's engines, and over the best of those that repeat their bits.
struct Ratios {
  double any, deterministic;
};

/// One task on tensors of its own.
class Trial {
 public:
  Trial(const Task& task, const Tensor& workspace)
      : task_(task),
        pass_(static_cast<size_t>(task.problem.layer.pass)),
        op_(find_op(op_names[pass_])),
        workspace_(workspace) {
    const TensorOptions options{task.problem.dtype, workspace.device()};
    for (const Shape& s : task.problem.shapes()) {
      operands_.push_back(task.problem.layer.is_channels_last
                              ? randn({s[0], s[2], s[3], s[1]}, options).permute({0, 3, 1, 2})
                              : randn(s, options));
    }
  }

  /// Prints its line. With `each`, `counts` gets a line for each way that kiln has an estimate of.
  Ratios measure(std::vector<Engine> engines, bool each, std::ostream& counts) {
    std::erase_if(engines, [&](const Engine& engine) { return engine.plan.workspace_bytes > workspace_.nbytes(); });
    if (engines.empty()) throw Error("cuDNN has no engine for it");
    find_reference();
    const std::string chosen = run_and_check();
    by_cudnn(engines.front().plan);  // its first run loads its kernels
    Stopwatch stopwatch([&] { by_kiln(); }, [&] { by_cudnn(engines.front().plan); });
    const double own = stopwatch.us([&] { by_kiln(); });
    details_ << std::fixed << std::setprecision(1);
    if (each) time_kernels(stopwatch, counts);
    double best = HUGE_VAL, best_deterministic = HUGE_VAL;
    for (const Engine& engine : engines) {
      const double us = stopwatch.us([&] { by_cudnn(engine.plan); });
      best = std::min(best, us);
      if (engine.is_deterministic) best_deterministic = std::min(best_deterministic, us);
      if (each) details_ << ' ' << engine.name << '=' << us;
      if (engine.work) write_counts(counts, *engine.work, us);
    }
    std::cout << std::left << std::setw(48) << task_.name << std::setw(16) << chosen << std::right << std::fixed
              << std::setprecision(1) << std::setw(8) << own << std::setw(8) << best << std::setw(8)
              << best_deterministic << std::setprecision(2) << std::setw(7) << own / best << details_.str() << '\n';
    return {own / best, own / best_deterministic};
  }

 private:
  TensorList inputs() const { return {operands_[pass_ == 1 ? 2 : 0], operands_[pass_ == 2 ? 2 : 1]}; }
  Tensor by_kiln() const { return op_(inputs(), task_.attrs); }
  void by_cudnn(const conv::cudnn::CudnnPlan& plan) const {
    const Device device = workspace_.device();
    conv::cudnn::execute(device, static_cast<cudaStream_t>(Stream::current(device).handle()), plan,
                         {operands_[0].raw_data(), operands_[1].raw_data(), operands_[2].raw_data()},
                         workspace_.raw_data());
  }

  /// In f64, since the tensor cores lose too much in a long sum.
  void find_reference() {
    const ForceKernel force(op_.name(), "matmul");
    wanted_ = op_({inputs()[0].to(DType::f64), inputs()[1].to(DType::f64)}, task_.attrs).to(DType::f32);
    allowed_ = (task_.problem.dtype == DType::f32 ? 4e-6 : 1e-4) * sum(wanted_ * wanted_).item<double>();
  }

  /// Gives the name of the kernel that ran.
  std::string run_and_check() const {
    const KernelLog log;
    const Tensor error = by_kiln().to(DType::f32) - wanted_;
    std::string kernel = std::ranges::find(log.entries(), op_.name(), &KernelLog::Entry::op)->kernel;
    if (!(sum(error * error).item<double>() <= allowed_)) throw Error(kernel + " is wrong");
    return kernel;
  }

  void time_kernels(Stopwatch& stopwatch, std::ostream& counts) {
    const auto works = conv::work_of_kernels(op_, inputs(), task_.attrs);
    for (const Kernel& kernel : op_.kernels()) {
      if (kernel.device != DeviceType::cuda) continue;
      const ForceKernel force(op_.name(), kernel.name);
      try {
        run_and_check();
        const double us = stopwatch.us([&] { by_kiln(); });
        details_ << ' ' << kernel.name << '=' << us;
        for (const auto& [counted, work] : works) {
          if (counted().name == kernel.name) write_counts(counts, work, us);
        }
      } catch (const Error& error) {
        if (std::string_view(error.what()).find("does not accept") == std::string_view::npos)
          details_ << " (" << error.what() << ')';
      }
    }
  }

  void write_counts(std::ostream& counts, const conv::Work& work, double us) const {
    counts << task_.name << ',' << work.method << ',' << us;
    for (const double count : work.counts()) counts << ',' << count;
    counts << '\n';
  }

  const Task& task_;
  size_t pass_;
  const Op& op_;
  const Tensor& workspace_;
  TensorList operands_;  // x, the weight and y
  Tensor wanted_;
  double allowed_ = 0;  // as a sum of squared errors
  std::ostringstream details_;
};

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
  const std::vector<Task> tasks = tasks_for(settings);
  if (tasks.empty()) throw Error("no case matches \"" + settings.filter + '"');
  const int lock = settings.lock.empty() ? -1 : open(settings.lock.c_str(), O_CREAT | O_RDWR, 0644);
  if (lock < 0 && !settings.lock.empty()) throw Error("cannot open " + settings.lock);
  std::ofstream counts;
  if (!settings.counts.empty()) counts.open(settings.counts);
  if (!counts) throw Error("cannot write " + settings.counts);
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
        ratios.push_back(
            Trial(tasks[first + i], workspace).measure(plans[i].get(), settings.each || counts.is_open(), counts));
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
    app.add_option("--counts", settings.counts, "As --each, and save those times with the work, for fit.py")
        ->type_name("FILE");
    app.add_option("--random", settings.random, "So many random layers, in place of the listed ones");
    app.add_option("--seed", settings.seed, "Of the random layers");
    app.add_flag("--no-tf32", settings.no_tf32, "Do not round f32 to TF32");
    app.add_option("--lock", settings.lock, "Lock this file while timing, so that several sweeps can share a GPU")
        ->type_name("FILE");
    return !example::parse_or_help(app, argc, argv) || bench::sweep(settings) ? 0 : 1;
  });
}
