#include "text.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace kiln::detail {

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

bool is_utf8(std::string_view text) {
  try {
    return !nlohmann::json(text).dump().empty();
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
}

std::string excerpt(std::string_view text) {
  size_t length = std::min<size_t>(text.size(), 100);
  while (length > 96 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;  // not inside a character
  const nlohmann::json shown = std::string(text.substr(0, length)) + (length < text.size() ? "..." : "");
  return shown.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string list_of(const std::vector<std::string>& texts) {
  const size_t shown = std::min<size_t>(texts.size(), 20);
  std::string list;
  for (size_t i = 0; i < shown; ++i) list.append(i == 0 ? "" : ", ").append(excerpt(texts[i]));
  return shown < texts.size() ? list + " and " + std::to_string(texts.size() - shown) + " more" : list;
}

}  // namespace kiln::detail
