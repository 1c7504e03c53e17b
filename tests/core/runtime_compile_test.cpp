#include <kiln/detail/runtime_compile.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/src/rtc/disk_cache.h"
#include "core/src/rtc/nvrtc.h"
#include "io/files.h"
#include "support/nvrtc.h"

namespace kiln::test {
namespace {

namespace fs = std::filesystem;
namespace rtc = detail::rtc;

std::string only_file_in(const std::string& folder) {
  const std::vector<fs::path> files(fs::directory_iterator(folder), {});
  EXPECT_EQ(files.size(), 1U);
  return files.at(0);
}

TEST(DiskCache, KeepsBytesByKey) {
  const Folder folder;
  const rtc::DiskCache cache(folder / "made/on/demand");
  const std::string code("a\0\nb", 4);
  EXPECT_EQ(cache.read("key\n1"), std::nullopt);
  cache.write("key\n1", code);
  cache.write("other", "");
  EXPECT_EQ(rtc::DiskCache(folder / "made/on/demand").read("key\n1"), code);
  EXPECT_EQ(cache.read("other"), "");
  EXPECT_EQ(cache.read("key"), std::nullopt);
}

TEST(DiskCache, ADamagedEntryIsMissingUntilItIsWrittenAgain) {
  const Folder folder;
  const rtc::DiskCache cache(folder / "");
  cache.write("key", "some code");
  const std::string file = only_file_in(folder / ""), whole = content_of(file);
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, i), whole + whole[i]}) {
      std::ofstream(file, std::ios::binary) << damaged;
      EXPECT_EQ(cache.read("key"), std::nullopt) << damaged;
    }
  }
  cache.write("key", "some code");
  EXPECT_EQ(cache.read("key"), "some code");
}

TEST(DiskCache, WhatCannotBeWrittenIsNotKept) {
  const Folder folder;
  for (const std::string& path : {folder.file("a file") + "/below", std::string()}) {
    rtc::DiskCache(path).write("key", "code");
    EXPECT_EQ(rtc::DiskCache(path).read("key"), std::nullopt);
  }
  const rtc::DiskCache cache(folder / "cache");
  cache.write("key", "code");
  const std::string entry = only_file_in(folder / "cache");
  fs::remove(entry);
  fs::create_directory(entry);
  cache.write("key", "code");
  EXPECT_EQ(cache.read("key"), std::nullopt);
  EXPECT_EQ(only_file_in(folder / "cache"), entry);
}

TEST(DiskCache, AReaderSeesOnlyWholeEntriesOfAnotherProcess) {
  const Folder folder;
  const rtc::DiskCache cache(folder / "");
  const std::string mine(30000, 'a'), theirs(50000, 'b');
  cache.write("key", mine);
  const auto write_and_read = [&](const std::string& code) {
    bool whole = true;
    for (int i = 0; i < 50; ++i) {
      cache.write("key", code);
      const auto found = cache.read("key");
      whole = whole && (found == mine || found == theirs);
    }
    return whole;
  };
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) _exit(write_and_read(theirs) ? 0 : 1);
  EXPECT_TRUE(write_and_read(mine));
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(folder.entry_count(), 1);
}

void make_older(const fs::path& folder) {
  for (const fs::path& file : fs::directory_iterator(folder))
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(2));
}

TEST(DiskCache, DropsWhatWasUsedLongestAgo) {
  const Folder folder;
  const rtc::DiskCache cache(folder / "", 3500);
  const std::string code(1000, 'x');
  for (const char* key : {"a", "b", "c"}) {
    cache.write(key, code);
    make_older(folder / "");
  }
  EXPECT_EQ(cache.read("a"), code);
  cache.write("d", code);
  EXPECT_EQ(cache.read("b"), std::nullopt);
  for (const char* key : {"a", "c", "d"}) EXPECT_EQ(cache.read(key), code) << key;
}

