#include "printable.h"

#include <nlohmann/json.hpp>

namespace kiln::detail {

std::string printable(std::string_view name) {
  constexpr size_t most_bytes = 200;
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (const char letter : name.substr(0, most_bytes)) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < 0x20 || byte == 0x7f) {
      text.append({'\\', 'x', digits[byte / 16], digits[byte % 16]});
    } else {
      text += letter;
    }
  }
  if (name.size() > most_bytes) text += "...";
  using Json = nlohmann::json;  // its writer mends UTF-8
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
}

}  // namespace kiln::detail
