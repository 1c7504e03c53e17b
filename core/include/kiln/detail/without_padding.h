#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

namespace kiln::detail {

/// Copies a struct into zeroed bytes, and leaves zeros where it has padding. Equal structs then have equal bytes.
template <class T>
void copy_without_padding(std::byte* to, const T& value) {
#if __has_builtin(__builtin_clear_padding)
  T cleared = value;
  __builtin_clear_padding(&cleared);
  std::memcpy(to, &cleared, sizeof(T));
#elif defined(__clang__) && __clang_major__ >= 15 && !defined(__CUDACC__)
  // Clang calls `copy_member` for each line that it would print. A line's last argument is text, a member, or the
  // address of a member that it cannot print.
  const auto copy = [&](const auto* member) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(member) - reinterpret_cast<uintptr_t>(&value);
    if (offset < sizeof(T)) std::memcpy(to + offset, static_cast<const void*>(member), sizeof(*member));
    return offset < sizeof(T);
  };
  const auto copy_member = [&](const auto&... line) {
    const auto& last = std::get<sizeof...(line) - 1>(std::tie(line...));
    using Last = std::remove_cvref_t<decltype(last)>;
    if constexpr (!std::is_array_v<Last>) {
      if (copy(&last)) return;
      if constexpr (std::is_pointer_v<Last> && requires { sizeof(*last); }) {
        if (copy(last)) return;
      }
      std::memcpy(to, &value, sizeof(T));  // a bit-field has no address
    }
  };
  __builtin_dump_struct(&value, copy_member);
#else
  std::memcpy(to, &value, sizeof(T));
#endif
}

}  // namespace kiln::detail
