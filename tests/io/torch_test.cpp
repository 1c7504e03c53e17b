// What PyTorch cannot be made to write today: old forms, damage and files past the limits.
#include "pickles.h"

namespace kiln::test::pickled {
namespace {

const std::string six_bytes = bytes({0, 1, 2, 3, 4, 5});

std::string of_six(int64_t offset, const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) {
  return view(storage("ByteStorage", 6), offset, sizes, strides);
}

std::string times(int count, const std::string& part) {
  std::string all;
  for (int i = 0; i < count; ++i) all += part;
  return all;
}

TEST(TorchFile, ReadsZip64DeflatedGzippedAndBigEndian) {
  const std::string shorts = view(storage("ShortStorage", 3), 0, {3}, {1});
  const std::vector<int> little{0x100, 0x302, 0x504}, big{0x001, 0x203, 0x405};
  EXPECT_EQ(array_in(archive(shorts, six_bytes, {.deflate = true, .zip64 = true})).to_vector<int>(), little);
  EXPECT_EQ(array_in(gzipped(archive(shorts, six_bytes))).to_vector<int>(), little);
  EXPECT_EQ(array_in(gzipped(old_file(shorts, 3, six_bytes))).to_vector<int>(), little);
  EXPECT_EQ(array_in(archive(shorts, six_bytes, {}, "big")).to_vector<int>(), big);
}

TEST(TorchFile, ReadsWhatPython2AndTheFirstReleasesWrote) {
  const std::string part = storage("ByteStorage", 6, tuple(text("7") + whole(2) + whole(4)));
  const std::string data = call(global("torch._utils", "_rebuild_tensor"), part + "I1\n" + counts({2}) + counts({2}));
  const std::string parameter = global("torch.nn.parameter", "Parameter") + ")\x81" + tuple(data + "NN\x88\x89") + 'b';
  const std::string pairs = "]](U\x01w" + parameter + "ea";
  const StateDict tensors = loaded(old_file(call(global("collections", "OrderedDict"), pairs), 6, six_bytes));
  EXPECT_EQ(tensors.at("w").to_vector<int>(), (std::vector{3, 5}));
}

TEST(TorchFile, RefusesAViewThatLeavesItsStorage) {
  constexpr int64_t huge = int64_t{1} << 59;
  EXPECT_EQ(array_in(archive(of_six(1, {2, 1, 2}, {1, huge, 3}), six_bytes)).to_vector<int>(),
            (std::vector{1, 4, 2, 5}));
  for (const std::string& outside : {of_six(6, {}, {}), of_six(1, {2, 3}, {3, 1}), of_six(0, {33}, {huge})})
    EXPECT_TRUE(is_refused(archive(outside, six_bytes), {"tensor \"data\"", "past the 6 elements"}));
  EXPECT_TRUE(is_refused(archive(of_six(5, {2}, {-1}), six_bytes), {"stride"}));
  EXPECT_TRUE(is_refused(archive(of_six(0, {2}, {}), six_bytes), {"1 sizes but 0 strides"}));
  EXPECT_TRUE(is_refused(archive(of_six(0, {6}, {1}), "abc"), {"data/0", "3 bytes", "6"}));
  EXPECT_TRUE(is_refused(old_file(of_six(0, {6}, {1}), 5, six_bytes), {"5 elements", "6"}));
  const std::string boast = view(storage("DoubleStorage", huge / 4), 0, {huge / 4}, {1});
  EXPECT_TRUE(is_refused(archive(boast, six_bytes), {"6 bytes"}));
  EXPECT_TRUE(is_refused(old_file(boast, huge / 4, six_bytes), {"cut short"}));
}

TEST(TorchFile, RefusesWhatIsPastALimit) {
  const auto refuses = [](const std::string& value, std::string_view cause) {
    return fails_with([&] { loaded(old_file(value, 6, six_bytes)); }, {cause});
  };
  const auto doubled = [](const std::string& value, int count) { return value + times(count, "q\x01h\x01\x86"); };
  const std::string tensor = of_six(0, {6}, {1});
  EXPECT_EQ(loaded(archive(tensor + times(64, "\x85"), six_bytes)).size(), 1);
  EXPECT_TRUE(refuses(tensor + times(65, "\x85"), "64 levels"));
  EXPECT_TRUE(refuses("]q\x01h\x01" + std::string("a"), "holds itself"));
  EXPECT_TRUE(refuses(doubled(tensor, 50), "250000 tensors"));
  EXPECT_TRUE(refuses(doubled("N", 20) + times(3, "q\x01h\x01\x86"), "4000000 entries"));
  EXPECT_TRUE(refuses(doubled(text(std::string(1 << 16, 'x')), 20), "256 MiB of names and text"));
  EXPECT_TRUE(refuses(std::string(4'000'001, '('), "4000000 instructions"));
  EXPECT_TRUE(refuses("X\xff\xff\xff\xff", "100000000 bytes"));
  EXPECT_TRUE(refuses("Nr\xff\xff\xff\xff", "the number 4294967295"));
  EXPECT_TRUE(refuses(of_six(0, {1 << 20, 1 << 20}, {0, 0}), "expanded"));
}

TEST(TorchFile, NamesAnObjectWhereverItIs) {
  const std::string object = call(global("shapes", "Circle"), whole(3)), tensor = of_six(0, {6}, {1});
  const std::vector<std::string> values{object, object + '0' + tensor, dict(text("w") + tensor) + object + 'b',
                                        global("shapes", "Circle") + "(S'x'\ntR"};
  for (const std::string& value : values) EXPECT_TRUE(is_refused(archive(value, six_bytes), {"shapes.Circle"}));
}

}  // namespace
}  // namespace kiln::test::pickled
