#include <cmath>
#include <random>

#include "formats.h"

namespace kiln::test {
namespace {

std::string single(const std::string& dtype, const std::string& shape, const std::string& data) {
  return safetensors("{" + json_entry("t", dtype, shape, 0, data.size()) + "}", data);
}

Tensor values_of(const std::string& dtype, int count, const std::string& data) {
  return loaded(single(dtype, "[" + std::to_string(count) + "]", data)).at("t");
}

TEST(Safetensors, ReadsWhatOtherWritersProduce) {
  const std::string header = R"( {
    "b": {"data_offsets": [1, 5], "shape": [], "dtype": "F32", "note": [1, {"x": null}]},
    "__metadata__": {"format": "pt", "step": "12"},
    "none": {"dtype": "I64", "shape": [2, 0], "data_offsets": [1, 1]},
    "\u00e9\ud83d\ude00": {"shape": [1], "dtype": "U8", "data_offsets": [0, 1]}
  }    )";
  const std::string content = safetensors(header, bytes({7, 0, 0, 0xc0, 0x3f}));
  for (const std::string& form : {content, gzipped(content)}) {
    const StateDict tensors = loaded(form);
    EXPECT_EQ(tensors.size(), 3U);
    EXPECT_TRUE(has_same_bits(tensors.at("b"), tensor<float>({1.5F}, {})));
    EXPECT_TRUE(has_same_bits(tensors.at("é😀"), tensor<uint8_t>({7})));
    EXPECT_EQ(tensors.at("none").shape(), Shape({2, 0}));
    EXPECT_EQ(io::load_metadata(Folder().file(form)), (io::Metadata{{"format", "pt"}, {"step", "12"}}));
  }
  EXPECT_TRUE(io::load_metadata(Folder().file(safetensors(R"({"__metadata__":null})"))).empty());
}

TEST(Safetensors, AHeaderLengthMayLookLikeAnotherFormatsMagicNumber) {
  for (const size_t length : {0x8b1f, 0x088b1f, 0x080000}) {
    std::string header = "{" + json_entry("t", "U8", "[]", 0, 1) + "}";
    header.resize(length, ' ');
    EXPECT_EQ(loaded(safetensors(header, "a")).at("t").item<int32_t>(), 'a');
  }
}

TEST(Safetensors, WidensIntegersWithoutLoss) {
  const std::string ones(4, '\xff');
  EXPECT_TRUE(has_same_bits(values_of("I8", 2, bytes({0x80, 1})), tensor<int32_t>({-128, 1})));
  EXPECT_TRUE(has_same_bits(values_of("I16", 2, ones), tensor<int32_t>({-1, -1})));
  EXPECT_TRUE(has_same_bits(values_of("U16", 2, ones), tensor<int32_t>({65535, 65535})));
  EXPECT_TRUE(has_same_bits(values_of("U32", 1, ones), tensor<int64_t>({4294967295})));
  EXPECT_TRUE(has_same_bits(values_of("U64", 1, little_endian(INT64_MAX, 8)), tensor<int64_t>({INT64_MAX})));
  EXPECT_TRUE(has_same_bits(values_of("BOOL", 3, bytes({0, 1, 255})), tensor<bool>({false, true, true})));
  EXPECT_TRUE(is_refused(single("U64", "[1]", ones + ones), {"\"t\"", "U64", "18446744073709551615"}));
  EXPECT_TRUE(is_refused(single("C64", "[1]", ones + ones), {"\"t\"", "C64"}));
}

TEST(Safetensors, WidensEightBitFloatsWithoutLoss) {
  EXPECT_TRUE(has_values(values_of("F8_E4M3", 6, bytes({0, 0x01, 0x38, 0xc4, 0x7e, 0x7f})),
                         {0, std::ldexp(1, -9), 1, -3, 448, NAN}, 0));
  EXPECT_TRUE(has_values(values_of("F8_E5M2", 5, bytes({0x01, 0x3c, 0x7b, 0xfc, 0x7e})),
                         {std::ldexp(1, -16), 1, 57344, -INFINITY, NAN}, 0));
  EXPECT_TRUE(has_values(values_of("F8_E4M3FNUZ", 5, bytes({0, 0x01, 0x40, 0xff, 0x80})),
                         {0, std::ldexp(1, -10), 1, -240, NAN}, 0));
  EXPECT_TRUE(has_values(values_of("F8_E5M2FNUZ", 5, bytes({0, 0x01, 0x40, 0xff, 0x80})),
                         {0, std::ldexp(1, -17), 1, -57344, NAN}, 0));
  EXPECT_TRUE(has_values(values_of("F8_E8M0", 4, bytes({0, 127, 254, 255})),
                         {std::ldexp(1, -127), 1, std::ldexp(1, 127), NAN}, 0));
}

