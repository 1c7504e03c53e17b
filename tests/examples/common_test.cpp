#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>

#include "examples/common/fashion_mnist.h"
#include "examples/common/program.h"
#include "support/support.h"

namespace kiln::test {
namespace {

class ExampleData : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  /// Writes an IDX file of bytes that all have one value; no size is above 255.
  void write(const std::string& name, const Shape& shape, char value) const {
    std::string bytes = {0, 0, 8, static_cast<char>(shape.rank())};
    for (const int64_t size : shape) bytes += {0, 0, 0, static_cast<char>(size)};
    std::ofstream(folder_ + "/train-" + name, std::ios::binary) << bytes << std::string(shape.numel(), value);
  }

  example::LabelledImages load() const { return example::load_fashion_mnist(folder_, "train", Device::cpu()); }

  example::LabelledImages load(const Shape& images, const Shape& labels, char label) const {
    write("images-idx3-ubyte", images, 100);
    write("labels-idx1-ubyte", labels, label);
    return load();
  }

 private:
  std::string folder_ = ::testing::TempDir() + "kiln_example_data_" + std::to_string(getpid());
};

TEST_F(ExampleData, KeepsImagesAsBytes) {
  const auto [images, labels] = load({2, 28, 28}, {2}, 9);
  EXPECT_TRUE(has_same_bits(images, full({2, 1, 28, 28}, 100, {DType::u8})));
  EXPECT_TRUE(has_same_bits(labels, tensor<int64_t>({9, 9})));
}

TEST_F(ExampleData, RefusesWhatIsNotLikeFashionMnist) {
  EXPECT_TRUE(fails_with([&] { load(); }, {"no train-images-idx3-ubyte", "--data"}));
  EXPECT_TRUE(fails_with([&] { load({2, 32, 32}, {2}, 0); }, {"train-images", "[2, 32, 32]", "[N, 28, 28]"}));
  EXPECT_TRUE(fails_with([&] { load({0, 28, 28}, {0}, 0); }, {"no images"}));
  EXPECT_TRUE(fails_with([&] { load({2, 28, 28}, {2, 10}, 0); }, {"train-labels", "[2, 10]"}));
  EXPECT_TRUE(fails_with([&] { load({2, 28, 28}, {3}, 0); }, {"2 images", "3 labels"}));
  EXPECT_TRUE(fails_with([&] { load({2, 28, 28}, {2}, 10); }, {"label 0 is 10", "0 to 9"}));
}

// Checkpoints hold these, so the hash must stay FNV-1a, whose published value for "foobar" this is.
TEST(ExampleDigest, NeverChanges) {
  EXPECT_EQ(example::digest(tensor<uint8_t>({'f', 'o', 'o', 'b', 'a', 'r'})), std::to_string(0x85944171f73967e8U));
}

}  // namespace
}  // namespace kiln::test