TEST(DiskCache, DeletesOnlyItsOwnFiles) {
  const Folder folder;
  const std::string theirs[] = {folder.file("kiln notes", "notes.code"), folder.file("a user's", "12.code"),
                                folder.file("kiln 1", "12.txt")};
  folder.file("of a process that died", "kiln-partial-abcdef");
  make_older(folder / "");
  const std::string unfinished = folder.file("still being written", "kiln-partial-ghijkl");
  rtc::DiskCache(folder / "", 0).write("key", "code");
  for (const std::string& file : theirs) EXPECT_TRUE(fs::exists(file)) << file;
  EXPECT_TRUE(fs::exists(unfinished));
  EXPECT_EQ(folder.entry_count(), 4);
}

TEST(DiskCache, TwoProcessesKeepItWithinItsSize) {
  const Folder folder;
  const rtc::DiskCache cache(folder / "", 3500);
  const auto churn = [&](int first) {
    bool is_right = true;
    for (int i = first; i < first + 100; ++i) {
      const std::string key = std::to_string(i % 7), code(1000, key[0]);
      cache.write(key, code);
      is_right = is_right && cache.read(key).value_or(code) == code;
    }
    return is_right;
  };
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) _exit(churn(3) ? 0 : 1);
  EXPECT_TRUE(churn(0));
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_LE(folder.entry_count(), 3);
}

TEST(Nvrtc, AMissingLibraryIsAClearError) {
  const Folder folder;
  EXPECT_TRUE(fails_with([&] { rtc::Nvrtc({folder / "libnvrtc.so"}); }, {"NVRTC", "KILN_NVRTC", "libnvrtc.so"}));
  EXPECT_TRUE(fails_with([] { rtc::Nvrtc({"libm.so.6"}); }, {"has no function nvrtcVersion"}));
}

class RuntimeCompile : public WithNvrtc {};

#ifdef KILN_AS_SMALLER_GPU
constexpr std::string_view code_start = "//";  // such a build takes PTX in place of machine code
#else
constexpr std::string_view code_start = "\177ELF";
#endif

/// No other call has this source, so that no cache holds it.
rtc::Source fresh_source() {
  static int count = 0;
  return {"extern \"C\" __global__ void set(int* x) { *x = " + std::to_string(++count) + "; }"};
}

TEST_F(RuntimeCompile, CompilesOnceForEachSourceOptionHeaderAndArchitecture) {
  const rtc::Source source = fresh_source();
  const rtc::Header one[] = {{"a.h", "// one"}}, two[] = {{"a.h", "// two"}};
  const int64_t before = rtc::compilation_count();
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(rtc::compile(source, 75).starts_with(code_start));
    EXPECT_NE(rtc::compile(source, 90), rtc::compile(source, 75));
    rtc::compile({source.text, {}, {"-DX"}}, 75);
    rtc::compile({source.text, one}, 75);
    rtc::compile({source.text, two}, 75);
    EXPECT_EQ(rtc::compilation_count() - before, 5);
  }
}

TEST_F(RuntimeCompile, ReadsWhatAnotherProcessCompiled) {
  const rtc::Source source = fresh_source();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) _exit(rtc::compile(source, 75).empty() ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  ASSERT_EQ(status, 0);
  const int64_t before = rtc::compilation_count();
  EXPECT_TRUE(rtc::compile(source, 75).starts_with(code_start));
  EXPECT_EQ(rtc::compilation_count(), before);
}

TEST_F(RuntimeCompile, ANewerGpuGetsPtxAndAnOlderAnError) {
  EXPECT_NE(rtc::compile(fresh_source(), 990).find(".entry set"), std::string::npos);
  EXPECT_TRUE(fails_with([] { rtc::compile(fresh_source(), 20); }, {"cannot compile for sm_20"}));
}

TEST_F(RuntimeCompile, AnErrorHoldsTheLogAndIsNotCached) {
  for (int round = 0; round < 2; ++round)
    EXPECT_TRUE(fails_with([] { rtc::compile({"int f() { return mystery; }"}, 75); }, {"\"mystery\" is undefined"}));
  EXPECT_EQ(cache().entry_count(), 0);
}

}  // namespace
}  // namespace kiln::test
