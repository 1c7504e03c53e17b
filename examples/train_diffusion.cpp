// Trains a diffusion model on Fashion-MNIST, and saves a sheet of new pictures with a row for each class.
//
// At a time t from 0 to 1, an image x has become cos(a) x + sin(a) noise, where a = t pi / 2. A U-Net learns the
// direction in which that mix moves as t grows. Sampling starts from noise at t = 1, and walks back.
#include <kiln/kiln.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <numbers>
#include <numeric>

#include "common/fashion_mnist.h"
#include "common/interrupt.h"
#include "common/program.h"
#include "common/training_run.h"

using namespace kiln;
using namespace example;

namespace {

constexpr int64_t classes = 10, side = 28, encoding = 64, context = 128;
constexpr double quarter_turn = std::numbers::pi / 2;

struct Settings {
  std::string data = "/usr/share/datasets/fashion-mnist";
  int64_t width, batch_size, steps, sampling_steps;
  double lr;
};

void add_flags(TrainingRun& run, Settings& s) {
  run.add_path("--data", s.data, "Folder of the four IDX files, gzipped or not");
  run.add_dtype();
  run.add_fixed({
      // The flag, its variable, its help, its default on a CPU and on a GPU, and its range.
      {"--width", &s.width, "Channels of the first layer", 32, 96, 1, 4096},
      {"--batch-size", &s.batch_size, "Images in each step", 32, 256, 1},
      {"--lr", &s.lr, "AdamW's highest learning rate", 4e-3, 1e-3, 0, 1000},
  });
  run.add_free({{"--steps", &s.steps, "Training steps", 2000, 10000, 1},
                {"--sampling-steps", &s.sampling_steps, "Steps from noise to a picture", 30, {}, 1}});
}

nn::Sequential norm_and_conv(int64_t inputs, int64_t outputs) {
  return nn::Sequential{nn::GroupNorm(std::gcd(inputs, 8), inputs), nn::SiLU(),
                        nn::Conv2d(inputs, outputs, 3, {.padding = 1})};
}

/// Two convolutions that are added to their input. Between them it learns of the time and the class.
struct Block : nn::Module {
  explicit Block(int64_t channels) : width(channels) { nn::init::zeros_(second.at<nn::Conv2d>(2).weight); }

  int64_t width;
  nn::Sequential& first = add_module("first", norm_and_conv(width, width));
  nn::Linear& shift = add_module("shift", nn::Linear(context, width));
  nn::Sequential& second = add_module("second", norm_and_conv(width, width));

  Tensor operator()(const Tensor& x, const Tensor& hint) const {
    return x + second(first(x) + shift(hint).view({-1, width, 1, 1}));
  }
};

/// It takes each square of 2 x 2 pixels as 4 channels, and so works on images of 14 x 14 and of 7 x 7.
struct UNet : nn::Module {
  explicit UNet(int64_t channels) : width(channels) {}

  int64_t width;
  nn::Linear& time = add_module("time", nn::Linear(encoding, context));
  nn::Embedding& label = add_module("label", nn::Embedding(classes, context));
  nn::Linear& mix = add_module("mix", nn::Linear(context, context));
  nn::Conv2d& stem = add_module("stem", nn::Conv2d(4, width, 3, {.padding = 1}));
  Block& down = add_module("down", Block(width));
  nn::Conv2d& shrink = add_module("shrink", nn::Conv2d(width, 2 * width, 3, {.stride = 2, .padding = 1}));
  nn::ModuleList<Block>& middle = add_module("middle", nn::ModuleList<Block>(2, [this] { return Block(2 * width); }));
  nn::Conv2d& join = add_module("join", nn::Conv2d(3 * width, width, 1));
  Block& up = add_module("up", Block(width));
  nn::Conv2d& head = add_module("head", nn::Conv2d(width, 4, 3, {.padding = 1}));

