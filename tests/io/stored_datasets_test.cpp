#include "io/pictures.h"

namespace kiln::test {
namespace {

TEST(ArrayDataset, GivesARowOfEachArray) {
  const Folder folder;
  const Tensor x = randn({5, 2, 3}), y = arange(5);
  io::save_tensor(folder / "x.npy", x);
  io::save_tensor(folder / "y.npy", y);
  io::save(folder / "both", {{"x", x}, {"y", y}, {"short", arange(4)}, {"scalar", full({}, 1)}});
  for (const io::ArrayDataset& data :
       {io::ArrayDataset({folder / "y.npy", folder / "x.npy"}), io::ArrayDataset(folder / "both", {"y", "x"})}) {
    EXPECT_EQ(data.size(), 5);
    EXPECT_TRUE(has_same_bits(data.get(3)[0], y[3]) && has_same_bits(data.get(3)[1], x[3]));
    EXPECT_TRUE(has_same_bits(data.rows(1, 5)[1], x.slice(0, 1)));
    EXPECT_TRUE(fails_with([&] { data.get(5); }, {"no sample 5"}));
    EXPECT_TRUE(fails_with([&] { data.rows(4, 6); }, {"4 to 6"}));
  }
  EXPECT_TRUE(fails_with([&] { io::ArrayDataset(folder / "both", {"x", "short"}); }, {"both", "short", "4 rows", "5"}));
  EXPECT_TRUE(fails_with([&] { io::ArrayDataset(folder / "both", {"scalar"}); }, {"no rows"}));
  EXPECT_TRUE(fails_with([&] { io::ArrayDataset({folder / "both"}); }, {"\"x\"", "name those"}));
  EXPECT_TRUE(fails_with([&] { io::ArrayDataset({folder.file(gzipped(content_of(folder / "x.npy")))}); }, {"unpack"}));
}

TEST(ArrayDataset, AFileThatIsCutIsAnErrorBeforeOrAfterItIsOpened) {
  const Folder folder;
  const std::string path = folder / "x.npy";
  io::save_tensor(path, arange(100));
  const io::ArrayDataset data({path});
  std::filesystem::resize_file(path, 400);
  EXPECT_TRUE(fails_with([&] { data.get(99); }, {path, "cut short"}));
  EXPECT_TRUE(fails_with([&] { io::ArrayDataset({path}); }, {path, "cut short"}));
  EXPECT_TRUE(fails_with([&] { io::map_tensor(path); }, {path, "cut short"}));
}

TEST(MappedTensors, OutliveTheFileAndNeverChangeIt) {
  const Folder folder;
  const StateDict saved{{"a", randn({3000})}, {"b", arange(7)}, {"mask", arange(3) > 0}, {"none", zeros({0, 2})}};
  io::save(folder / "all", saved);
  const StateDict mapped = io::map_tensors(folder / "all");
  EXPECT_NE(content_of("/proc/self/maps").find(folder / "all"), std::string::npos);
  io::map_tensors(folder / "all", {"b"}).at("b").zero_();
  EXPECT_TRUE(has_same_bits(io::load(folder / "all").at("b"), arange(7)));
  io::save_tensor(folder / "all", ones({1}));
  for (const auto& [name, wanted] : saved) EXPECT_TRUE(has_same_bits(mapped.at(name), wanted)) << name;
  EXPECT_TRUE(has_values(io::map_tensor(folder / "all"), {1}));
}

class ImageFolders : public WithImageLibraries {
 protected:
  std::string add(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories(std::filesystem::path(folder / name).parent_path());
    return folder.file(content, name);
  }

  Folder folder;
};

TEST_F(ImageFolders, PassOverStrayFiles) {
  const Tensor gray = random_picture(1, 4, 4);
  const std::string png = io::encode_png(gray);
  for (const char* name : {"dog/b.PNG", "dog/a.jpg", "cat/deep/er/x.png", ".git/x.png", "cat/.cache/x.png",
                           "cat/@eaDir/x.png", "__MACOSX/cat/x.png", "cover.png"})
    add(name, png);
  for (const char* name : {".DS_Store", "cat/._x.jpg", "cat/Thumbs.db", "cat/notes.txt", "docs/README"})
    add(name, "text");
  std::filesystem::create_directory_symlink(folder / "cat", folder / "cat/deep/again");

  const io::ImageFolder data(folder / "");
  EXPECT_EQ(data.classes, (std::vector<std::string>{"cat", "dog"}));
  EXPECT_EQ(data.passed_over, (std::vector{folder / "cat/notes.txt", folder / "cover.png", folder / "docs/README"}));
  ASSERT_EQ(data.size(), 3);
  EXPECT_EQ(data.samples[1].path, folder / "dog/a.jpg");
  const auto [images, labels] = *io::batches(data, {.size = 3, .num_workers = 2}).begin();
  EXPECT_TRUE(has_same_bits(images, gray.expand({3, 3, 4, 4})));
  EXPECT_TRUE(has_same_bits(labels, tensor<int64_t>({0, 1, 1})));

  EXPECT_EQ(io::ImageFolder(folder / "", {.classes = {"dog", "eel", "cat"}}).samples[0].label, 2);
  EXPECT_TRUE(fails_with([&] { io::ImageFolder(folder / "", {.classes = {"dog"}}); }, {"\"cat\" is none of"}));
  EXPECT_TRUE(fails_with([&] { io::ImageFolder(folder / "dog"); }, {folder / "dog", "subfolder"}));
  EXPECT_TRUE(fails_with([&] { io::ImageFolder(folder / "eel"); }, {folder / "eel", "No such file"}));
}

TEST_F(ImageFolders, ReportABadPictureByItsPath) {
  const std::string jpeg = io::encode_jpeg(random_picture(3, 40, 90));
  const std::string wide = add("a/1.jpg", jpeg), tall = add("a/2.jpg", with_orientation(jpeg, 6));
  const std::string cut = add("b/3.jpg", jpeg.substr(0, jpeg.size() / 2)), other = add("b/4.webp", "RIFF....WEBP");
  io::ImageFolder data(folder / "", {.size = Size2d(8, 6), .transform = [](const Tensor& image) { return image[0]; }});
  EXPECT_TRUE(fails_with([&] { *io::batches(data, {.size = 4, .num_workers = 2}).begin(); }, {cut, "cut short"}));

  const std::vector<std::string> errors = data.drop_unreadable();
  ASSERT_EQ(errors.size(), 2);
  EXPECT_NE(errors[0].find(cut), std::string::npos);
  EXPECT_NE(errors[1].find(other), std::string::npos);
  EXPECT_EQ((*io::batches(data, {.size = 4}).begin())[0].shape(), (Shape{2, 8, 6}));
  data.options = {};
  EXPECT_TRUE(fails_with([&] { *io::batches(data, {.size = 4}).begin(); }, {wide, tall, "[3, 90, 40]", "size"}));
}

}  // namespace
}  // namespace kiln::test
