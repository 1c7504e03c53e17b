#include <unistd.h>

#include <csignal>

#include "files.h"

namespace kiln::test {
namespace {

namespace fs = std::filesystem;

class Save : public ::testing::Test {
 protected:
  void SetUp() override { io::save(path, {{"w", full({3}, 1.0)}}); }

  void expect_old_checkpoint() const { EXPECT_TRUE(has_values(io::load_tensor(path), {1, 1, 1})); }

  const Folder folder;
  const std::string path = folder / "model.safetensors";
  const StateDict larger{{"w", full({4000}, 2.0)}};
};

TEST_F(Save, AProcessKilledMidwayLeavesTheOldCheckpoint) {
  GTEST_FLAG_SET(death_test_style, "fast");  // a plain fork, which shares the folder
  for (const rlim_t size : {0, 20, 8000, 16000}) {
    const auto die_saving = [&] {
      std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
      limit_file_size(size);
      io::save(path, larger);
    };
    EXPECT_EXIT(die_saving(), ::testing::KilledBySignal(SIGKILL), "");
    expect_old_checkpoint();
  }
}

TEST_F(Save, RefusesBadContentBeforeTouchingTheFile) {
  EXPECT_TRUE(fails_with([&] { io::save(path, {{"bias", Tensor()}}); }, {path, "\"bias\" is undefined"}));
  EXPECT_TRUE(fails_with([&] { io::save(path, {{"__metadata__", ones({1})}}); }, {"reserves"}));
  EXPECT_TRUE(fails_with([&] { io::save(path, {{"\xff", ones({1})}}); }, {"UTF-8"}));
  EXPECT_TRUE(fails_with([&] { io::save(path, larger, {.metadata = {{"note", "\xff"}}}); }, {"\"note\"", "UTF-8"}));
  expect_old_checkpoint();
}

TEST_F(Save, RefusesBadPaths) {
  fs::create_directory(folder / "inner");
  fs::create_symlink("loop", folder / "loop");
  EXPECT_TRUE(fails_with([&] { io::save(folder / "model.PT", larger); }, {".pt", "another format"}));
  EXPECT_TRUE(fails_with([&] { io::save(folder / "absent/model", larger); }, {"its folder", "No such file"}));
  EXPECT_TRUE(fails_with([&] { io::save(folder / "inner", larger); }, {"a folder"}));
  EXPECT_TRUE(fails_with([&] { io::save(folder / "loop", larger); }, {"form a loop"}));
  EXPECT_TRUE(fails_with([&] { io::save("", larger); }, {"no file name"}));
  EXPECT_EQ(folder.entry_count(), 3);
}

TEST_F(Save, NeverWritesUnderAnotherFormatsExtension) {
  for (const char* name : {"x.png", "x.JPG", "x.wav", "x.xlsx", "x.yaml", "x.npy.tar", ".svg"}) {
    EXPECT_TRUE(fails_with([&] { io::save_tensor(folder / name, ones({2})); }, {"another format", ".npy"})) << name;
    EXPECT_TRUE(fails_with([&] { io::save(folder / name, larger); }, {"another format"})) << name;
  }
  EXPECT_EQ(folder.entry_count(), 1);
  fs::create_directory(folder / "plots.png");
  for (const char* name : {"plots.png/model", "model.bin", "run.ckpt", "lr0.01", "x.png.safetensors", "x."}) {
    io::save(folder / name, larger);
    EXPECT_EQ(io::load_tensor(folder / name).numel(), 4000);
  }
}

TEST_F(Save, KeepsPermissions) {
  for (const auto permissions : {fs::perms{0600}, fs::perms{0666}}) {
    fs::permissions(path, permissions);
    io::save(path, larger);
    EXPECT_EQ(fs::status(path).permissions(), permissions);
  }
  EXPECT_EQ(folder.entry_count(), 1);
}

TEST_F(Save, LeavesAWriteProtectedFileAlone) {
  fs::permissions(path, fs::perms{0444});
  if (access(path.c_str(), W_OK) == 0) GTEST_SKIP() << "this user may write any file";
  EXPECT_TRUE(fails_with([&] { io::save(path, larger); }, {"Permission denied"}));
  expect_old_checkpoint();
}

TEST_F(Save, FollowsLinksEvenToAFileThatIsNotThereYet) {
  fs::create_directory(folder / "links");
  for (const std::string target : {"model.safetensors", "new.safetensors"}) {
    const std::string link = folder / ("links/" + target);
    fs::create_symlink("../" + target, link);
    io::save(link, larger);
    EXPECT_TRUE(fs::is_symlink(link));
    EXPECT_EQ(io::load_tensor(folder / target).numel(), 4000);
  }
}

TEST_F(Save, TakesTheLongestName) {
  const std::string longest = folder / std::string(255, 'n');
  io::save(longest, larger);
  EXPECT_EQ(io::load_tensor(longest).numel(), 4000);
}

}  // namespace
}  // namespace kiln::test
