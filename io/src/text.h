#pragma once

#include <string>
#include <string_view>
#include <vector>

/// Work on text that, unlike <cctype>, does not depend on the locale.
namespace kiln::detail {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
/// Each byte of a character outside ASCII counts as one.
constexpr bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c & 0x80) != 0; }

/// Removes `prefix` from the start of `text`, if it is there.
constexpr bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

/// Changes only ASCII letters.
std::string lower_case(std::string_view text);
bool is_utf8(std::string_view text);
/// A file's text in quotes for a message: shortened, and written as a JSON string is, with U+FFFD for what is no UTF-8.
std::string excerpt(std::string_view text);
/// The excerpts of the first few, for a message.
std::string list_of(const std::vector<std::string>& texts);

template <class Map>
std::vector<std::string> keys_of(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

}  // namespace kiln::detail
