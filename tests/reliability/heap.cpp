#include "heap.h"

#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <utility>

#ifdef __SANITIZE_THREAD__
#define KILN_THREAD_SANITIZER
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define KILN_THREAD_SANITIZER
#endif
#endif

namespace {

constinit std::atomic<int64_t> held = 0;
constinit thread_local size_t requests_until_failure = 0;

}  // namespace

int64_t kiln::test::heap::live_bytes() { return held; }

size_t kiln::test::heap::fail_nth_request(size_t nth) { return std::exchange(requests_until_failure, nth); }

#ifdef KILN_THREAD_SANITIZER

bool kiln::test::heap::is_watched() { return false; }

#else

bool kiln::test::heap::is_watched() { return true; }

void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  void* const data = std::malloc(bytes > 0 ? bytes : 1);
  held += static_cast<int64_t>(malloc_usable_size(data));
  return data;
}

void* operator new(size_t bytes) {
  const bool fails = requests_until_failure == 1;
  if (requests_until_failure != 0) --requests_until_failure;
  void* const data = fails ? nullptr : operator new(bytes, std::nothrow);
  if (data == nullptr) throw std::bad_alloc();
  return data;
}

void operator delete(void* data) noexcept {
  held -= static_cast<int64_t>(malloc_usable_size(data));
  std::free(data);
}

void operator delete(void* data, size_t /*bytes*/) noexcept { operator delete(data); }

#endif
