// Files laid out by hand from the formats' descriptions, with no help from kiln's writers.
#pragma once

#include "files.h"

namespace kiln::test {

inline std::string idx(uint8_t type, const std::vector<uint32_t>& sizes, const std::string& data) {
  std::string out = bytes({0, 0, type, static_cast<uint8_t>(sizes.size())});
  for (const uint32_t size : sizes) out += little_endian(__builtin_bswap32(size), 4);
  return out + data;
}

inline std::string npy_with(const std::string& header, const std::string& data, uint8_t version = 1) {
  return "\x93NUMPY" + bytes({version, 0}) + little_endian(header.size(), version == 1 ? 2 : 4) + header + data;
}

inline std::string npy(const std::string& descr, const std::string& shape, const std::string& data,
                       bool fortran = false) {
  const std::string order = fortran ? "True" : "False";
  return npy_with("{'descr': '" + descr + "', 'fortran_order': " + order + ", 'shape': " + shape + ", }  \n", data);
}

struct ZipForm {
  bool deflate = false;
  bool zip64 = false;
  uint64_t false_size = 0;
  bool is_packed = false;  ///< The members come as deflate streams already, and get a wrong checksum.
};

/// Laid out as PKWARE's APPNOTE says.
inline std::string zip(const std::vector<std::pair<std::string, std::string>>& members, const ZipForm& form = {}) {
  const auto narrow = [&](uint64_t value, int size = 4) { return little_endian(form.zip64 ? ~0ULL : value, size); };
  std::string body;
  std::string directory;
  for (const auto& [name, content] : members) {
    const std::string packed = form.deflate && !form.is_packed ? deflated(content) : content;
    const uint64_t size = form.false_size != 0 ? form.false_size : content.size();
    const std::string wide = little_endian(size, 8) + little_endian(packed.size(), 8) + little_endian(body.size(), 8);
    const std::string extra = form.zip64 ? bytes({'U', 'T', 1, 0, 0, 1, 0, 24, 0}) + wide : "";
    const std::string fields = bytes({45, 0, 0, 0}) + little_endian(form.deflate ? 8 : 0, 6) +
                               little_endian(form.is_packed ? 0 : crc_of(content), 4) + narrow(packed.size()) +
                               narrow(size) + little_endian(name.size(), 2) + little_endian(extra.size(), 2);
    directory.append("PK\1\2\55\3").append(fields).append(10, '\0').append(narrow(body.size())).append(name + extra);
    body.append("PK\3\4").append(fields).append(name).append(extra).append(packed);
  }
  std::string end;
  if (form.zip64) {
    end = "PK\6\6" + little_endian(44, 8) + bytes({45, 3, 45, 0}) + little_endian(0, 8) +
          little_endian(members.size(), 8) + little_endian(members.size(), 8) + little_endian(directory.size(), 8) +
          little_endian(body.size(), 8) + "PK\6\7" + little_endian(0, 4) +
          little_endian(body.size() + directory.size(), 8) + little_endian(1, 4);
  }
  return body + directory + end + "PK\5\6" + little_endian(0, 4) + narrow(members.size(), 2) +
         narrow(members.size(), 2) + narrow(directory.size()) + narrow(body.size()) + little_endian(0, 2);
}

inline std::string safetensors(const std::string& header, const std::string& data = "") {
  return little_endian(header.size(), 8) + header + data;
}

inline std::string json_entry(const std::string& name, const std::string& dtype, const std::string& shape, size_t begin,
                              size_t end) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":[)" +
         std::to_string(begin) + "," + std::to_string(end) + "]}";
}

inline std::string utf16(std::u16string_view text, bool is_big) {
  std::string out;
  for (const char16_t unit : text) out += little_endian(is_big ? __builtin_bswap16(unit) : unit, 2);
  return out;
}

inline Tensor array_in(const std::string& content) { return io::load_tensor(Folder().file(content)); }

}  // namespace kiln::test
