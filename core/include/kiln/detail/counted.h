#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace kiln::detail {

/// As in "1 call" or "3 calls". `several` is for a noun whose plural is not formed with an s.
std::string counted(std::integral auto count, std::string_view one, std::string_view several = {}) {
  std::string text = std::to_string(count) + ' ';
  if (count == 1) return text.append(one);
  return several.empty() ? text.append(one) + 's' : text.append(several);
}

}  // namespace kiln::detail
