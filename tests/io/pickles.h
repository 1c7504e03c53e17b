// Files of torch.save, laid out by hand from pickletools' list of instructions. tests/python has PyTorch's own.
#pragma once

#include "formats.h"

namespace kiln::test::pickled {

inline std::string text(const std::string& value) { return 'X' + little_endian(value.size(), 4) + value; }
inline std::string whole(int64_t value) { return "\x8a\x08" + little_endian(static_cast<uint64_t>(value), 8); }
inline std::string global(const std::string& module, const std::string& name) {
  return 'c' + module + '\n' + name + '\n';
}
inline std::string tuple(const std::string& items) { return '(' + items + 't'; }
inline std::string dict(const std::string& items) { return "}(" + items + 'u'; }
inline std::string call(const std::string& callee, const std::string& arguments) {
  return callee + tuple(arguments) + 'R';
}

inline std::string counts(const std::vector<int64_t>& values) {
  std::string items;
  for (const int64_t value : values) items += whole(value);
  return tuple(items);
}

/// The storage with the key "0". `part` is what files from before PyTorch 1.6 add.
inline std::string storage(const std::string& type, int64_t count, const std::string& part = "") {
  return tuple(text("storage") + global("torch", type) + text("0") + text("cuda:1") + whole(count) + part) + 'Q';
}

inline std::string view(const std::string& of, int64_t offset, const std::vector<int64_t>& sizes,
                        const std::vector<int64_t>& strides, const std::string& more = "") {
  return call(global("torch._utils", "_rebuild_tensor_v2"),
              of + whole(offset) + counts(sizes) + counts(strides) + "\x89}" + more);
}

inline std::string stream(const std::string& value) { return "\x80\x02" + value + '.'; }

inline std::string archive(const std::string& value, const std::string& elements, const ZipForm& form = {},
                           const std::string& byte_order = "little") {
  return zip({{"a/data.pkl", stream(value)}, {"a/byteorder", byte_order}, {"a/data/0", elements}}, form);
}

inline std::string old_file(const std::string& value, int64_t count, const std::string& elements) {
  return stream("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") + stream(whole(1001)) + stream("}") +
         stream(value) + stream("]" + text("0") + 'a') + little_endian(static_cast<uint64_t>(count), 8) + elements;
}

}  // namespace kiln::test::pickled
