// tests/python/test_images.py compares many more kinds of file with Pillow.
#include <cmath>

#include "io/pictures.h"

namespace kiln::test {
namespace {

using Images = WithImageLibraries;

TEST_F(Images, PngKeepsEveryBitOfAnyLayout) {
  const Folder folder;
  for (int64_t channels = 1; channels <= 4; ++channels) {
    const Tensor image = random_picture(channels, 7, 5).transpose(1, 2);
    io::save_image(folder / "a.PNG", image);
    EXPECT_TRUE(has_same_bits(io::load_image(folder / "a.PNG"), image));
  }
}

TEST_F(Images, FloatsAreRoundedAndClamped) {
  const Tensor image = tensor({-1.0, 0.0, 0.5, 0.999, 7.0, NAN}, {1, 6});
  EXPECT_TRUE(has_values(io::decode_image(io::encode_png(image)), {0, 0, 128, 255, 255, 0}));
  EXPECT_TRUE(has_values(io::decode_image(io::encode_png(image > 0)), {0, 0, 255, 255, 255, 0}));
}

TEST_F(Images, ModesConvertAPaletteWithTransparency) {
  const std::string chunks = png_chunk("PLTE", bytes({255, 0, 0, 0, 0, 255})) + png_chunk("tRNS", bytes({9}));
  const std::string file = png_file(2, 1, 1, 3, bytes({0, 0b01000000}), chunks);
  EXPECT_TRUE(has_values(io::decode_image(file), {255, 0, 0, 0, 0, 255, 9, 255}));
  EXPECT_TRUE(has_values(io::decode_image(file, {.mode = "rgb"}), {255, 0, 0, 0, 0, 255}));
  EXPECT_TRUE(has_values(io::decode_image(file, {.mode = "gray_alpha"}), {76, 29, 9, 255}));
  EXPECT_TRUE(fails_with([&] { io::decode_image(file, {.mode = "bgr"}); }, {"\"rgb\"", "bgr"}));
}

TEST_F(Images, SixteenBitsKeepTheUpperEightAndATransparentValue) {
  const std::string file = png_file(2, 1, 16, 0, bytes({0, 0xAB, 0xCD, 0xAB, 0}), png_chunk("tRNS", bytes({0xAB, 0})));
  EXPECT_TRUE(has_values(io::decode_image(file), {0xAB, 0xAB, 255, 0}));
}

TEST_F(Images, AnInterlacedPictureIsPutTogether) {
  // Of 3 x 2 pixels, the passes hold (0, 0), then (0, 2), then (0, 1), and then the second row.
  const std::string file = png_file(3, 2, 8, 0, bytes({0, 1, 0, 3, 0, 2, 0, 4, 5, 6}), "", 1);
  EXPECT_TRUE(has_values(io::decode_image(file), {1, 2, 3, 4, 5, 6}));
}

TEST_F(Images, TheCamerasOrientationIsApplied) {
  const std::string jpeg = io::encode_jpeg(random_picture(3, 9, 20));
  const Tensor stored = io::decode_image(jpeg);
  EXPECT_TRUE(has_same_bits(io::decode_image(with_orientation(jpeg, 3)), flip(stored, {1, 2})));
  EXPECT_TRUE(has_same_bits(io::decode_image(with_orientation(jpeg, 6)), flip(stored.transpose(1, 2), 2)));
  EXPECT_TRUE(has_same_bits(io::decode_image(with_orientation(jpeg, 9)), stored));
  EXPECT_TRUE(has_same_bits(io::decode_image(with_orientation(jpeg, 6), {.apply_exif_orientation = false}), stored));
}

TEST_F(Images, AFileThatIsCutAnywhereIsAnErrorThatNamesIt) {
  const Folder folder;
  const Tensor image = random_picture(3, 4, 4);
  for (const std::string& whole : {io::encode_png(image), io::encode_jpeg(image)}) {
    const std::string path = folder.file(whole.substr(0, whole.size() / 2));
    EXPECT_TRUE(fails_with([&] { io::load_image(path); }, {"io::load_image", path, "cut short"}));
    for (size_t size = 1; size < whole.size(); ++size)
      ASSERT_TRUE(fails_with([&] { io::decode_image(whole.substr(0, size)); }, {"cut short"})) << size;
  }
}

TEST_F(Images, AnOversizedPictureIsRefusedFromItsHeader) {
  const Folder folder;
  const std::string path = folder.file(png_file(50000, 60000, 8, 6, "x"));
  EXPECT_TRUE(fails_with([&] { io::load_image(path); }, {path, "too large", "50000", "60000", "max_pixels"}));
  const std::string jpeg = io::encode_jpeg(random_picture(1, 4, 5));
  EXPECT_TRUE(fails_with([&] { io::decode_image(jpeg, {.max_pixels = 19}); }, {"too large", "19"}));
  EXPECT_EQ(io::decode_image(jpeg, {.max_pixels = 20}).shape(), (Shape{1, 4, 5}));
}

TEST_F(Images, AFailedSaveLeavesTheFile) {
  const Folder folder;
  const std::string path = folder.file("old", "a.jpg");
  EXPECT_TRUE(fails_with([&] { io::save_image(path, random_picture(4, 2, 2)); }, {path, "alpha"}));
  EXPECT_TRUE(fails_with([&] { io::save_image(path, random_picture(8, 8, 3)); }, {"channels", "[8, 8, 3]"}));
  EXPECT_TRUE(fails_with([&] { io::save_image(path, zeros({2, 2}, {DType::i64})); }, {"i64"}));
  EXPECT_TRUE(fails_with([&] { io::save_image(path, zeros({2, 2}), {.quality = 0}); }, {"quality"}));
  EXPECT_TRUE(fails_with([&] { io::save_image(folder / "a.gif", zeros({2, 2})); }, {"a.gif", ".png"}));
  EXPECT_EQ(content_of(path), "old");
  EXPECT_EQ(folder.entry_count(), 1);
}

TEST(ImageFormats, AnotherFormatIsNamed) {
  EXPECT_TRUE(fails_with([] { io::decode_image("RIFF....WEBPVP8 "); }, {"neither PNG nor JPEG", "WebP"}));
  EXPECT_TRUE(fails_with([] { io::decode_image("<!DOCTYPE html>"); }, {"web page"}));
  EXPECT_TRUE(fails_with([] { io::decode_image(""); }, {"empty"}));
}

KILN_DEVICE_SUITE(ImageGrid);

TEST_P(ImageGrid, LaysPicturesOutInRows) {
  const Tensor grid = io::make_grid(floats({1, 2, 3}, {3, 1, 1, 1}), {.nrow = 2, .padding = 1, .pad_value = 9});
  EXPECT_EQ(grid.shape(), (Shape{3, 5, 5}));
  EXPECT_EQ(grid.device(), device());
  EXPECT_TRUE(has_values(grid[2], {9, 9, 9, 9, 9, 9, 1, 9, 2, 9, 9, 9, 9, 9, 9, 9, 3, 9, 9, 9, 9, 9, 9, 9, 9}));
  EXPECT_TRUE(
      has_values(io::make_grid(floats({2, 4, 3}, {3, 1, 1, 1}), {.padding = 0, .normalize = true})[0], {0, 1, 0.5}));
}

TEST(ImageScaling, AveragesWhatAPixelCovers) {
  const Tensor ramp = tensor({0, 70, 140, 210}, {1, 1, 4}, {DType::u8});
  EXPECT_TRUE(has_values(io::resize(ramp, {1, 2}), {50, 160}));  // the weights are 3, 3 and 1
  EXPECT_TRUE(has_values(io::resize_and_crop(ramp, {1, 2}), {70, 140}));
  EXPECT_TRUE(fails_with([&] { io::resize(ramp, 0); }, {"io::resize", "from 1"}));
  EXPECT_TRUE(fails_with([] { io::resize(zeros({1, 2, 2}), 1); }, {"u8", "f32"}));
}

TEST(ImageScaling, ARandomCropReachesEveryPlace) {
  manual_seed(2);
  const Tensor image = arange(16).to(DType::u8).view({1, 4, 4}), seen = zeros({16}, {DType::i64});
  for (int i = 0; i < 100; ++i) {
    const Tensor part = io::random_resized_crop(image, 2, {.scale = {0.25, 0.25}, .ratio = {1, 1}});
    const auto corner = part[0][0][0].item<int64_t>();
    ASSERT_TRUE(has_values(part - corner, {0, 1, 4, 5}));
    seen[corner] = 1;
  }
  EXPECT_TRUE(has_values(seen, {1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 0, 0, 0, 0, 0}));
  EXPECT_EQ(io::random_resized_crop(random_picture(3, 1, 500), 8).shape(), (Shape{3, 8, 8}));
}

}  // namespace
}  // namespace kiln::test
