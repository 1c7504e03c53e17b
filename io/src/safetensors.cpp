// safetensors: the header's length in 8 bytes, a JSON header that gives each tensor's dtype, shape and byte range,
// then the tensors' bytes with no gap or overlap. Everything is little-endian and row-major.
#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "atomic_file.h"
#include "file_errors.h"
#include "format.h"
#include "safetensors_header.h"
#include "stored_array.h"
#include "text.h"

namespace kiln::detail {
namespace {

using Header = SafetensorsHeader;

// The upper byte of an f16.
Half from_e5m2(uint8_t bits) { return std::bit_cast<Half>(static_cast<uint16_t>(bits << 8)); }

// An 8-bit float that has no infinity, but for its NaN.
Half finite_value(uint8_t bits, int mantissa_bits, int bias) {
  const int exponent = (bits & 0x7F) >> mantissa_bits, mantissa = bits & ((1 << mantissa_bits) - 1);
  const int steps = exponent == 0 ? 2 * mantissa : mantissa + (1 << mantissa_bits);
  const float magnitude =
      static_cast<float>(steps) * std::bit_cast<float>((127 + exponent - bias - mantissa_bits) << 23);
  return Half(bits < 0x80 ? magnitude : -magnitude);
}

Half from_e4m3(uint8_t bits) { return (bits & 0x7F) == 0x7F ? Half(NAN) : finite_value(bits, 3, 7); }
// These two have their NaN in the place of a negative zero.
Half from_e4m3_fnuz(uint8_t bits) { return bits == 0x80 ? Half(NAN) : finite_value(bits, 3, 8); }
Half from_e5m2_fnuz(uint8_t bits) { return bits == 0x80 ? Half(NAN) : finite_value(bits, 2, 16); }
// Nothing but an exponent.
float from_e8m0(uint8_t bits) { return bits == 0xFF ? NAN : std::ldexp(1.0F, bits - 127); }

struct SafetensorsType {
  std::string_view name;
  StoredType stored;
};

// The first entry of each dtype is the one that is written.
constexpr std::array<SafetensorsType, 18> safetensors_types{{
    {"F64", stored_as_is(DType::f64)},
    {"F32", stored_as_is(DType::f32)},
    {"F16", stored_as_is(DType::f16)},
    {"BF16", stored_as_is(DType::bf16)},
    {"I64", stored_as_is(DType::i64)},
    {"I32", stored_as_is(DType::i32)},
    {"U8", stored_as_is(DType::u8)},
    {"BOOL", stored_converted<uint8_t, bool>()},
    {"I8", stored_converted<int8_t, int32_t>()},
    {"I16", stored_converted<int16_t, int32_t>()},
    {"U16", stored_converted<uint16_t, int32_t>()},
    {"U32", stored_converted<uint32_t, int64_t>()},
    {"U64", stored_converted<uint64_t, int64_t, from_u64>()},
    {"F8_E5M2", stored_converted<uint8_t, Half, from_e5m2>()},
    {"F8_E4M3", stored_converted<uint8_t, Half, from_e4m3>()},
    {"F8_E5M2FNUZ", stored_converted<uint8_t, Half, from_e5m2_fnuz>()},
    {"F8_E4M3FNUZ", stored_converted<uint8_t, Half, from_e4m3_fnuz>()},
    {"F8_E8M0", stored_converted<uint8_t, float, from_e8m0>()},
}};

const StoredType& type_named(const std::string& name) {
  const auto* found = std::ranges::find(safetensors_types, name, &SafetensorsType::name);
  if (found == safetensors_types.end()) fail("kiln has no dtype that holds ", excerpt(name));
  return found->stored;
}

// Reading

using NamedEntry = decltype(Header::tensors)::value_type;

// An IDX file's data may start with a brace too. Its first size is then not zero, and so spells a length past 4 GiB.
bool is_safetensors(std::string_view head) {
  const size_t first = head.find_first_not_of(" \t\r\n", sizeof(uint64_t));
  if (first == std::string_view::npos || head[first] != '{' || head[6] != 0 || head[7] != 0) return false;
  return (head[4] == 0 && head[5] == 0) || !idx_format.recognises(head);
}

Header read_safetensors_header(InputFile& file) {
  uint64_t length = 0;
  file.read(&length, sizeof(length), "the header's length");
  require(length <= Header::max_bytes, "the header claims ", length, " bytes, and the limit is ", Header::max_bytes);
  std::string text;
  while (text.size() < length) {  // grows only as bytes arrive, whatever the length claims
    const size_t done = text.size();
    text.resize(std::min<size_t>(length, 2 * done + 4096));
    file.read(text.data() + done, text.size() - done, "the header");
  }
  return Header::parse(text);
}

StoredArray array_of(const Header::Entry& entry) {
  const StoredArray array(type_named(entry.dtype), entry.shape);
  const uint64_t span = entry.data_offsets[1] - entry.data_offsets[0];
  require(span == array.bytes(), entry.dtype, ' ', array.shape(), " takes ", array.bytes(),
          " bytes, but its offsets span ", span);
  return array;
}

template <class Action>
auto on_tensor(const std::string& name, const Action& action) {
  return with_prefix(action, "tensor ", excerpt(name), ": ");
}

// Only the picked tensors need a dtype and a shape that kiln can hold.
std::vector<const NamedEntry*> entries_in_file_order(const Header& header, const std::set<std::string>& picked) {
  std::vector<const NamedEntry*> entries;
  entries.reserve(header.tensors.size());
  for (const NamedEntry& named : header.tensors) {
    on_tensor(named.first, [&] {
      const std::vector<uint64_t>& range = named.second.data_offsets;
      require(range.size() == 2 && range[0] <= range[1], "\"data_offsets\" must be a start and an end, in that order");
      if (picked.contains(named.first)) array_of(named.second);
    });
    entries.push_back(&named);
  }
  std::ranges::sort(entries, {}, [](const NamedEntry* named) { return std::tie(named->second.data_offsets); });
  return entries;
}

void require_data_covered(InputFile& file, const std::vector<const NamedEntry*>& entries) {
  uint64_t covered = 0;
  for (const NamedEntry* named : entries) {
    const uint64_t begin = named->second.data_offsets[0];
    require(begin == covered, "tensor ", excerpt(named->first), " starts at offset ", begin,
            " but the data before it ends at ", covered, begin < covered ? ": an overlap" : ": a gap");
    covered = named->second.data_offsets[1];
  }
  file.expect_remaining(covered);
}

StateDict read_safetensors(InputFile& file, const io::LoadOptions& options) {
  const Header header = read_safetensors_header(file);
  const std::set<std::string> picked = pick(keys_of(header.tensors), options.names);
  const std::vector<const NamedEntry*> entries = entries_in_file_order(header, picked);
  require_data_covered(file, entries);
  const uint64_t data = file.position();
  StateDict tensors;
  for (const NamedEntry* named : entries) {
    if (picked.contains(named->first)) {
      tensors[named->first] = on_tensor(named->first, [&] { return array_of(named->second).read(file); });
    } else {
      file.seek(data + named->second.data_offsets[1]);
    }
  }
  return tensors;
}

io::Metadata read_metadata(InputFile& file) { return read_safetensors_header(file).metadata; }

// Writing

using Named = StateDict::value_type;

void require_utf8(const std::string& text, const char* what, const std::string& name) {
  require(is_utf8(text), what, ' ', excerpt(name), " is not valid UTF-8");
}

// Wide elements go first, so that each tensor is aligned for readers that map the file.
std::vector<const Named*> in_file_order(const StateDict& tensors) {
  std::vector<const Named*> ordered;
  for (const Named& named : tensors) {
    require_utf8(named.first, "the name", named.first);
    require(named.first != Header::metadata_key, "the format reserves the name ", Header::metadata_key);
    ordered.push_back(&named);
  }
  std::ranges::sort(ordered, [](const Named* a, const Named* b) {
    const size_t first = size_of(a->second.dtype()), second = size_of(b->second.dtype());
    return first != second ? first > second : a->first < b->first;
  });
  return ordered;
}

std::string make_header(const std::vector<const Named*>& ordered, const io::Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    require_utf8(key, "the metadata key", key);
    require_utf8(value, "the value of the metadata", key);
  }
  Header header{.tensors = {}, .metadata = metadata};
  uint64_t offset = 0;
  for (const Named* named : ordered) {
    const Tensor& tensor = named->second;
    header.tensors[named->first] = {std::string(type_written_for(safetensors_types, tensor.dtype()).name),
                                    {tensor.shape().begin(), tensor.shape().end()},
                                    {offset, offset + tensor.nbytes()}};
    offset += tensor.nbytes();
  }
  std::string text = header.to_json();
  text.append(-text.size() % sizeof(uint64_t), ' ');
  require(text.size() <= Header::max_bytes, "the names and metadata take ", text.size(), " bytes, and the limit is ",
          Header::max_bytes);
  Header::parse(text);  // never replace a file by one that is past the reader's limits
  return text;
}

}  // namespace

