#include <sys/stat.h>

#include "formats.h"

namespace kiln::test {
namespace {

std::string sample() { return idx(0x08, {2, 3}, bytes({1, 2, 3, 4, 5, 255})); }
Tensor sample_values() { return tensor<uint8_t>({1, 2, 3, 4, 5, 255}, {2, 3}); }

TEST(Idx, ReadsEveryType) {
  EXPECT_TRUE(has_same_bits(array_in(sample()), sample_values()));
  EXPECT_TRUE(has_same_bits(array_in(idx(0x09, {2}, bytes({0x80, 0x7f}))), tensor<int32_t>({-128, 127})));
  EXPECT_TRUE(has_same_bits(array_in(idx(0x0B, {2}, bytes({0xff, 0xfe, 1, 2}))), tensor<int32_t>({-2, 258})));
  EXPECT_TRUE(has_same_bits(array_in(idx(0x0C, {1}, bytes({1, 2, 3, 4}))), tensor<int32_t>({0x01020304})));
  EXPECT_TRUE(has_same_bits(array_in(idx(0x0D, {1}, bytes({0xbf, 0xc0, 0, 0}))), tensor<float>({-1.5F})));
  EXPECT_TRUE(has_same_bits(array_in(idx(0x0E, {1}, bytes({0x40, 4, 0, 0, 0, 0, 0, 0}))), tensor<double>({2.5})));
}

TEST(Idx, WidensMoreElementsThanOneChunk) {
  std::string data;
  std::vector<int32_t> wanted;
  for (int i = 0; i < 150000; ++i) {
    wanted.push_back(i % 60001 - 30000);
    data += little_endian(__builtin_bswap16(static_cast<uint16_t>(wanted.back())), 2);
  }
  EXPECT_EQ(array_in(idx(0x0B, {150000}, data)).to_vector<int32_t>(), wanted);
}

TEST(Idx, ReadsScalarsAndEmptyArrays) {
  EXPECT_TRUE(has_same_bits(array_in(idx(0x08, {}, bytes({9}))), tensor<uint8_t>({9}, {})));
  EXPECT_EQ(array_in(idx(0x0D, {0, 28, 28}, "")).shape(), Shape({0, 28, 28}));
  EXPECT_EQ(array_in(gzipped(idx(0x09, {0}, ""))).shape(), Shape({0}));
}

TEST(Idx, ItsDataMayStartAsASafetensorsHeaderDoes) {
  EXPECT_EQ(array_in(idx(0x08, {65536}, std::string(65536, '{'))).shape(), Shape({65536}));
}

TEST(Idx, HasOneUnnamedArrayAndNoMetadata) {
  EXPECT_TRUE(has_same_bits(loaded(sample()).at("data"), sample_values()));
  EXPECT_TRUE(io::load_metadata(Folder().file(sample())).empty());
}

TEST(Idx, RefusesSizesThatTheFileDoesNotHoldBeforeAllocating) {
  const std::string boast = idx(0x08, {60000, 280, 280}, "abc");
  reset_peak_memory(Device::cpu());
  EXPECT_TRUE(is_refused(boast, {"cut short", "4704000000", "only 3"}));
  EXPECT_TRUE(is_refused(gzipped(boast), {"cut short", "4704000000", "only 3"}));
  EXPECT_TRUE(is_refused(gzipped(idx(0x08, {1U << 20, 1U << 20}, "")), {"16 GiB"}));
  EXPECT_TRUE(is_refused(idx(0x0E, {~0U, ~0U, ~0U}, ""), {"impossibly large"}));
  EXPECT_EQ(memory_stats(Device::cpu()).peak_allocated_bytes, memory_stats(Device::cpu()).allocated_bytes);
  EXPECT_TRUE(is_refused(idx(0x08, std::vector<uint32_t>(9, 1), "a"), {"9 dimensions"}));
  EXPECT_TRUE(is_refused(sample() + "x", {"goes on past"}));
  EXPECT_TRUE(is_refused(gzipped(sample() + "x"), {"goes on past"}));
}

TEST(Gzip, IsFoundFromTheContentNotTheName) {
  const Folder folder;
  EXPECT_TRUE(has_same_bits(io::load_tensor(folder.file(gzipped(sample()), "packed")), sample_values()));
  EXPECT_TRUE(has_same_bits(io::load_tensor(folder.file(sample(), "plain.gz")), sample_values()));
}

TEST(Gzip, JoinsMembersAndSkipsPadding) {
  const std::string whole = sample();
  for (size_t cut = 0; cut <= whole.size(); ++cut) {
    EXPECT_TRUE(has_same_bits(array_in(gzipped(whole.substr(0, cut)) + gzipped(whole.substr(cut))), sample_values()));
  }
  EXPECT_TRUE(has_same_bits(array_in(gzipped(whole) + std::string(100, '\0')), sample_values()));
  EXPECT_TRUE(is_refused(gzipped(whole) + gzipped(whole), {"goes on past"}));
}

TEST(Gzip, NoticesAChangedByte) {
  std::string packed = gzipped(sample());
  packed[packed.size() - 9] ^= 1;
  EXPECT_TRUE(is_refused(packed, {"damaged"}));
}

TEST(Load, RefusesAFileCutAnywhere) {
  for (const std::string& whole : {sample(), gzipped(sample())}) {
    for (size_t size = 0; size < whole.size(); ++size) EXPECT_TRUE(is_refused(whole.substr(0, size))) << size;
  }
}

TEST(Load, SaysWhatItWasGivenInstead) {
  EXPECT_TRUE(is_refused("", {"empty"}));
  EXPECT_TRUE(is_refused("\x01\x02", {"no format", "safetensors, IDX, .npy, torch.save", ".npz", "CSV"}));
  EXPECT_TRUE(is_refused("some text", {"no column of numbers"}));
  EXPECT_TRUE(is_refused("{\"a\": 1, \"b\": 2}", {"JSON"}));
  EXPECT_TRUE(is_refused("<!DOCTYPE html>", {"web page"}));
  EXPECT_TRUE(is_refused("version https://git-lfs.github.com/spec/v1\n", {"Git LFS"}));
  EXPECT_TRUE(is_refused(gzipped(gzipped(sample())), {"gzipped twice"}));

  const Folder folder;
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(fails_with([&] { io::load_tensor(folder / "absent"); }, {folder / "absent", "No such file"}));
  EXPECT_TRUE(fails_with([&] { io::load(folder / "."); }, {"a folder"}));
  EXPECT_TRUE(fails_with([&] { io::load(folder / "pipe"); }, {"a pipe"}));
}

}  // namespace
}  // namespace kiln::test
