// Trains a small CNN on Fashion-MNIST, alone or as the ranks of an mpirun, and saves weights that PyTorch's
// nn.Sequential of the same layers loads.
#include <kiln/distributed.h>
#include <kiln/kiln.h>

#include <iomanip>
#include <iostream>
#include <optional>
#include <sstream>

#include "common/fashion_mnist.h"
#include "common/interrupt.h"
#include "common/models.h"
#include "common/program.h"
#include "common/step_timer.h"
#include "common/training_run.h"

using namespace kiln;
using namespace example;

namespace {

struct Settings {
  std::string data = "/usr/share/datasets/fashion-mnist";
  int64_t epochs, batch_size;
  double lr;
};

void add_flags(TrainingRun& run, Settings& s) {
  run.add_path("--data", s.data, "Folder of the four IDX files, gzipped or not");
  run.add_fixed({
      // The flag, its variable, its help, its default, no other on a GPU, and its least value.
      {"--batch-size", &s.batch_size, "Images in each step, of all ranks together", 128, {}, 1},
      {"--lr", &s.lr, "AdamW's learning rate", 1e-3, {}, 0},
  });
  run.add_free({{"--epochs", &s.epochs, "Passes over the training images", 1, {}, 1}});
}

/// Returns an exit status if a signal stopped it. Each loss that it reads goes into the run's note, so that a resumed
/// run draws the whole curve.
std::optional<int> train(nn::Sequential& model, const LabelledImages& data, const Settings& s, TrainingRun& run,
                         const distributed::Job& job) {
  constexpr int64_t steps_between_reads = 10;  // reading the loss waits for the GPU
  optim::AdamW optimizer(model.parameters(), {.lr = s.lr});
  auto batches = io::batches(data.images, data.labels, {.size = s.batch_size, .shuffle = true});
  int64_t done = 0;
  const Checkpoint checkpoint(model, {{"optimizer", optimizer}, {"batches", batches}, {"steps", done}});
  run.start(checkpoint, {data.labels, data.images});
  const auto save = [&] { job.on_root([&] { run.save(checkpoint); }); };

  distributed::DataParallel parallel(job, model);
  const Tensor loss_sum = zeros({}, {.device = job.device()});
  auto step = compile([&](const Tensor& images, const Tensor& labels) {
    const Tensor loss = nll_loss(log_softmax(model(normalised(images)), -1), labels);
    optimizer.zero_grad();
    parallel.backward(loss);
    optimizer.step();
    loss_sum += parallel.mean(loss);
  });

  const int64_t steps = s.epochs * batches.size(), first = done;
  const Interrupt interrupt;
  StepTimer timer;
  bool stops = false;
  for (ProgressBar progress("training", steps, done); done < steps && !stops;) {
    int64_t unread = 0;
    int traces = step.stats().traces;
    for (const auto& [images, labels] : parallel.shards(batches)) {  // after a load, the rest of an epoch
      step(images, labels);
      ++done, ++unread;
      stops = job.any(interrupt.requested());
      if (done % steps_between_reads != 0 && done % batches.size() != 0 && !stops) continue;

      const double loss = finite_loss(loss_sum.item<double>() / static_cast<double>(unread));
      timer.lap(unread, step.stats().traces == traces);
      progress.show(done, loss);
      run.note() += std::to_string(done) + ' ' + std::to_string(loss) + ' ';
      loss_sum.fill_(0);
      unread = 0;
      traces = step.stats().traces;
      if (stops) break;
      if (job.any(job.is_root() && run.is_save_due())) save();
    }
  }
  if (done > first)
    std::cout << "mean step time " << std::fixed << std::setprecision(3) << timer.mean_milliseconds() << " ms\n";
  save();
  return done < steps ? std::optional(run.stopped(done, interrupt)) : std::nullopt;
}

void save_loss_curve(TrainingRun& run) {
  LinePlot curve{.title = "Fashion-MNIST", .x_label = "step", .y_label = "training loss"};
  std::istringstream numbers(run.note());
  for (LinePlot::Point point{}; numbers >> point.x >> point.y;) curve.points.push_back(point);
  save_svg(run.path("loss.svg"), curve);
  std::cout << "saved " << run.path("loss.svg") << '\n' << std::flush;
}

double accuracy(nn::Sequential& model, const LabelledImages& data) {
  const NoGrad no_grad;
  model.eval();
  const Tensor correct = zeros({}, {DType::i64, data.images.device()});
  for (const auto& [images, labels] : io::batches(data.images, data.labels, {.size = 100})) {
    correct += sum(argmax(model(normalised(images)), -1) == labels);
  }
  return correct.item<double>() / static_cast<double>(data.labels.size(0));
}

int run_job(const Settings& s, TrainingRun& run) {
  const distributed::Job job({.device = run.device_name()});
  if (!job.is_root()) std::cout.setstate(std::ios::failbit);  // one rank speaks for all
  const LabelledImages training_set = load_fashion_mnist(s.data, "train", job.device());
  const LabelledImages test_set = load_fashion_mnist(s.data, "t10k", job.device());
  std::cout << "training on " << training_set.labels.size(0) << " images with " << job.device() << " ("
            << job.device().hardware_name() << ')';
  if (job.size() > 1)
    std::cout << ", as " << job.size() << " ranks over "
              << (job.transport() == distributed::Transport::nccl ? "NCCL" : "MPI");
  std::cout << '\n' << std::flush;

  nn::Sequential model = cnn();
  model.to(job.device());
  if (const std::optional<int> status = train(model, training_set, s, run, job)) return *status;
  if (!job.is_root()) return 0;

  run.save_model(model);
  save_loss_curve(run);
  const double test_accuracy = accuracy(model, test_set);
  std::cout << "test accuracy " << std::fixed << std::setprecision(4) << test_accuracy << '\n';
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return exit_status([&] {
    TrainingRun run("train",
                    "Trains a small CNN on Fashion-MNIST, then saves its weights and a loss curve.\n"
                    "To share the work among N processes, use mpirun, or ./dev train --ranks N.",
                    "out");
    Settings settings{};
    add_flags(run, settings);
    return run.parse(argc, argv) ? run_job(settings, run) : 0;
  });
}
