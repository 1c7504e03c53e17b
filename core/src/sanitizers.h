#pragma once

#ifdef __SANITIZE_THREAD__
// NOLINTBEGIN(readability-identifier-naming): the sanitizer's runtime has these, but no header for them
extern "C" {
void AnnotateIgnoreReadsBegin(const char* file, int line);
void AnnotateIgnoreReadsEnd(const char* file, int line);
void AnnotateIgnoreSyncBegin(const char* file, int line);
void AnnotateIgnoreSyncEnd(const char* file, int line);
}
// NOLINTEND(readability-identifier-naming)
#endif

#include "raw_allocators.h"

namespace kiln::detail {

#ifdef __SANITIZE_THREAD__
inline constexpr bool has_thread_sanitizer = true;

/// Every op takes the allocator's lock. To the thread sanitizer, that orders nearly all that two threads do, so it
/// would miss their races. With the cache off no memory passes between threads through the allocator, and this scope
/// hides it. With the cache on it hides nothing, so that the allocator is checked too.
class HiddenAllocator {
 public:
  HiddenAllocator() {
    if (!hides_) return;
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);  // and writes
    AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
  }
  ~HiddenAllocator() {
    if (!hides_) return;
    AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
  }
  HiddenAllocator(const HiddenAllocator&) = delete;
  HiddenAllocator& operator=(const HiddenAllocator&) = delete;

 private:
  bool hides_ = !is_caching_enabled();
};
#else
inline constexpr bool has_thread_sanitizer = false;

class [[maybe_unused]] HiddenAllocator {};
#endif

#ifdef __SANITIZE_ADDRESS__
inline constexpr bool has_address_sanitizer = true;
#else
inline constexpr bool has_address_sanitizer = false;
#endif

}  // namespace kiln::detail