TEST(Safetensors, RefusesInconsistentEntries) {
  const auto pair = [](size_t begin, const char* second) {
    return safetensors(
        "{" + json_entry("a", "U8", "[2]", 0, 2) + "," + json_entry(second, "U8", "[2]", begin, begin + 2) + "}",
        "1234");
  };
  EXPECT_TRUE(is_refused(pair(1, "b"), {"\"b\"", "overlap"}));
  EXPECT_TRUE(is_refused(pair(3, "b"), {"\"b\"", "gap"}));
  EXPECT_TRUE(is_refused(pair(2, "a"), {"\"a\" twice"}));
  EXPECT_TRUE(is_refused(pair(2, "b") + "5", {"goes on past"}));
  EXPECT_TRUE(is_refused(single("F32", "[2, 3]", "1234"), {"F32 [2, 3] takes 24 bytes", "span 4"}));
  for (const char* shape : {"[-1]", "[1.5]", "[\"1\"]", "1", "[[1]]", "[99999999999999999999]"}) {
    EXPECT_TRUE(is_refused(single("U8", shape, "1"), {"\"shape\""})) << shape;
  }
  EXPECT_TRUE(is_refused(single("U8", "[0, 4294967296, 4294967296]", ""), {"impossibly large"}));
  EXPECT_TRUE(is_refused(safetensors(R"({"t":3})"), {"\"t\"", "dtype"}));
  EXPECT_TRUE(is_refused(safetensors("{" + json_entry("t", "U8", "[1]", 1, 0) + "}"), {"data_offsets"}));
  EXPECT_TRUE(is_refused(safetensors("{\"\xff\":1}"), {"UTF-8"}));
  EXPECT_TRUE(is_refused(safetensors(R"({"t":{"dtype":"U8","data_offsets":[0,0]}})"), {"\"t\"", "\"shape\""}));
  EXPECT_TRUE(is_refused(safetensors(R"({"t":{"shape":[],"shape":[]}})"), {"\"shape\" twice"}));
  EXPECT_TRUE(is_refused(safetensors(R"({"__metadata__":{"a":"","a":""}})"), {"\"a\" twice"}));
  EXPECT_TRUE(is_refused(safetensors(R"({"__metadata__":null,"__metadata__":{}})"), {"twice"}));
  EXPECT_TRUE(is_refused(safetensors(R"({"__metadata__":[]})"), {"must be a JSON object"}));
  EXPECT_TRUE(fails_with([] { io::load_metadata(Folder().file(safetensors(R"({"__metadata__":{"step":3}})"))); },
                         {"\"step\" must be text"}));
}

TEST(Safetensors, RefusesAFileCutAnywhere) {
  const std::string whole = safetensors(
      "{" + json_entry("a", "F32", "[1,2]", 0, 8) + "," + json_entry("b", "I8", "[3]", 8, 11) + "}", "0123456789a");
  for (size_t size = 0; size < whole.size(); ++size) EXPECT_TRUE(is_refused(whole.substr(0, size))) << size;
}

TEST(Safetensors, LoadTensorWantsExactlyOneArray) {
  const Folder folder;
  const std::string path = folder / "model";
  io::save(path, {{"only", ones({2})}});
  EXPECT_TRUE(has_values(io::load_tensor(path), {1, 1}));
  io::save(path, {{"bias", ones({2})}, {"weight", ones({2})}});
  EXPECT_TRUE(fails_with([&] { io::load_tensor(path); }, {path, "2 arrays", "bias", "io::load"}));
  io::save(path, {});
  EXPECT_TRUE(io::load(path).empty());
  EXPECT_TRUE(fails_with([&] { io::load_tensor(path); }, {"no array"}));
}

TEST(Safetensors, WritesAlignedDataAfterAPaddedHeader) {
  const Folder folder;
  io::save(folder / "model", {{"0", tensor<uint8_t>({7})}, {"1", tensor<float>({1.5F}, {})}},
           {.metadata = {{"n", "3"}}});
  const std::string header = R"({"0":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
                             R"("1":{"data_offsets":[0,4],"dtype":"F32","shape":[]},"__metadata__":{"n":"3"}})";
  const std::string padding(7 - (header.size() + 7) % 8, ' ');
  EXPECT_EQ(content_of(folder / "model"), safetensors(header + padding, bytes({0, 0, 0xc0, 0x3f, 7})));
}

KILN_DEVICE_SUITE(SafetensorsRoundTrip);

TEST_P(SafetensorsRoundTrip, KeepsAnyDtypeShapeAndStrides) {
  const Folder folder;
  std::mt19937 random(2);
  StateDict tensors{{"", floats({1}).expand({2, 3})}, {"a \"b\"\n\\ü", floats({1, 2}).requires_grad_()}};
  for (int i = 0; i < case_count(48, 2000); ++i) {
    Shape shape;
    for (auto rank = random() % 4; rank > 0; --rank) shape.push_back(static_cast<int64_t>(random() % 5));
    const Tensor values = randint(0, 200, shape, on_device(DType::i64)).to(static_cast<DType>(i % 8));
    tensors[std::to_string(i)] = random() % 2 == 0 ? values : scattered(values);
  }
  const io::Metadata metadata{{"config", R"({"depth": 2})"}, {"", "naïve"}};
  io::save(folder / "model.safetensors", tensors, {.metadata = metadata});
  const StateDict back = io::load(folder / "model.safetensors");
  ASSERT_EQ(back.size(), tensors.size());
  for (const auto& [name, saved] : tensors) EXPECT_TRUE(has_same_bits(back.at(name).to(device()), saved)) << name;
  EXPECT_EQ(io::load_metadata(folder / "model.safetensors"), metadata);
}

}  // namespace
}  // namespace kiln::test
