#include "text.h"

#include <iconv.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <memory>
#include <vector>

using namespace kiln;
namespace fs = std::filesystem;

namespace example {
namespace {

fs::path find_source_tree() {
  for (const fs::path& start : {fs::read_symlink("/proc/self/exe").parent_path(), fs::current_path()}) {
    for (fs::path folder = start; folder.has_relative_path(); folder = folder.parent_path()) {
      if (fs::exists(folder / "include/kiln/kiln.h") && fs::exists(folder / "docs")) return folder;
    }
  }
  throw Error("cannot find kiln's sources to train on: give --text a file");
}

bool is_printable(wchar_t code) {
  return code == '\n' || code == '\t' || (code >= ' ' && code < 0x7f) || (code >= 0xa0 && code <= 0x10ffff);
}

}  // namespace

std::string read_text(const std::string& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error) throw Error("cannot read the text file \"" + path + "\": " + error.message());
  std::string text(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    throw Error("cannot read the text file \"" + path + '"');
  }
  return text;
}

std::string own_sources() {
  const fs::path root = find_source_tree();
  std::string text;
  for (const char* folder : {"docs", "core", "autograd", "compiler", "io", "nn", "ops"}) {
    std::vector<fs::path> files;
    for (const fs::path& file : fs::recursive_directory_iterator(root / folder)) {
      const fs::path extension = file.extension();
      if (extension == ".md" || extension == ".h" || extension == ".cpp" || extension == ".cu") files.push_back(file);
    }
    std::ranges::sort(files);
    for (const fs::path& file : files) text += read_text(file);
  }
  return text;
}

Tensor as_tensor(std::string_view text) { return tensor(std::vector<uint8_t>(text.begin(), text.end())); }

std::string printable(std::string_view text) {
  const std::unique_ptr<void, int (*)(iconv_t)> decoder(iconv_open("WCHAR_T", "UTF-8"), iconv_close);
  std::string shown;
  while (!text.empty()) {
    wchar_t code = 0;  // room for one character, which stays 0 if the bytes are malformed
    char *from = const_cast<char*>(text.data()), *to = reinterpret_cast<char*>(&code);
    size_t left = text.size(), room = sizeof(code);
    iconv(decoder.get(), &from, &left, &to, &room);
    const size_t size = is_printable(code) ? text.size() - left : 0;
    if (!text.starts_with("\r\n")) shown += size > 0 ? text.substr(0, size) : "?";
    text.remove_prefix(std::max<size_t>(size, 1));
  }
  return shown;
}

}  // namespace example
