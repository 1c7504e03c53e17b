#include "formats.h"

namespace kiln::test {
namespace {

std::string sample() { return npy("|u1", "(2, 3)", bytes({1, 2, 3, 4, 5, 6})); }
Tensor sample_values() { return tensor<uint8_t>({1, 2, 3, 4, 5, 6}, {2, 3}); }

TEST(Npy, ReadsEveryTypeInEitherByteOrder) {
  const std::vector<std::tuple<std::string, uint64_t, Tensor>> cases{
      {"f8", 0x4004000000000000, tensor<double>({2.5})},
      {"f4", 0xBFC00000, tensor<float>({-1.5F})},
      {"f2", 0x3E00, tensor<float>({1.5F}).to(DType::f16)},
      {"i8", ~1ULL, tensor<int64_t>({-2})},
      {"i4", ~2ULL, tensor<int32_t>({-3})},
      {"i2", 0x8001, tensor<int32_t>({-32767})},
      {"i1", 0x80, tensor<int32_t>({-128})},
      {"u8", INT64_MAX, tensor<int64_t>({INT64_MAX})},
      {"u4", 0xFFFFFFFE, tensor<int64_t>({4294967294})},
      {"u2", 0xFFFE, tensor<int32_t>({65534})},
      {"u1", 200, tensor<uint8_t>({200})},
      {"b1", 7, ones({1}, {.dtype = DType::boolean})}};
  for (const auto& [code, bits, wanted] : cases) {
    const std::string data = little_endian(bits, code[1] - '0');
    EXPECT_TRUE(has_same_bits(array_in(npy("<" + code, "(1,)", data)), wanted)) << code;
    EXPECT_TRUE(has_same_bits(array_in(npy(">" + code, "(1,)", {data.rbegin(), data.rend()})), wanted)) << code;
  }
}

TEST(Npy, ReadsEveryVersionAndSpelling) {
  const std::string header = "{\"shape\":(2L,3L,),\n \"fortran_order\":False,\"descr\":\"u1\"}";
  for (const uint8_t version : {1, 2, 3}) {
    EXPECT_TRUE(has_same_bits(array_in(npy_with(header, bytes({1, 2, 3, 4, 5, 6}), version)), sample_values()));
  }
  for (const char* descr : {"<f", "float32", "=f4"})
    EXPECT_TRUE(has_same_bits(array_in(npy(descr, "(1,)", little_endian(0xBFC00000, 4))), tensor<float>({-1.5F})));
  EXPECT_TRUE(has_same_bits(array_in(npy("?", "(1,)", bytes({1}))), tensor<bool>({true})));
  EXPECT_TRUE(has_same_bits(loaded(gzipped(sample())).at("data"), sample_values()));
}

TEST(Npy, ReadsFortranOrderScalarsAndEmptyArrays) {
  const Tensor fortran = array_in(npy("|u1", "(2, 3)", bytes({1, 4, 2, 5, 3, 6}), true));
  EXPECT_TRUE(has_same_bits(fortran, sample_values()));
  EXPECT_TRUE(fortran.is_contiguous());
  EXPECT_TRUE(has_same_bits(array_in(npy("|u1", "()", bytes({9}), true)), tensor<uint8_t>({9}, {})));
  EXPECT_EQ(array_in(npy("<f4", "(0, 5)", "", true)).shape(), Shape({0, 5}));
}

TEST(Npy, RefusesOtherTypesByName) {
  const std::map<std::string, std::string> names{{"<c8", "complex"},    {"<U3", "strings"},       {"|S1", "strings"},
                                                 {"|O", "objects"},     {"<M8[ns]", "datetimes"}, {"<m8", "timedeltas"},
                                                 {"<f16", "long doub"}, {"|V2", "bfloat16"}};
  for (const auto& [descr, name] : names) EXPECT_TRUE(is_refused(npy(descr, "(0,)", ""), {name, descr}));
  EXPECT_TRUE(is_refused(npy_with("{'descr': [('a', '<f4')], 'shape': ()}", ""), {"structured"}));
  EXPECT_TRUE(is_refused(npy("<u8", "(1,)", little_endian(~0ULL, 8)), {"18446744073709551615"}));
}

TEST(Npy, RefusesABadHeader) {
  EXPECT_TRUE(is_refused(npy("<f4", "(-1,)", ""), {"expected a size"}));
  EXPECT_TRUE(is_refused(npy("<f4", "(1, 1, 1, 1, 1, 1, 1, 1, 1)", "abcd"), {"9 dimensions"}));
  EXPECT_TRUE(is_refused(npy_with("{'descr': '<f4', 'shape': ()}", "abcd"), {"lacks"}));
  EXPECT_TRUE(is_refused(npy_with("{'shape': (), 'shape': ()}", ""), {"repeated key"}));
  EXPECT_TRUE(is_refused(npy_with("{}", "", 4), {"version is 4.0"}));
  EXPECT_TRUE(is_refused(npy_with("{\xff\n}", ""), {"at \"\uFFFD\\n}\""}));
  EXPECT_TRUE(is_refused(sample() + sample(), {"goes on past"}));
}

TEST(Npz, ReadsEveryForm) {
  for (const ZipForm form : {ZipForm{}, {.deflate = true}, {.zip64 = true}, {.deflate = true, .zip64 = true}}) {
    const std::string archive =
        zip({{"a/", ""}, {"a/b c.npy", sample()}, {".npy", sample()}, {"bare", sample()}}, form);
    for (const StateDict& arrays : {loaded(archive), loaded(gzipped(archive))}) {
      EXPECT_EQ(arrays.size(), 3U);
      for (const char* name : {"a/b c", "", "bare"}) EXPECT_TRUE(has_same_bits(arrays.at(name), sample_values()));
    }
  }
  EXPECT_TRUE(loaded(zip({})).empty());
}

TEST(Npz, ReadsWhatStrictReadersRefuse) {
  std::string archive = zip({{"a.npy", sample()}}, {.deflate = true});
  EXPECT_TRUE(has_same_bits(loaded(archive + "padding").at("a"), sample_values()));
  // As macOS writes a member's header: the sizes are to follow the data, yet the packed one is given.
  archive[6] = 8;
  archive.replace(14, 4, 4, '\0').replace(22, 4, 4, '\0');
  EXPECT_TRUE(has_same_bits(loaded(archive).at("a"), sample_values()));
}

TEST(Npz, DataIsNotTakenForTheDirectory) {
  const std::string data = zip({}), archive = zip({{"a.npy", npy("|u1", "(22,)", data)}});
  EXPECT_EQ(loaded(archive).at("a").numel(), 22);
  EXPECT_TRUE(is_refused(archive.substr(0, archive.find(data) + data.size()), {"cut short"}));
}

TEST(Npz, EqualTensorsGiveEqualFilesAndNoneAnEmptyArchive) {
  const Folder folder;
  io::save(folder / "none.npz", {});
  EXPECT_EQ(content_of(folder / "none.npz"), zip({}));
  io::save(folder / "a.npz", {{"a", sample_values()}});
  EXPECT_EQ(content_of(folder / "a.npz").substr(8, 6), bytes({0, 0, 0, 0, 0x21, 0}));  // stored, at the start of 1980
}

TEST(Npz, SaysWhatAnotherArchiveIs) {
  EXPECT_TRUE(is_refused(zip({{"model/archive_format", "pt2"}}), {"torch.export"}));
  EXPECT_TRUE(is_refused(zip({{"xl/workbook.xml", "x"}}), {"Excel"}));
  EXPECT_TRUE(is_refused(zip({{"notes", "some long text"}}), {"member \"notes\"", "not a NumPy array"}));
  EXPECT_TRUE(is_refused(zip({{"a.npy", sample()}, {"a", sample()}}), {"two arrays called \"a\""}));
  EXPECT_TRUE(is_refused(zip({{"\x94.npy", sample()}}), {"not valid UTF-8"}));
  EXPECT_TRUE(loaded(zip({{"xl/workbook.npy", sample()}})).contains("xl/workbook"));
}

TEST(Numpy, RefusesFalseSizesBeforeAllocating) {
  const std::string boast = npy("<f8", "(100000, 100000)", "abc");
  reset_peak_memory(Device::cpu());
  EXPECT_TRUE(is_refused(boast, {"cut short", "80000000000"}));
  EXPECT_TRUE(is_refused(zip({{"a.npy", boast}}), {"member \"a.npy\"", "cut short"}));
  for (const bool deflate : {false, true}) {
    EXPECT_TRUE(is_refused(zip({{"a.npy", boast}}, {deflate, true, boast.size() + 79999999997}), {"cannot hold"}));
  }
  EXPECT_EQ(memory_stats(Device::cpu()).peak_allocated_bytes, memory_stats(Device::cpu()).allocated_bytes);
}

TEST(Numpy, RefusesAFileCutAnywhere) {
  for (const std::string& whole : {sample(), zip({{"a.npy", sample()}}, {.deflate = true})}) {
    for (size_t size = 0; size < whole.size(); ++size) EXPECT_TRUE(is_refused(whole.substr(0, size))) << size;
  }
}

TEST(Npz, AChangedByteIsNoticedOrHarmless) {
  const Folder folder;
  const std::string whole = zip({{"a.npy", sample()}, {"b.npy", sample()}}, {.deflate = true});
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string changed = whole;
    changed[i] ^= 3;
    const std::string path = folder.file(changed);
    if (fails_with([&] { io::load(path); }, {path})) continue;
    for (const char* name : {"a", "b"}) EXPECT_TRUE(has_same_bits(io::load(path).at(name), sample_values())) << i;
  }
}

KILN_DEVICE_SUITE(NumpySave);

TEST_P(NumpySave, KeepsEveryDtypeShapeAndName) {
  const Folder folder;
  for (const DType dtype :
       {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::u8, DType::boolean}) {
    const StateDict tensors{{"gr\u00F6\u00DFe/x.npy", scattered(floats({0, 1, 2, 3, 4, 5}, {2, 3}, dtype))},
                            {"", floats({1}, {}, dtype)},
                            {"empty", zeros({0, 3}, on_device(dtype))}};
    io::save(folder / "all.NPZ", tensors);
    EXPECT_TRUE(content_of(folder / "all.NPZ").starts_with("PK"));
    for (const auto& [name, saved] : tensors) {
      const Tensor wanted = saved.to(Device::cpu()).to(dtype == DType::bf16 ? DType::f32 : dtype);
      io::save_tensor(folder / "one.npy", saved);
      EXPECT_TRUE(has_same_bits(io::load_tensor(folder / "one.npy"), wanted)) << name;
      EXPECT_TRUE(has_same_bits(io::load(folder / "all.NPZ").at(name), wanted)) << name;
    }
  }
}

TEST(Numpy, WritesTheHeaderThatTheFormatAsksFor) {
  const Folder folder;
  io::save_tensor(folder / "a.npy", tensor<uint8_t>({7, 8}));
  std::string header = "{'descr': '|u1', 'fortran_order': False, 'shape': (2,), }";
  header.resize(117, ' ');
  EXPECT_EQ(content_of(folder / "a.npy"), npy_with(header + "\n", bytes({7, 8})));
}

TEST(Numpy, ASaveThatFailsLeavesTheOldFile) {
  const Folder folder;
  for (const std::string& path : {folder / "a.npy", folder / "a.npz"}) {
    io::save_tensor(path, sample_values());
    EXPECT_TRUE(fails_with([&] { io::save_tensor(path, ones({1}), {.metadata = {{"a", "b"}}}); }, {"metadata"}));
    EXPECT_TRUE(has_same_bits(io::load_tensor(path), sample_values()));
  }
  EXPECT_TRUE(fails_with([&] { io::save(folder / "a.npy", {{"a", ones({1})}, {"b", ones({1})}}); }, {"not 2"}));
  EXPECT_TRUE(fails_with([&] { io::save(folder / "a.npz", {{"\xff", ones({1})}}); }, {"UTF-8"}));
  EXPECT_EQ(folder.entry_count(), 2);
}

}  // namespace
}  // namespace kiln::test
