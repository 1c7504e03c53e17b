#pragma once

#include <sys/resource.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "support/support.h"

namespace kiln::test {

/// A temporary folder, removed with all that it holds.
class Folder {
 public:
  explicit Folder(const std::string& parent) : path_(parent + "kiln-XXXXXX") {
    EXPECT_NE(mkdtemp(path_.data()), nullptr);
  }
  Folder() : Folder(::testing::TempDir()) {}
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }
  std::ptrdiff_t entry_count() const { return std::distance(std::filesystem::directory_iterator(path_), {}); }

  /// The path of a file with this content.
  std::string file(const std::string& content, const std::string& name = "sample") const {
    std::filesystem::remove(*this / name);
    std::ofstream(*this / name, std::ios::binary) << content;
    return *this / name;
  }

 private:
  std::string path_;
};

inline std::string content_of(const std::string& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

inline std::string bytes(std::initializer_list<uint8_t> values) { return {values.begin(), values.end()}; }

inline std::string little_endian(uint64_t value, int size) {
  std::string out;
  for (int i = 0; i < size; ++i) out.push_back(static_cast<char>(value >> (8 * i)));
  return out;
}

inline uint32_t crc_of(const std::string& content) {
  uint32_t crc = ~0U;
  for (const char byte : content) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1U) * 0xEDB88320U);
  }
  return ~crc;
}

/// A deflate stream that holds up to 65535 bytes in a stored block (RFC 1951).
inline std::string deflated(const std::string& content) {
  return bytes({1}) + little_endian(content.size(), 2) + little_endian(~content.size(), 2) + content;
}

/// One gzip member of up to 65535 bytes (RFC 1952).
inline std::string gzipped(const std::string& content) {
  return bytes({0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3}) + deflated(content) + little_endian(crc_of(content), 4) +
         little_endian(content.size(), 4);
}

/// Whether loading this content fails with a message that names the file and holds each of `mentions`.
inline ::testing::AssertionResult is_refused(const std::string& content,
                                             std::initializer_list<std::string_view> mentions = {}) {
  const Folder folder;
  const std::string path = folder.file(content);
  const auto load = [&] { io::load(path); };
  const ::testing::AssertionResult names_file = fails_with(load, {"io::load", path});
  return names_file ? fails_with(load, mentions) : names_file;
}

/// A write past this size raises SIGXFSZ, and fails if the process survives that.
inline rlim_t limit_file_size(rlim_t size) {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlim_t previous = std::exchange(limit.rlim_cur, size);
  setrlimit(RLIMIT_FSIZE, &limit);
  return previous;
}

/// Runs a check in a copy of this process, where it may set limits that cannot be lifted.
inline void expect_in_child(const std::function<::testing::AssertionResult()>& check) {
  GTEST_FLAG_SET(death_test_style, "fast");  // a plain fork, which shares the test's folders
  const auto run = [&] {
    const ::testing::AssertionResult result = check();
    std::fputs(result.message(), stderr);
    std::_Exit(result ? 0 : 1);
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), "");
}

inline StateDict loaded(const std::string& content) { return io::load(Folder().file(content)); }

}  // namespace kiln::test