  Tensor operator()(const Tensor& images, const Tensor& times, const Tensor& labels) const {
    const Tensor hint = silu(mix(silu(time(positional_encoding(times, encoding, {.scale = 100})) + label(labels))));
    const Tensor fine = down(stem(pixel_unshuffle(images, 2)), hint);
    Tensor coarse = shrink(fine);
    for (const Block& block : middle) coarse = block(coarse, hint);
    const Tensor x = up(join(cat({interpolate(coarse, {.scale_factor = 2}), fine}, 1)), hint);
    return pixel_shuffle(head(x), 2).to(DType::f32);
  }
};

Tensor training_loss(const UNet& model, const Tensor& bytes, const Tensor& labels, const TrainingRun& run) {
  const Autocast autocast(run.low_precision());
  const Tensor images = bytes / 127.5 - 1, noise = randn_like(images);
  const Tensor times = rand({images.size(0)}, images.options()), angles = times.view({-1, 1, 1, 1}) * quarter_turn;
  const Tensor noisy = cos(angles) * images + sin(angles) * noise,
               direction = cos(angles) * noise - sin(angles) * images;
  return mse_loss(model(noisy, times, labels), direction);
}

/// Each step guesses the image and the noise in the mix, and mixes them again for an earlier time (the DDIM sampler).
Tensor sample(const UNet& model, const Tensor& labels, int64_t steps) {
  const NoGrad no_grad;
  Tensor x = randn({labels.size(0), 1, side, side}, {.device = labels.device()});
  for (int64_t step = steps; step > 0; --step) {
    const double time = static_cast<double>(step) / steps, now = time * quarter_turn, next = now - quarter_turn / steps;
    const Tensor direction = model(x, full({labels.size(0)}, time, x.options()), labels);
    const Tensor image = clamp(std::cos(now) * x - std::sin(now) * direction, -1, 1);
    x = std::cos(next) * image + std::sin(next) / std::sin(now) * (x - std::cos(now) * image);
  }
  return x;
}

void save_samples(const UNet& model, const Settings& s, const TrainingRun& run) {
  constexpr int64_t columns = 12;
  const Autocast autocast(run.low_precision());
  const Tensor labels = arange(classes, {.device = run.device()}).unsqueeze(1).expand({classes, columns}).flatten();
  const Tensor pictures = interpolate((sample(model, labels, s.sampling_steps) + 1) / 2, {.scale_factor = 2});
  io::save_image(run.path("samples.png"), io::make_grid(pictures, {.nrow = columns, .padding = 4}));
  std::cout << "saved " << run.path("samples.png") << '\n';
}

int train(const Settings& s, TrainingRun& run) {
  const LabelledImages data = load_fashion_mnist(s.data, "train", run.device());
  auto batches = io::batches(data.images, data.labels,
                             {.size = std::min(s.batch_size, data.labels.size(0)), .shuffle = true, .drop_last = true});
  UNet model(s.width);
  model.to(run.device());
  if (run.device().is_cuda()) model.to_channels_last();
  UNet average = nn::clone(model, s.width);  // of the latest weights, which draws better than the last alone
  std::cout << "training " << model.parameter_count() << " parameters on " << data.labels.size(0) << " images with "
            << run.device() << " (" << run.device().hardware_name() << ")\n"
            << std::flush;
  optim::AdamW optimizer(model.parameters(), {.lr = s.lr, .betas = {0.9, 0.99}});
  optim::Scheduler scheduler(optimizer, optim::warmup(50).then(optim::cosine(s.steps)));
  const Checkpoint checkpoint(
      model, {{"average", average}, {"optimizer", optimizer}, {"scheduler", scheduler}, {"batches", batches}});
  run.start(checkpoint, {data.labels, data.images});

  auto step = compile([&](const Tensor& images, const Tensor& labels, double decay) {
    Tensor loss = training_loss(model, images, labels, run);
    run.update(loss, optimizer, model, 1.0);
    nn::update_moving_average(average, model, decay);
    return loss;
  });

  const Interrupt interrupt;
  const auto goes_on = [&] { return scheduler.step_count() < s.steps && !interrupt.requested(); };
  for (ProgressBar progress("training", s.steps, scheduler.step_count()); goes_on();) {
    for (const auto& [images, labels] : batches) {  // after a load, the rest of an epoch
      const int64_t done = scheduler.step_count() + 1;
      const Tensor loss = step(images, labels, done / (done + 20.0));  // it averages about the last twentieth
      scheduler.step();
      if (done % 10 == 0 || done == s.steps) {  // reading the loss waits for the GPU
        progress.show(done, finite_loss(loss.item<double>()));
        if (run.is_save_due()) run.save(checkpoint);
      }
      if (!goes_on()) break;
    }
  }
  run.save(checkpoint);
  if (scheduler.step_count() < s.steps) return run.stopped(scheduler.step_count(), interrupt);
  run.save_model(average);
  save_samples(average, s, run);
  std::cout << "wall time " << std::fixed << std::setprecision(1) << run.seconds() << " s\n";
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return exit_status([&] {
    TrainingRun run("train_diffusion", "Trains a diffusion model on Fashion-MNIST, and saves a sheet of samples.");
    Settings settings{};
    add_flags(run, settings);
    return run.parse(argc, argv) ? train(settings, run) : 0;
  });
}
