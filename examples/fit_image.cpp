// A neural field: a small network learns one picture, as a function from a place to its colour.
//
// Such a network learns fine detail only slowly from plain coordinates. So `positional_encoding` turns each coordinate
// into sines and cosines, whose periods run from twice the picture's side down to a few pixels.
#include <kiln/kiln.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <numbers>
#include <optional>

#include "common/arguments.h"
#include "common/program.h"

using namespace kiln;

namespace {

constexpr int64_t encoding = 32;  // numbers for each coordinate

struct Settings {
  std::string picture, out = "out/fit_image", device = "best";
  int64_t width = 64, steps = 3000, batch_size = 8192, seed = 1;
  bool overwrite = false;
};

/// Gives nothing after --help.
std::optional<Settings> parse_arguments(int argc, char** argv) {
  Settings s;
  const auto positive = CLI::Range(1, INT32_MAX).description("POSITIVE");
  CLI::App app("Fits a network to a picture, and saves what the network then draws.", "fit_image");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("picture", s.picture, "A PNG or JPEG file")->required();
  app.add_option("--width", s.width, "Features of each hidden layer")->check(positive);
  app.add_option("--steps", s.steps, "Training steps")->check(positive);
  app.add_option("--batch-size", s.batch_size, "Pixels in each step")->check(positive);
  app.add_option("--seed", s.seed, "Decides the first weights and the pixels");
  app.add_option("--device", s.device, "best, cpu, cuda or cuda:N");
  app.add_option("--out", s.out, "Folder for fitted.png")->type_name("DIR");
  app.add_flag("--overwrite", s.overwrite, "Replace that file");
  if (!example::parse_or_help(app, argc, argv)) return {};
  return s;
}

/// From the numbers of pixels, counted row by row, to their colours [n, 3].
struct Field : nn::Module {
  Field(int64_t features, int64_t height, int64_t width) : hidden(features), rows(height), columns(width) {}

  int64_t hidden, rows, columns;
  nn::Sequential& net = add_module(
      "net", nn::Sequential(nn::Linear(2 * encoding, hidden), nn::ReLU(), nn::Linear(hidden, hidden), nn::ReLU(),
                            nn::Linear(hidden, hidden), nn::ReLU(), nn::Linear(hidden, 3), nn::Sigmoid()));

  Tensor operator()(const Tensor& pixels) const {
    const Tensor column = pixels % columns, row = (pixels - column) / columns;
    const double side = static_cast<double>(std::max({rows, columns, int64_t{4}}));
    const Tensor places = stack({row, column.to(DType::f32)}, 1);
    return net(
        positional_encoding(places, encoding, {.scale = std::numbers::pi / 2, .max_period = side / 2}).flatten(1));
  }
};

void run(const Settings& settings) {
  const Device device = Device::parse(settings.device);
  const Tensor picture = io::load_image(settings.picture, {.mode = "rgb"});
  const std::string path = example::output_folder(settings.out) / "fitted.png";
  if (!settings.overwrite) example::refuse_to_replace({path}, "--out DIR to save it in another folder");
  const Tensor colours = (picture.flatten(1).t().contiguous() / 255.0).to(device);
  const int64_t count = colours.size(0);

  manual_seed(settings.seed);
  Field field(settings.width, picture.size(1), picture.size(2));
  field.to(device);
  optim::Adam optimizer(field.parameters(), {.lr = 0.01});
  optim::Scheduler scheduler(optimizer, optim::cosine(settings.steps));
  auto step = compile([&] {
    const Tensor pixels = randint(0, count, {settings.batch_size}, {.device = device});
    Tensor loss = mse_loss(field(pixels), index_select(colours, 0, pixels));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    scheduler.step();
    return loss;
  });
  for (int64_t done = 1; done <= settings.steps; ++done) {
    const Tensor loss = step();
    if (done % 500 == 0) std::cout << "step " << done << "  loss " << example::finite_loss(loss.item<double>()) << '\n';
  }

  const NoGrad no_grad;
  TensorList parts;
  for (const Tensor& pixels : split(arange(count, {.device = device}), 1 << 16)) parts.push_back(field(pixels));
  const Tensor fitted = cat(parts);
  io::save_image(path, fitted.t().reshape(picture.shape()));
  const double decibels = -10 * std::log10(mse_loss(fitted, colours).item<double>());
  std::cout << "saved " << path << ", with a peak signal-to-noise ratio of " << std::fixed << std::setprecision(1)
            << decibels << " dB\n";
}

}  // namespace

int main(int argc, char** argv) {
  return example::exit_status([&] {
    if (const std::optional<Settings> settings = parse_arguments(argc, argv)) run(*settings);
  });
}
