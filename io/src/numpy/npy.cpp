// .npy: a magic string, a version, the header's length, a header that is a Python dict of "descr", "fortran_order"
// and "shape", then the elements. The length has 2 bytes in version 1, and 4 in versions 2 and 3.
#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "src/atomic_file.h"
#include "src/format.h"
#include "src/stored_array.h"
#include "src/text.h"

namespace kiln::detail {
namespace {

constexpr std::string_view npy_magic = "\x93NUMPY";
constexpr uint32_t max_header_bytes = 1U << 20;
constexpr size_t data_alignment = 64;

const char* meaning_of(std::string_view code) {
  if (code == "f12" || code == "f16") return "long doubles";
  switch (code.empty() ? ' ' : code.front()) {
    case 'c': return "complex numbers";
    case 'S':
    case 'U': return "strings";
    case 'O': return "Python objects";
    case 'M': return "datetimes";
    case 'm': return "timedeltas";
    case 'V': return "raw bytes, as NumPy stores bfloat16 and float8";
    default: return "an unknown type";
  }
}

struct NpyHeader {
  std::string_view descr;
  bool fortran_order;
  std::vector<uint64_t> shape;
};

// Takes as much of Python's syntax as a header of plain elements can use. Nothing in that nests.
class NpyHeaderParser {
 public:
  explicit NpyHeaderParser(std::string_view text) : rest_(text) {}

  NpyHeader parse() {
    std::optional<std::string_view> descr;
    std::optional<bool> fortran_order;
    std::optional<std::vector<uint64_t>> shape;
    expect("{");
    items_until("}", [&] {
      const std::string_view key = string();
      expect(":");
      if (key == "descr" && !descr) {
        require(!take("[") && !take("("), "kiln has no dtype that holds a structured array; save each field by itself");
        descr = string();
      } else if (key == "fortran_order" && !fortran_order) {
        fortran_order = take("True");
        if (!*fortran_order) expect("False");
      } else if (key == "shape" && !shape) {
        shape = sizes();
      } else {
        fail("the header has an unknown or repeated key, ", excerpt(key));
      }
    });
    skip_spaces();
    check(rest_.empty(), "nothing more");
    require(descr && fortran_order && shape, "the header lacks one of descr, fortran_order and shape");
    return {*descr, *fortran_order, *shape};
  }

 private:
  void check(bool holds, std::string_view wanted) const {
    if (!holds) fail("the header is damaged: expected ", wanted, " at ", excerpt(rest_));
  }
  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }
  bool take(std::string_view token) {
    skip_spaces();
    return consume(rest_, token);
  }
  void expect(std::string_view token) { check(take(token), token); }

  template <class Item>
  void items_until(std::string_view end, const Item& item) {
    while (!take(end)) {
      item();
      if (!take(",")) return expect(end);
    }
  }

  std::string_view string() {
    const char quote = take("'") ? '\'' : '"';
    check(quote == '\'' || take("\""), "a string");
    const size_t end = rest_.find(quote);
    check(end != std::string_view::npos, "a closing quote");
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  std::vector<uint64_t> sizes() {
    std::vector<uint64_t> sizes;
    expect("(");
    items_until(")", [&] {
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), sizes.emplace_back());
      check(error == std::errc(), "a size");
      rest_.remove_prefix(end - rest_.data());
      take("L");  // Python 2's long
    });
    return sizes;
  }

  std::string_view rest_;
};

std::string read_npy_header(ByteSource& source) {
  std::array<char, npy_magic.size() + 2> start{};
  source.read(start.data(), start.size(), "the header");
  require(std::string_view(start.data(), npy_magic.size()) == npy_magic, "it is not a NumPy array");
  const int major = static_cast<uint8_t>(start[6]);
  const int minor = static_cast<uint8_t>(start[7]);
  require(major >= 1 && major <= 3 && minor == 0, "the .npy version is ", major, '.', minor,
          ", and kiln reads 1.0, 2.0 and 3.0");
  uint32_t length = 0;
  source.read(&length, major == 1 ? 2 : 4, "the header");
  require(length <= max_header_bytes, "the header claims ", length, " bytes, and the limit is ", max_header_bytes);
  std::string text(length, '\0');
  source.read(text.data(), length, "the header");
  return text;
}

// A descr may be anything that numpy.dtype takes. NumPy itself writes the code, but other writers use the other two.
StoredType npy_type_of(std::string_view descr) {
  const std::string_view name = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  const ElementType* found = find_element_type([&](const ElementType& type) {
    return !type.npy_code.empty() && (name == type.npy_code || name == type.npy_letter || name == type.in_python);
  });
  if (found == nullptr) fail("kiln has no dtype that holds ", meaning_of(name), " (", excerpt(descr), ")");
  return found->stored;
}

// Leaves the source at the elements.
PlacedArray npy_array_of(ByteSource& source) {
  const std::string text = read_npy_header(source);
  NpyHeader header = NpyHeaderParser(text).parse();
  if (header.fortran_order) std::ranges::reverse(header.shape);
  const StoredArray array(npy_type_of(header.descr), header.shape,
                          header.descr.starts_with('>') ? std::endian::big : std::endian::little);
  source.expect_remaining(array.bytes());
  return {array, 0, header.fortran_order};
}

}  // namespace

std::string npy_header_of(const Tensor& tensor) {
  const DType dtype = npy_dtype_of(tensor);
  std::string text = size_of(dtype) == 1 ? "{'descr': '|" : "{'descr': '<";
  text.append(type_written_for(dtype).npy_code).append("', 'fortran_order': False, 'shape': (");
  for (int dim = 0; dim < tensor.rank(); ++dim)
    text.append(dim == 0 ? "" : ", ").append(std::to_string(tensor.size(dim)));
  text.append(tensor.rank() == 1 ? ",), }" : "), }");
  constexpr size_t other_bytes = npy_magic.size() + 5;  // the version, the length and the line's end
  text.append(-(text.size() + other_bytes) % data_alignment, ' ').push_back('\n');
  return std::string(npy_magic) +
         std::string{1, 0, static_cast<char>(text.size()), static_cast<char>(text.size() >> 8)} + text;
}

Tensor read_npy(ByteSource& source) {
  const PlacedArray array = npy_array_of(source);
  return array.upright(array.stored.read(source)).contiguous();
}

PlacedArray place_npy(InputFile& file) {
  PlacedArray array = npy_array_of(file);
  array.offset = file.position();
  return array;
}

void write_npy(const std::string& path, const Tensor& tensor) {
  AtomicFile file(path);
  const Tensor elements = elements_to_store(tensor, npy_dtype_of(tensor));
  file.write(npy_header_of(tensor));
  file.write(elements.raw_data(), elements.nbytes());
  file.commit();
}

constinit const Format npy_format{
    .name = ".npy",
    .recognises = [](std::string_view head) { return head.starts_with(npy_magic); },
    .read =
        [](InputFile& file, const io::LoadOptions& options) {
          pick({Format::unnamed}, options.names);
          return StateDict{{Format::unnamed, read_npy(file)}};
        },
};

}  // namespace kiln::detail
