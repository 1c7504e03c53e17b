#include "workloads.h"

#include <numeric>

#include "common/gpt.h"
#include "common/models.h"
#include "snake.h"

namespace bench {
namespace {

template <class Model>
Workload with_model(Model model, Device device) {
  const auto shared = std::make_shared<Model>(std::move(model));
  shared->to(device);
  Workload workload;
  workload.model = shared;
  workload.logits = [shared](const Tensor& x) { return (*shared)(x); };
  return workload;
}

/// `multiply_adds` are those of each layer's forward product, for one sample. Each product has two more in the
/// backward pass, except that the batch needs no gradient.
Workload classifier(nn::Sequential model, const std::vector<int64_t>& multiply_adds, const Shape& shape,
                    Device device) {
  Workload workload = with_model(std::move(model), device);
  workload.classes = 10;
  workload.x = randn(shape, {.device = device});
  workload.y = randint(0, workload.classes, {shape[0]}, {.device = device});
  if (shape.rank() == 4 && (device.is_cuda() || shape[1] > 1)) {  // on the CPU, cnn stays contiguous
    workload.model->to_channels_last();
    workload.x = to_channels_last(workload.x);
  }
  const double forward = std::accumulate(multiply_adds.begin(), multiply_adds.end(), 0.0);
  workload.operations = 2 * (3 * forward - static_cast<double>(multiply_adds[0])) * static_cast<double>(shape[0]);
  return workload;
}

Workload resnet9(int64_t width, const Shape& shape, Device device) {
  const auto conv = [](int64_t side, int64_t in, int64_t out) { return side * side * in * out * 9; };
  return classifier(example::resnet9(shape[1], width),
                    {conv(32, shape[1], width), conv(32, width, 2 * width), 2 * conv(16, 2 * width, 2 * width),
                     conv(16, 2 * width, 4 * width), conv(8, 4 * width, 8 * width), 2 * conv(4, 8 * width, 8 * width),
                     8 * width * 10},
                    shape, device);
}

/// Three hidden layers, each of which `add_activation` ends.
Workload perceptron(int64_t width, const std::function<void(nn::Sequential&)>& add_activation, const Shape& shape,
                    Device device) {
  nn::Sequential model;
  for (const int64_t in : {shape[1], width, width}) {
    model.append(nn::Linear(in, width));
    add_activation(model);
  }
  model.append(nn::Linear(width, 10));
  return classifier(std::move(model), {shape[1] * width, 2 * width * width, width * 10}, shape, device);
}

/// MobileNet's blocks: a 3x3 filter for each channel, and then a 1x1 one across them. Every other block halves the
/// image's sides and doubles its channels.
Workload depthwise(int64_t width, const Shape& shape, Device device) {
  nn::Sequential model;
  std::vector<int64_t> multiply_adds;
  int64_t channels = shape[1], pixels = shape[2] * shape[3];
  const auto add_conv = [&](int64_t out, int64_t filter, int64_t stride, int64_t groups) {
    model.append(
        nn::Conv2d(channels, out, filter, {.stride = stride, .padding = filter / 2, .groups = groups, .bias = false}));
    model.append(nn::BatchNorm2d(out));
    model.append(nn::ReLU());
    pixels /= stride * stride;
    multiply_adds.push_back(pixels * out * filter * filter * channels / groups);
    channels = out;
  };
  add_conv(width, 3, 1, 1);
  for (const int64_t stride : {1, 2, 1, 2, 1, 2}) {
    add_conv(channels, 3, stride, channels);
    add_conv(channels * stride, 1, 1, 1);
  }
  model.append(nn::AdaptiveAvgPool2d(1));
  model.append(nn::Flatten());
  model.append(nn::Linear(channels, 10));
  multiply_adds.push_back(channels * 10);
  return classifier(std::move(model), multiply_adds, shape, device);
}

Workload gpt(const example::GptOptions& sizes, const Shape& shape, Device device) {
  Workload workload = with_model(example::Gpt(sizes), device);
  workload.classes = example::Gpt::vocabulary;
  workload.x = randint(0, workload.classes, shape, {.device = device});
  workload.y = randint(0, workload.classes, {shape.numel()}, {.device = device});
  // For one token. Attention makes two products, each with half of the context on average.
  const int64_t multiply_adds = sizes.width * (sizes.layers * (12 * sizes.width + sizes.context) + workload.classes);
  workload.operations = 6 * static_cast<double>(multiply_adds * shape.numel());
  return workload;
}

}  // namespace

Workload make_workload(const Case& source, Device device) {
  const std::string name = source.text("workload");
  const Shape shape = source.shape();
  if (name == "mlp") return classifier(example::mlp(), {784 * 256, 256 * 256, 256 * 10}, shape, device);
  if (name == "cnn") {
    return classifier(example::cnn(), {26 * 26 * 32 * 9, 24 * 24 * 64 * 32 * 9, 9216 * 128, 128 * 10}, shape, device);
  }
  if (name == "resnet9") return resnet9(source.integer("width", 64), shape, device);
  if (name == "gpt" || name == "gpt-tiny") {
    return gpt({source.integer("layers"), source.integer("width"), source.integer("heads"), shape[1]}, shape, device);
  }
  if (name == "depthwise") return depthwise(source.integer("width"), shape, device);
  if (name == "silu-norm") {
    const int64_t width = source.integer("width");
    const auto add = [&](nn::Sequential& model) { model.append(nn::Sequential{nn::LayerNorm(width), nn::SiLU()}); };
    return perceptron(width, add, shape, device);
  }
  if (name == "custom-op") {
    return perceptron(
        source.integer("width"), [](nn::Sequential& model) { model.append(snake); }, shape, device);
  }
  throw Error("there is no workload \"" + name + '"');
}

}  // namespace bench