const StoredType& safetensors_type(const std::string& name) { return type_named(name); }

constinit const Format safetensors_format{
    .name = "safetensors", .recognises = is_safetensors, .read = read_safetensors, .read_metadata = read_metadata};

std::map<std::string, PlacedArray> place_safetensors(InputFile& file, const std::vector<std::string>& names) {
  const Header header = read_safetensors_header(file);
  const std::set<std::string> picked = pick(keys_of(header.tensors), names);
  require_data_covered(file, entries_in_file_order(header, picked));
  std::map<std::string, PlacedArray> arrays;
  for (const std::string& name : picked) {
    const Header::Entry& entry = header.tensors.at(name);
    arrays.emplace(name, PlacedArray{array_of(entry), file.position() + entry.data_offsets[0]});
  }
  return arrays;
}

void write_safetensors(const std::string& path, const StateDict& tensors, const io::Metadata& metadata) {
  const std::vector<const Named*> ordered = in_file_order(tensors);
  const std::string header = make_header(ordered, metadata);
  const uint64_t length = header.size();
  AtomicFile file(path);
  file.write(&length, sizeof(length));
  file.write(header.data(), header.size());
  for (const Named* named : ordered) {
    const Tensor on_host = elements_to_store(named->second, named->second.dtype());
    file.write(on_host.raw_data(), on_host.nbytes());
  }
  file.commit();
}

}  // namespace kiln::detail
