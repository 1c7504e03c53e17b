// Trains a ResNet-9 on Fashion-MNIST, with flips and shifted crops, label smoothing and a one-cycle schedule.
#include <kiln/kiln.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <iomanip>
#include <iostream>

#include "common/fashion_mnist.h"
#include "common/interrupt.h"
#include "common/models.h"
#include "common/program.h"
#include "common/training_run.h"

using namespace kiln;
using namespace example;

namespace {

constexpr int64_t side = 32, margin = 2;  // around the 28 x 28 pixels of an image

struct Settings {
  std::string data = "/usr/share/datasets/fashion-mnist";
  int64_t width, batch_size, shift, epochs;
  double lr, muon_lr, weight_decay, label_smoothing;
};

void add_flags(TrainingRun& run, Settings& s) {
  run.add_path("--data", s.data, "Folder of the four IDX files, gzipped or not");
  run.add_fixed({
      // The flag, its variable, its help, its default on a CPU and on a GPU, and its range.
      {"--width", &s.width, "Channels of the first layer", 8, 32, 1, 4096},
      {"--batch-size", &s.batch_size, "Images in each step", 64, 512, 1},
      {"--lr", &s.lr, "SGD's highest learning rate", 0.1, 0.2, 0, 1000},
      {"--muon-lr", &s.muon_lr, "Muon's, for all filters but the first; 0 leaves them to SGD", 0, 0.03, 0, 1000, 0},
      {"--weight-decay", &s.weight_decay, "Of what SGD trains", 5e-4, {}, 0, 1000},
      {"--label-smoothing", &s.label_smoothing, "The share of a label that goes to all classes", 0.1, {}, 0, 1},
      {"--shift", &s.shift, "The most pixels by which an image is moved", 1, {}, 0, side},
  });
  run.add_dtype();
  run.add_free({{"--epochs", &s.epochs, "Passes over the training images", 1, 12, 1}});
}

Tensor training_loss(const nn::Sequential& model, const Tensor& images, const Tensor& labels, const Settings& s,
                     const TrainingRun& run) {
  const Autocast autocast(run.low_precision());
  const Tensor x = normalised(random_crop(random_horizontal_flip(images), side, {.padding = margin + s.shift}));
  // The last layer sums many maxima, so its logits start large. Unscaled, they would not bear so high a rate.
  const Tensor logits = model(x) / std::sqrt(static_cast<double>(s.width));
  return cross_entropy(logits, labels, {.label_smoothing = s.label_smoothing});
}

double accuracy(nn::Sequential& model, const LabelledImages& data, int64_t batch_size, const TrainingRun& run) {
  const NoGrad no_grad;
  const Autocast autocast(run.low_precision());
  const Tensor correct = zeros({}, {DType::i64, data.images.device()});
  model.eval();
  for (const auto& [images, labels] : io::batches(data.images, data.labels, {.size = batch_size})) {
    correct += sum(argmax(model(normalised(pad(images, {margin, margin, margin, margin}))), -1) == labels);
  }
  model.train();
  return correct.item<double>() / static_cast<double>(data.labels.size(0));
}

int train(const Settings& s, TrainingRun& run) {
  // Unzipping the images takes as long as starting a GPU, so they run side by side.
  auto loading = std::async(std::launch::async, load_fashion_mnist, s.data, "train", Device::cpu());
  nn::Sequential model = resnet9(1, s.width);
  model.to(run.device());
  model.to_channels_last();
  const LabelledImages loaded = loading.get(), data{loaded.images.to(run.device()), loaded.labels.to(run.device())};
  const LabelledImages test_data = load_fashion_mnist(s.data, "t10k", run.device());
  auto batches = io::batches(data.images, data.labels,
                             {.size = std::min(s.batch_size, data.labels.size(0)), .shuffle = true, .drop_last = true});
  const int64_t steps = s.epochs * batches.size();
  std::cout << "training " << model.parameter_count() << " parameters on " << data.labels.size(0) << " images with "
            << run.device() << " (" << run.device().hardware_name() << ")\n"
            << std::fixed << std::setprecision(4) << std::flush;
  TensorList filters, others;
  for (const Tensor& parameter : model.parameters())
    (s.muon_lr > 0 && parameter.rank() == 4 && parameter.size(1) > 1 ? filters : others).push_back(parameter);
  optim::SGD optimizer(others, {.lr = s.lr, .momentum = 0.9, .weight_decay = s.weight_decay, .nesterov = true});
  const optim::Schedule schedule = optim::one_cycle(steps, {.pct_start = 0.2, .linear = true});
  optim::Scheduler scheduler(optimizer, schedule);
  std::vector<Checkpoint::Part> parts = {{"optimizer", optimizer}, {"scheduler", scheduler}, {"batches", batches}};
  if (s.muon_lr > 0) run.add_muon(filters, {.lr = s.muon_lr, .momentum = 0.8}, schedule, parts);
  const Checkpoint checkpoint(model, parts);
  run.start(checkpoint, {data.labels, data.images});

  auto step = compile([&](const Tensor& images, const Tensor& labels) {
    Tensor loss = training_loss(model, images, labels, s, run);
    run.update(loss, optimizer, model);
    return loss;
  });

  const Interrupt interrupt;
  for (ProgressBar progress("training", steps, scheduler.step_count());
       scheduler.step_count() < steps && !interrupt.requested();) {
    for (const auto& [images, labels] : batches) {  // after a load, the rest of an epoch
      const Tensor loss = step(images, labels);
      run.advance(scheduler);
      const int64_t done = scheduler.step_count();
      if (done % 10 == 0 || done == steps) {  // reading the loss waits for the GPU
        progress.show(done, finite_loss(loss.item<double>()));
        if (run.is_save_due()) run.save(checkpoint);
      }
      if (done % batches.size() == 0 && done < steps) {
        const double correct = accuracy(model, test_data, s.batch_size, run);
        progress.interject() << "epoch " << done / batches.size() << "  test accuracy " << correct << '\n'
                             << std::flush;
      }
      if (interrupt.requested()) break;
    }
  }
  run.save(checkpoint);
  if (scheduler.step_count() < steps) return run.stopped(scheduler.step_count(), interrupt);
  run.save_model(model);
  const double correct = accuracy(model, test_data, s.batch_size, run);
  std::cout << "test accuracy " << correct << "\nwall time " << std::setprecision(1) << run.seconds() << " s\n";
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return exit_status([&] {
    TrainingRun run("train_resnet", "Trains a ResNet-9 on Fashion-MNIST, and reports its accuracy on the test set.");
    Settings settings{};
    add_flags(run, settings);
    return run.parse(argc, argv) ? train(settings, run) : 0;
  });
}
