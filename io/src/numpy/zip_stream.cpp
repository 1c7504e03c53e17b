#include "zip_stream.h"

#include <algorithm>

namespace kiln::detail {
namespace {

ZipStream& self(void* stream) { return *static_cast<ZipStream*>(stream); }

}  // namespace

zlib_filefunc64_def ZipStream::callbacks() {
  return {
      .zopen64_file = [](void* opaque, const void*, int) { return opaque; },
      .zread_file = [](void*, void* stream, void* to, uLong bytes) { return self(stream).transfer(to, bytes); },
      // A failure waits for `rethrow`, since minizip leaks a member's header if it hears of one.
      .zwrite_file =
          [](void*, void* stream, const void* from, uLong bytes) {
            self(stream).transfer(const_cast<void*>(from), bytes);
            return bytes;
          },
      .ztell64_file = [](void*, void* stream) -> ZPOS64_T { return self(stream).position_; },
      .zseek64_file =
          [](void*, void* stream, ZPOS64_T offset, int origin) {
            ZipStream& zip = self(stream);
            if (origin == ZLIB_FILEFUNC_SEEK_CUR) offset += zip.position_;
            if (origin == ZLIB_FILEFUNC_SEEK_END) offset += zip.size_;
            zip.position_ = offset;
            return offset <= zip.size_ ? 0L : -1L;
          },
      .zclose_file = [](void*, void*) { return 0; },
      // Asked after a short read, which minizip would otherwise take for zeros.
      .zerror_file = [](void*, void*) { return 1; },
      .opaque = this,
  };
}

uLong ZipStream::transfer(void* data, uLong bytes) noexcept {
  if (error_) return 0;
  try {
    const size_t count = transfer_(position_, data, bytes);
    position_ += count;
    if (count > 0) size_ = std::max(size_, position_);
    return count;
  } catch (...) {
    error_ = std::current_exception();
    return 0;
  }
}

}  // namespace kiln::detail
