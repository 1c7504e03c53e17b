#pragma once

#include <kiln/kernel/require.h>

#include <initializer_list>
#include <iostream>
#include <sstream>
#include <string_view>

/// Takes what is written to `std::cout` while it lives, so that a harness can hold a page's blocks to what it shows.
class Printed {
 public:
  Printed() : previous_(std::cout.rdbuf(text_.rdbuf())) {}
  ~Printed() { std::cout.rdbuf(previous_); }
  Printed(const Printed&) = delete;
  Printed& operator=(const Printed&) = delete;

  /// An error unless each of `parts` was printed.
  void require(std::initializer_list<std::string_view> parts) const {
    for (const std::string_view part : parts)
      kiln::require(text_.view().find(part) != std::string_view::npos, "no '", part, "' in:\n", text_.view());
  }

 private:
  std::ostringstream text_;
  std::streambuf* previous_;
};
