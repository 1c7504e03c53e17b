#pragma once

#include <kiln/kiln.h>

/// ResNet-18, with the parameter names of timm's and torchvision's.
namespace example {

inline kiln::nn::Conv2d plain_conv(int64_t in, int64_t out, int64_t size, int64_t stride) {
  return {in, out, size, {.stride = stride, .padding = size / 2, .bias = false}};
}

/// One that adds channels also halves the image's sides.
struct BasicBlock : kiln::nn::Module {
  BasicBlock(int64_t in, int64_t out)
      : conv1(add_module("conv1", plain_conv(in, out, 3, out / in))),
        bn1(add_module("bn1", kiln::nn::BatchNorm2d(out))),
        conv2(add_module("conv2", plain_conv(out, out, 3, 1))),
        bn2(add_module("bn2", kiln::nn::BatchNorm2d(out))),
        downsample(add_module("downsample", kiln::nn::Sequential())) {
    if (in == out) return;
    downsample.append(plain_conv(in, out, 1, 2));
    downsample.append(kiln::nn::BatchNorm2d(out));
  }

  kiln::Tensor operator()(const kiln::Tensor& x) const { return relu(bn2(conv2(relu(bn1(conv1(x))))) + downsample(x)); }

  kiln::nn::Conv2d& conv1;
  kiln::nn::BatchNorm2d& bn1;
  kiln::nn::Conv2d& conv2;
  kiln::nn::BatchNorm2d& bn2;
  kiln::nn::Sequential& downsample;
};

struct ResNet18 : kiln::nn::Module {
  explicit ResNet18(int64_t class_count = 1000) : classes(class_count) {}

  kiln::Tensor operator()(const kiln::Tensor& images) const {
    const kiln::Tensor x = max_pool2d(relu(bn1(conv1(images))), 3, {.stride = 2, .padding = 1});
    return fc(adaptive_avg_pool2d(layer4(layer3(layer2(layer1(x)))), 1).flatten(1));
  }

  int64_t classes;
  kiln::nn::Conv2d& conv1 = add_module("conv1", plain_conv(3, 64, 7, 2));
  kiln::nn::BatchNorm2d& bn1 = add_module("bn1", kiln::nn::BatchNorm2d(64));
  kiln::nn::Sequential& layer1 = add_module("layer1", kiln::nn::Sequential{BasicBlock(64, 64), BasicBlock(64, 64)});
  kiln::nn::Sequential& layer2 = add_module("layer2", kiln::nn::Sequential{BasicBlock(64, 128), BasicBlock(128, 128)});
  kiln::nn::Sequential& layer3 = add_module("layer3", kiln::nn::Sequential{BasicBlock(128, 256), BasicBlock(256, 256)});
  kiln::nn::Sequential& layer4 = add_module("layer4", kiln::nn::Sequential{BasicBlock(256, 512), BasicBlock(512, 512)});
  kiln::nn::Linear& fc = add_module("fc", kiln::nn::Linear(512, classes));
};

}  // namespace example
