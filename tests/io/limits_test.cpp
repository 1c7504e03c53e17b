// The limits that docs/files.md states. Each file is refused by a process that has little memory and time to spare.
#include <unistd.h>
#include <zlib.h>

#include "formats.h"

namespace kiln::test {
namespace {

constexpr uint64_t mebibyte = uint64_t{1} << 20, gibibyte = uint64_t{1} << 30;

uint64_t mapped_bytes() {
  uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * static_cast<uint64_t>(getpagesize());
}

// A sanitizer maps terabytes and takes its time, so under one the same files are read without caps.
bool is_sanitized() { return mapped_bytes() > 1024 * gibibyte; }

void cap_memory_and_time() {
  if (is_sanitized()) return;
  const uint64_t most_bytes = mapped_bytes() + 256 * mebibyte;
  const rlimit memory{most_bytes, most_bytes}, seconds{20, 20};
  setrlimit(RLIMIT_AS, &memory);
  setrlimit(RLIMIT_CPU, &seconds);
}

void expect_refused(const std::string& content, std::initializer_list<std::string_view> mentions) {
  SCOPED_TRACE(*mentions.begin());
  const Folder folder;
  const std::string path = folder.file(content);
  expect_in_child([&] {
    cap_memory_and_time();
    return fails_with([&] { io::load(path); }, mentions);
  });
}

std::string repeated(const std::string& text, size_t times) {
  std::string all = text;
  while (all.size() < text.size() * times) all += all;
  all.resize(text.size() * times);
  return all;
}

// Blocks that refer to nothing before them and end on a whole byte, so that they can be joined and repeated.
std::string deflate_blocks(std::string content) {
  z_stream stream{};
  deflateInit2(&stream, Z_BEST_COMPRESSION, Z_DEFLATED, -MAX_WBITS, 8, Z_DEFAULT_STRATEGY);
  std::string packed(content.size() + 64, '\0');
  stream.next_in = reinterpret_cast<Bytef*>(content.data());
  stream.avail_in = static_cast<uInt>(content.size());
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = static_cast<uInt>(packed.size());
  deflate(&stream, Z_FULL_FLUSH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

// A deflate stream of `start` and then `size` bytes of `filler`, about a thousandth as long.
std::string bomb(const std::string& start, const std::string& filler, uint64_t size) {
  const std::string block = deflate_blocks(repeated(filler, mebibyte / filler.size()));
  return deflate_blocks(start) + repeated(block, size / mebibyte) + deflated("");
}

// Its checksum is wrong, but no reader should get that far.
std::string gzip_bomb(const std::string& start, const std::string& filler, uint64_t size) {
  return gzipped("").substr(0, 10) + bomb(start, filler, size) + little_endian(0, 4) +
         little_endian(start.size() + size, 4);
}

std::string zip_bomb(const std::string& start, uint64_t size, int members = 1) {
  const std::vector<std::pair<std::string, std::string>> all(members, {"a.npy", bomb(start, bytes({0}), size)});
  return zip(all, {.deflate = true, .zip64 = true, .false_size = start.size() + size, .is_packed = true});
}

std::string npy_header(uint64_t size) { return npy("|u1", "(" + std::to_string(size) + ",)", ""); }

TEST(Limits, OfASafetensorsHeader) {
  expect_refused(little_endian(uint64_t{1} << 40, 8) + "{}", {"1099511627776", "the limit is 100000000"});
  expect_refused(gzip_bomb(little_endian(100'000'001, 8) + "{", " ", gibibyte), {"the limit is 100000000"});
  expect_refused(little_endian(100'000'000, 8) + "{}", {"cut short", "the header"});
  expect_refused(safetensors(R"({"t":{"note":)" + std::string(1'000'000, '[')), {"16 levels"});
  expect_refused(safetensors(R"({"t":{"shape":[)" + repeated("0,", 4'000'000)), {"4000000 values"});
  expect_refused(safetensors("{" + json_entry("t", "U8", "[1099511627776]", 0, size_t{1} << 40) + "}"), {"cut short"});
}

TEST(Limits, OfANumpyHeader) {
  expect_refused("\x93NUMPY" + bytes({2, 0}) + little_endian(mebibyte + 1, 4), {"the limit is 1048576"});
  expect_refused(npy_with("{'shape': " + std::string(60'000, '('), ""), {"expected a size"});
}

TEST(Limits, OfAZipDirectory) {
  // One member, whose entry stands `times` over in a directory that claims to have `count`.
  const auto archive = [](size_t times, uint64_t count) {
    std::string all = zip({{"a.npy", npy_header(0)}}, {.zip64 = true});
    const size_t start = all.find("PK\1\2"), end = all.find("PK\6\6"), size = (end - start) * times;
    all.replace(end + 24, 24, repeated(little_endian(count, 8), 2) + little_endian(size, 8));
    all.replace(all.find("PK\6\7") + 8, 8, little_endian(start + size, 8));
    return all.replace(start, end - start, repeated(all.substr(start, end - start), times));
  };
  expect_refused(archive(1, uint64_t{1} << 40), {"damaged"});
  const Folder folder;
  const std::string path = folder.file(archive(1'000'001, 1'000'001));
  EXPECT_TRUE(fails_with([&] { io::load(path); }, {"1000000 members"}));
}

TEST(Limits, OfGzippedArrays) {
  const std::string zero = bytes({0});
  expect_refused(gzip_bomb(idx(0x08, {17, gibibyte}, ""), zero, 17 * gibibyte), {"16 GiB"});
  expect_refused(gzip_bomb(npy_header(17 * gibibyte), zero, 17 * gibibyte), {"16 GiB"});
  expect_refused(gzip_bomb(idx(0x08, {10}, ""), zero, 17 * gibibyte), {"goes on past"});
  expect_refused(gzip_bomb("PK\3\4", zero, 17 * gibibyte), {"256 MiB", "256 times"});
}

TEST(Limits, OfDeflatedMembers) {
  expect_refused(zip_bomb(npy_header(17 * gibibyte), 17 * gibibyte), {"16 GiB"});
  expect_refused(zip_bomb(npy_header(gibibyte), gibibyte, 17), {"16 GiB"});
  expect_refused(zip_bomb(npy_header(10), 15 * gibibyte), {"goes on past"});
  expect_refused(zip_bomb("", 15 * gibibyte), {"not a NumPy array"});
}

TEST(Limits, OfATable) {
  expect_refused(std::string(16 * mebibyte + 1, '1'), {"line 1", "16 MiB"});
  expect_refused("a,b\n1,2\n3,\"" + repeated(std::string(1023, 'x') + '\n', 17 << 10), {"line 3", "a row's size"});
  expect_refused(std::string(250'000, ',') + "1\n", {"line 1", "250000 columns"});
  for (const char* filler : {"1\n", "\n"}) expect_refused(gzip_bomb("x\n", filler, 4 * gibibyte), {"256 times"});
}

TEST(Limits, WhatIsWithinThemButPastTheMemoryIsAnErrorToo) {
  if (is_sanitized()) GTEST_SKIP() << "a sanitizer allows no cap on memory";
  const Folder folder;
  const std::string long_name = gzip_bomb(little_endian(95 * mebibyte, 8) + "{\"", "n", 95 * mebibyte);
  for (const std::string& content : {zip_bomb(npy_header(8 * gibibyte), 8 * gibibyte),
                                     gzip_bomb(npy_header(8 * gibibyte), "a", 8 * gibibyte), long_name}) {
    const std::string path = folder.file(content);
    expect_in_child([&] {
      cap_memory_and_time();
      return fails_with([&] { io::load(path); }, {path, "out of memory"});
    });
  }
}

// Each "x" could search all the suffixes that are taken.
TEST(Limits, ManyRepeatedNamesTakeNoLongerThanOthers) {
  constexpr int count = 20'000;
  std::string header = "x";
  for (int i = 1; i < count; ++i) header += ",x,x." + std::to_string(i);
  const Folder folder;
  const std::string path = folder.file(header);
  expect_in_child([&] {
    cap_memory_and_time();
    const io::Table table = io::load_table(path, {.separator = ',', .header = true});
    const std::string& last = table.columns[2 * count - 3].name;
    return ::testing::AssertionResult(last == "x." + std::to_string(2 * count - 2)) << last;
  });
}

}  // namespace
}  // namespace kiln::test
