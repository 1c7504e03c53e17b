#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "kiln/kernel/require.h"

namespace kiln::detail {

/// Owns a file descriptor; a negative one stands for none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

/// Unless a system call succeeded, fails with "cannot <action>: <errno's text>".
inline void require_system(bool succeeded, const char* action) {
  const int code = errno;
  if (!succeeded) fail("cannot ", action, ": ", std::generic_category().message(code));
}

inline void require_regular_file(const struct stat& status) {
  require(S_ISREG(status.st_mode), "this is ", S_ISDIR(status.st_mode) ? "a folder" : "a pipe or device",
          ", not a file");
}

}  // namespace kiln::detail
