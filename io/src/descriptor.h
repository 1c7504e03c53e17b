#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "kiln/kernel/require.h"

namespace kiln::detail {

/// Unless a system call succeeded, fails with "cannot <action>: <errno's text>".
inline void require_system(bool succeeded, const char* action) {
  const int code = errno;
  if (!succeeded) fail("cannot ", action, ": ", std::generic_category().message(code));
}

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

  /// Reads up to so many bytes, and gives how many; 0 at the end.
  size_t read_at(uint64_t offset, void* to, size_t bytes) const {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(number_, to, bytes, static_cast<off_t>(offset)));
    require_system(count >= 0, "read the file");
    return static_cast<size_t>(count);
  }

  /// A file that was opened with O_APPEND takes them at its end, whatever the offset.
  void write_at(uint64_t offset, std::string_view bytes) const {
    for (ssize_t count = 0; !bytes.empty(); bytes.remove_prefix(count), offset += count) {
      count = TEMP_FAILURE_RETRY(pwrite(number_, bytes.data(), bytes.size(), static_cast<off_t>(offset)));
      require_system(count > 0, "write");
    }
  }

 private:
  int number_;
};

inline void require_regular_file(const struct stat& status) {
  require(S_ISREG(status.st_mode), "this is ", S_ISDIR(status.st_mode) ? "a folder" : "a pipe or device",
          ", not a file");
}

}  // namespace kiln::detail
