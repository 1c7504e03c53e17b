// A user's training program: the cnn, on images that are kept as bytes. Usage: train IMAGES LABELS STEPS
#include <kiln/kiln.h>

#include <iostream>
#include <string>

using namespace kiln;

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const Tensor images = io::load_tensor(argv[1]).unsqueeze(1), labels = io::load_tensor(argv[2]).to(DType::i64);
  int steps = std::stoi(argv[3]);

  const nn::Sequential model{nn::Conv2d(1, 32, 3), nn::ReLU(),        nn::Conv2d(32, 64, 3), nn::ReLU(),
                             nn::MaxPool2d(2),     nn::Dropout(0.25), nn::Flatten(),         nn::Linear(9216, 128),
                             nn::ReLU(),           nn::Dropout(0.5),  nn::Linear(128, 10)};
  optim::AdamW optimizer(model.parameters());
  auto step = compile([&](const Tensor& x, const Tensor& y) {
    Tensor loss = cross_entropy(model(x.to(DType::f32) / 255), y);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    return loss;
  });

  float loss = 0;
  for (const auto& [x, y] : io::batches(images, labels, {.size = 128, .shuffle = true})) {
    loss = step(x, y).item<float>();
    if (--steps == 0) break;
  }
  std::cout << "loss " << loss << '\n';
}
