// export_examples FOLDER: exports each example's model as NAME.onnx, with a batch of 2, and prints its name.
// NAME.safetensors has inputs with a batch of 5, and the model's output for them.
#include <kiln/kiln.h>

#include <cmath>
#include <filesystem>
#include <iostream>
#include <numeric>

#include "common/gpt.h"
#include "common/gpt2.h"
#include "common/models.h"
#include "common/program.h"
#include "common/toy_model.h"

using namespace kiln;

namespace {

#include "pinn.inc"
#include "train_diffusion.inc"
#include "train_lstm.inc"

using MakeInputs = std::function<TensorList(int64_t batch)>;
using Run = std::function<Tensor(const TensorList&)>;

/// Some layers start as zeros, and would hide those before them.
void disturb(const nn::Module& model) {
  const NoGrad no_grad;
  for (const Tensor& parameter : model.parameters()) parameter += 0.05 * randn_like(parameter);
}

void write_case(const std::filesystem::path& base, nn::Module& model, const Run& run, const MakeInputs& make_inputs,
                OnnxOptions options = {}) {
  disturb(model);
  options.module = &model;
  export_onnx(run, make_inputs(2), base.string() + ".onnx", options);
  model.eval();
  const TensorList inputs = make_inputs(5);
  StateDict arrays = {{"output", run(inputs)}};
  for (size_t i = 0; i < inputs.size(); ++i) arrays["input_" + std::to_string(i)] = inputs[i];
  io::save(base.string() + ".safetensors", arrays);
  std::cout << base.filename().string() << '\n';
}

template <class Model>
void write_plain_case(const std::filesystem::path& base, Model model, const MakeInputs& make_inputs,
                      const OnnxOptions& options = {}) {
  const Run run = [&](const TensorList& x) { return model(x[0]); };
  write_case(base, model, run, make_inputs, options);
}

MakeInputs normal(const Shape& sample) {
  return [=](int64_t batch) {
    Shape shape = sample;
    shape.insert(0, batch);
    return TensorList{randn(shape)};
  };
}

void write_cases(const std::filesystem::path& folder) {
  write_plain_case(folder / "mlp", example::mlp(), normal({784}));
  write_plain_case(folder / "cnn", example::cnn(), normal({1, 28, 28}));
  write_plain_case(folder / "resnet9", example::resnet9(1, 4), normal({1, 32, 32}));
  write_plain_case(folder / "motion", Motion(), normal({1}));
  write_plain_case(folder / "table", nn::Sequential{nn::Linear(7, 8), nn::ReLU(), nn::Dropout(0.1), nn::Linear(8, 3)},
                   normal({7}));

  const MakeInputs tokens = [](int64_t batch) { return TensorList{randint(0, 50, {batch, 16 / (batch - 1)})}; };
  const OnnxOptions any_length{.dynamic_axes = {{"input", {{1, "length"}}}}};
  write_plain_case(folder / "gpt", example::Gpt({2, 16, 2, 16, 0.1}), tokens, any_length);
  write_plain_case(folder / "gpt2", example::gpt2::Model({50, 32, 16, 2, 2}), tokens, any_length);

  example::ToyModel toy;
  const Run paint = [&](const TensorList& /*none*/) { return toy(); };
  write_case(folder / "toy", toy, paint, [](int64_t /*batch*/) { return TensorList(); });

  UNet unet(8);
  const Run denoise = [&](const TensorList& x) { return unet(x[0], x[1], x[2]); };
  write_case(folder / "unet", unet, denoise, [](int64_t batch) {
    return TensorList{randn({batch, 1, side, side}), rand({batch}), randint(0, classes, {batch})};
  });

  Forecaster forecaster(8, 0.5);
  const Run forecast = [&](const TensorList& x) { return forecaster({x[1], {}, {}, {}, 6}, x[0]); };
  const MakeInputs rows_and_values = [](int64_t batch) {
    return TensorList{randint(7, 20, {batch}), randn({10 * batch}, {DType::f64})};
  };
  write_case(folder / "forecaster", forecaster, forecast, rows_and_values,
             {.dynamic_axes = {{"input_1", {{0, "rows"}}}}});
}

}  // namespace

int main(int argc, char** argv) {
  return example::exit_status([&] {
    if (argc != 2) throw Error("usage: export_examples FOLDER");
    write_cases(argv[1]);
  });
}
