#include "text.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "descriptor.h"

namespace kiln::detail {

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

// iconv stops at the first byte that it cannot convert, and UTF-32 holds Unicode's characters and nothing else.
Utf8Length valid_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return {text.size(), text.size()};
  iconv_t decoder = iconv_open("UTF-32LE", "UTF-8");
  require_system(reinterpret_cast<intptr_t>(decoder) != -1, "decode UTF-8 with iconv");
  std::array<char, 1 << 15> room;
  char* from = const_cast<char*>(text.data());
  size_t left = text.size(), characters = 0;
  for (bool is_full = true; is_full;) {
    char* to = room.data();
    size_t space = room.size();
    is_full = iconv(decoder, &from, &left, &to, &space) == SIZE_MAX && errno == E2BIG;
    characters += (room.size() - space) / sizeof(char32_t);
  }
  iconv_close(decoder);
  return {text.size() - left, characters};
}

std::string excerpt(std::string_view text) {
  constexpr size_t most_bytes = 100, longest_character = 4;
  const std::string_view start = text.substr(0, most_bytes);
  const bool is_text = valid_utf8(text.substr(0, most_bytes + longest_character)).bytes >= start.size();
  const size_t length = is_text ? valid_utf8(start).bytes : start.size();
  std::string shown(text.substr(0, length));
  for (char& c : shown) {
    if (static_cast<uint8_t>(c) < ' ') c = ' ';
    if (static_cast<uint8_t>(c) >= 0x80 && !is_text) c = '?';
  }
  return '"' + shown + (length < text.size() ? "...\"" : "\"");
}

std::string list_of(const std::vector<std::string>& texts) {
  const size_t shown = std::min<size_t>(texts.size(), 20);
  std::string list;
  for (size_t i = 0; i < shown; ++i) list.append(i == 0 ? "" : ", ").append(excerpt(texts[i]));
  return shown < texts.size() ? list + " and " + std::to_string(texts.size() - shown) + " more" : list;
}

}  // namespace kiln::detail
