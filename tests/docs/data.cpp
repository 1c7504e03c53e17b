// The context of the fragment in docs/data.md.
#include <filesystem>

#include "data/1.inc"

int main() {
  for (const std::string name : {"cats", "dogs"}) {
    std::filesystem::create_directories("photos/" + name);
    io::save_image("photos/" + name + "/1.png", rand({3, 30, 40}));
  }
  nn::Sequential model{nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(3, 2)};
  model.to(Device::best());
  optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  const Tensor bias = model.parameters().back(), before = bias.detach().clone();
  train_on_pictures(model, optimizer, "photos");
  return any(bias != before).item<bool>() ? 0 : 1;
}
