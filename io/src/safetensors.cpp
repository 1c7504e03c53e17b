// safetensors: the header's length in 8 bytes, a JSON header that gives each tensor's dtype, shape and byte range,
// then the tensors' bytes with no gap or overlap. Everything is little-endian and row-major.
#include <algorithm>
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
  const auto* type = find_element_type([&](const ElementType& each) { return each.in_safetensors == entry.dtype; });
  if (type == nullptr) fail("kiln has no dtype that holds ", excerpt(entry.dtype));
  const StoredArray array(type->stored, entry.shape);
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
    header.tensors[named->first] = {std::string(type_written_for(tensor.dtype()).in_safetensors),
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
  file.write(header);
  for (const Named* named : ordered) {
    const Tensor on_host = elements_to_store(named->second, named->second.dtype());
    file.write(on_host.raw_data(), on_host.nbytes());
  }
  file.commit();
}

}  // namespace kiln::detail
