// The formats of arrays. An input is a file. No mutation keeps a checksum right, so each is also packed afterwards.
#include <optional>

#include "target.h"

namespace kiln::test::fuzz {
namespace {

using namespace std::string_view_literals;

constexpr size_t most_packed_bytes = 65535;

std::optional<StateDict> arrays_in(const std::string& content) {
  const std::string path = scratch().file(content);
  std::optional<StateDict> arrays;
  accepts(path, [&] { arrays = io::load(path); });
  return arrays;
}

void check_same_outcome(const std::optional<StateDict>& packed, const std::optional<StateDict>& plain) {
  check(packed.has_value() == plain.has_value(), "packing a file does not change whether it loads");
  if (plain) check_same(*packed, *plain);
}

void check_round_trip(const StateDict& arrays, const std::string& name, const io::Metadata& metadata = {}) {
  if (arrays.contains("__metadata__")) return;  // which safetensors reserves
  const std::string path = scratch() / name;
  io::save(path, arrays, {.metadata = metadata});
  check_same(io::load(path), arrays);
  check(io::load_metadata(path) == metadata, "the metadata comes back");
}

// What the input holds, gzipped or not.
std::optional<StateDict> load_both_ways(const std::string& input) {
  std::optional<StateDict> arrays = arrays_in(input);
  if (input.size() <= most_packed_bytes && !input.starts_with("\x1f\x8b"))
    check_same_outcome(arrays_in(gzipped(input)), arrays);
  return arrays;
}

StateDict one_of_each_dtype() {
  StateDict arrays{{"scalar", full({}, 1.5)}, {"\u00E9mpty", zeros({2, 0})}};
  for (const DType dtype : {DType::f64, DType::f16, DType::i64, DType::i32, DType::u8, DType::boolean})
    arrays[std::to_string(arrays.size())] = arange(6).view({2, 3}).to(dtype);
  return arrays;
}

std::string saved(const StateDict& arrays, const std::string& name, const io::Metadata& metadata = {}) {
  io::save(scratch() / name, arrays, {.metadata = metadata});
  return content_of(scratch() / name);
}

Texts safetensors_seeds() {
  Texts seeds{saved(one_of_each_dtype(), "seed", {{"format", "pt"}, {"note", "a\n\"b\""}}),
              safetensors(R"({"t":{"dtype":"U8","x":[{"y":null},-1.5],"shape":[0],"data_offsets":[0,0]}})")};
  for (const char* dtype : {"I8", "F8_E4M3", "F8_E5M2FNUZ", "F8_E8M0"})
    seeds.push_back(safetensors("{" + json_entry("t", dtype, "[2,2]", 0, 4) + "}", "\x01\x7f\x80\xff"));
  seeds.push_back(safetensors("{" + json_entry("t", "U64", "[]", 0, 8) + "}", "12345678"));
  return seeds;
}

bool run_safetensors(const std::string& input) {
  const std::string path = scratch().file(input);
  io::Metadata metadata;
  const bool has_metadata = accepts(path, [&] { metadata = io::load_metadata(path); });
  const std::optional<StateDict> arrays = load_both_ways(input);
  if (!arrays) return false;
  check(has_metadata, "the metadata of a file that loads can be read");
  check_round_trip(*arrays, "copy.safetensors", metadata);
  return true;
}

Texts npy_seeds() {
  Texts seeds{npy(">i2", "(2, 1, 3)", "abcdefghijkl", true), npy("<u8", "()", "12345678"),
              npy_with(R"({"shape":(2L,),"fortran_order":False,"descr":"float16"})", "abcd", 3)};
  for (const auto& named : one_of_each_dtype()) seeds.push_back(saved({named}, "seed.npy"));
  return seeds;
}

bool run_npy(const std::string& input) {
  const std::optional<StateDict> arrays = load_both_ways(input);
  if (input.size() > most_packed_bytes) return arrays.has_value();
  const std::optional<StateDict> member = arrays_in(zip({{"data.npy", input}}, {.deflate = true}));
  if (member) {
    check_same_outcome(member, arrays);
    check_round_trip(*member, "copy.npy");
  }
  return member.has_value();
}

Texts npz_seeds() {
  const std::string array = npy("|u1", "(2,)", "ab");
  Texts seeds{saved({{"a", ones({2})}, {"b/c", arange(3)}}, "seed.npz"), zip({})};
  for (const ZipForm form : {ZipForm{}, {.deflate = true}, {.zip64 = true}, {.deflate = true, .zip64 = true}})
    seeds.push_back(zip({{"a/", ""}, {"a/b.npy", array}, {"c", array}}, form));
  return seeds;
}

bool run_npz(const std::string& input) {
  const std::optional<StateDict> arrays = load_both_ways(input);
  if (arrays && input.starts_with("PK\3\4")) check_round_trip(*arrays, "copy.npz");
  return arrays.has_value();
}

Texts idx_seeds() {
  const std::string images = idx(0x08, {2, 2, 3}, "abcdefghijkl");
  return {images,
          gzipped(images),
          gzipped(images.substr(0, 7)) + gzipped(images.substr(7)),
          idx(0x09, {0, 5}, ""),
          idx(0x0B, {2}, "abcd"),
          idx(0x0C, {1}, "abcd"),
          idx(0x0D, {}, "abcd"),
          gzipped(idx(0x0E, {1, 1}, "abcdefgh"))};
}

bool run_idx(const std::string& input) {
  const std::optional<StateDict> arrays = load_both_ways(input);
  if (arrays) check_round_trip(*arrays, "copy");
  return arrays.has_value();
}

}  // namespace

constinit const Target safetensors_target{
    "safetensors", safetensors_seeds,
    R"("dtype": "shape": "data_offsets": "__metadata__": "BF16" "BOOL" "U16" "U32" "I16" "F8_E5M2" "F8_E4M3FNUZ" )"
    R"([] {} null \u0000 \ud83d 4294967296 18446744073709551615)",
    run_safetensors};

constinit const Target npy_target{
    "npy", npy_seeds,
    "'descr': 'fortran_order': 'shape': True False '<f8' '>u4' '|b1' '<c8' 'uint8' (0, 1, 576460752303423488 L",
    run_npy};

constinit const Target npz_target{
    "npz", npz_seeds,
    "PK\1\2 PK\3\4 PK\5\6 PK\6\6 PK\6\7 .npy .csv /data.pkl __MACOSX/ \xff\xff \xff\xff\xff\xff \1\0\x18\0"sv, run_npz};

constinit const Target idx_target{"idx", idx_seeds, "\x1f\x8b\x08 \0\0\0\0 \0\0\0\1 \xff\xff\xff\xff \0\1\0\0"sv,
                                  run_idx};

}  // namespace kiln::test::fuzz
