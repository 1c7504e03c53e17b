// bench/footprint/train.cpp in LibTorch. Usage: train IMAGES LABELS STEPS
#include <torch/torch.h>

#include <fstream>
#include <iostream>
#include <string>

namespace {

/// The bytes of an IDX file, after its header.
torch::Tensor load(const char* path, int header_bytes) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const torch::Tensor bytes = torch::empty({static_cast<int64_t>(file.tellg()) - header_bytes}, torch::kUInt8);
  file.seekg(header_bytes).read(static_cast<char*>(bytes.data_ptr()), bytes.numel());
  return bytes;
}

}  // namespace

int main(int argc, char** argv) {
  namespace nn = torch::nn;
  if (argc != 4) return 2;
  const torch::Tensor images = load(argv[1], 16).view({-1, 1, 28, 28}), labels = load(argv[2], 8).to(torch::kInt64);
  int steps = std::stoi(argv[3]);

  nn::Sequential model(nn::Conv2d(1, 32, 3), nn::ReLU(), nn::Conv2d(32, 64, 3), nn::ReLU(), nn::MaxPool2d(2),
                       nn::Dropout(0.25), nn::Flatten(), nn::Linear(9216, 128), nn::ReLU(), nn::Dropout(0.5),
                       nn::Linear(128, 10));
  torch::optim::AdamW optimizer(model->parameters());

  float last_loss = 0;
  for (const torch::Tensor& rows : torch::randperm(labels.size(0)).split(128)) {
    const torch::Tensor x = images.index_select(0, rows).to(torch::kFloat32) / 255;
    const torch::Tensor loss = nn::functional::cross_entropy(model->forward(x), labels.index_select(0, rows));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    last_loss = loss.item<float>();
    if (--steps == 0) break;
  }
  std::cout << "loss " << last_loss << '\n';
}
