#include "fashion_mnist.h"

#include <kiln/kernel/require.h>

#include <filesystem>
#include <vector>

using namespace kiln;

namespace example {
namespace {

constexpr int64_t side = 28;
constexpr int64_t classes = 10;

std::string find_file(const std::string& directory, const std::string& name) {
  for (const std::string& candidate : {name + ".gz", name}) {
    const std::filesystem::path path = std::filesystem::path(directory) / candidate;
    if (std::filesystem::exists(path)) return path.string();
  }
  fail("there is no ", name, " or ", name, ".gz in ", directory,
       ": give --data the folder with Fashion-MNIST's four files, or install dataset-fashion-mnist");
}

Tensor load_images(const std::string& path) {
  const Tensor images = io::load_tensor(path);
  if (images.dtype() != DType::u8 || images.rank() != 3 || images.size(1) != side || images.size(2) != side) {
    fail(path, " holds ", images.dtype(), ' ', images.shape(), ", but images must be u8 [N, 28, 28]");
  }
  if (images.size(0) == 0) fail(path, " holds no images");
  return images.unsqueeze(1);
}

Tensor load_labels(const std::string& path) {
  const Tensor labels = io::load_tensor(path);
  if (is_floating(labels.dtype()) || labels.rank() != 1) {
    fail(path, " holds ", labels.dtype(), ' ', labels.shape(), ", but labels must be integers [N]");
  }
  const std::vector<int64_t> values = labels.to_vector<int64_t>();
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] < 0 || values[i] >= classes) {
      fail(path, ": label ", i, " is ", values[i], ", but the classes are 0 to ", classes - 1);
    }
  }
  return tensor(values);
}

}  // namespace

LabelledImages load_fashion_mnist(const std::string& directory, const std::string& part, Device device) {
  const std::string images_path = find_file(directory, part + "-images-idx3-ubyte");
  const std::string labels_path = find_file(directory, part + "-labels-idx1-ubyte");
  const Tensor images = load_images(images_path), labels = load_labels(labels_path);
  if (images.size(0) != labels.size(0)) {
    fail(images_path, " holds ", images.size(0), " images, but ", labels_path, " holds ", labels.size(0), " labels");
  }
  return {images.to(device), labels.to(device)};
}

}  // namespace example
