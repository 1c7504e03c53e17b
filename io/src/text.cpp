#include "text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace kiln::detail {
namespace {

// The first code that needs so many bytes after the leading one.
constexpr std::array<char32_t, 4> first_code{0, 0x80, 0x800, 0x10000};

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

bool is_utf8(std::string_view text) {
  for (size_t i = 0; i < text.size();) {
    const auto lead = static_cast<uint8_t>(text[i++]);
    if (lead < 0x80) continue;
    const auto more = static_cast<size_t>(std::countl_one(lead) - 1);
    if (more == 0 || more > 3 || more > text.size() - i) return false;
    char32_t code = lead & (0x3FU >> more);
    for (const char byte : text.substr(i, more)) {
      if (!is_continuation(byte)) return false;
      code = code << 6 | (byte & 0x3F);
    }
    if (code < first_code[more] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) return false;
    i += more;
  }
  return true;
}

std::string excerpt(std::string_view text) {
  size_t length = std::min<size_t>(text.size(), 100);
  while (length > 0 && length < text.size() && is_continuation(text[length])) --length;
  std::string shown(text.substr(0, length));
  const bool is_text = is_utf8(shown);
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
