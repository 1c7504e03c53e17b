// Kernels are compiled with -fsanitize=thread, which puts a call before each load and store. They are not linked to
// the sanitizer, so the calls come here.
#include <algorithm>
#include <cstring>

#include "simulator/access.h"

namespace {

using simulator::Action;

void observe(const void* address, size_t bytes, Action action, const void* caller) {
  simulator::observe({reinterpret_cast<uintptr_t>(address), bytes, action, reinterpret_cast<uintptr_t>(caller)});
}

/// A GPU moves a large struct in pieces: powers of two, up to `widest` bytes.
void observe_pieces(const void* address, size_t bytes, size_t widest, Action action, const void* caller) {
  const size_t piece = std::min(bytes & -bytes, widest);
  for (size_t done = 0; done < bytes; done += piece)
    observe(static_cast<const char*>(address) + done, piece, action, caller);
}

/// Clang copies every struct, and so every vector, by a call.
void observe_copy(const void* to, const void* from, size_t bytes, const void* caller) {
  observe_pieces(from, bytes, 16, Action::load, caller);
  observe_pieces(to, bytes, 16, Action::store, caller);
}

}  // namespace

#define CALLER __builtin_return_address(0)
#define HOOKS(bytes)                                                                                  \
  void __tsan_read##bytes(void* at) { observe(at, bytes, Action::load, CALLER); }                     \
  void __tsan_write##bytes(void* at) { observe(at, bytes, Action::store, CALLER); }                   \
  void __tsan_unaligned_read##bytes(void* at) { observe_pieces(at, bytes, 4, Action::load, CALLER); } \
  void __tsan_unaligned_write##bytes(void* at) { observe_pieces(at, bytes, 4, Action::store, CALLER); }

#define UPDATE(bits, T, name, builtin) \
  T __tsan_atomic##bits##_##name(T* at, T value, int) { return builtin(at, value, __ATOMIC_SEQ_CST); }
#define COMPARE(bits, T, name)                                                                          \
  int __tsan_atomic##bits##_##name(T* at, T* expected, T value, int, int) {                             \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
  }
#define ATOMICS(bits, T)                                                                                   \
  T __tsan_atomic##bits##_load(const T* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }         \
  void __tsan_atomic##bits##_store(T* at, T value, int) { __atomic_store_n(at, value, __ATOMIC_SEQ_CST); } \
  UPDATE(bits, T, exchange, __atomic_exchange_n)                                                           \
  UPDATE(bits, T, fetch_add, __atomic_fetch_add)                                                           \
  UPDATE(bits, T, fetch_sub, __atomic_fetch_sub)                                                           \
  COMPARE(bits, T, compare_exchange_strong)                                                                \
  COMPARE(bits, T, compare_exchange_weak)

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __tsan_read_range(void* at, size_t bytes) { observe_pieces(at, bytes, 4, Action::load, CALLER); }
void __tsan_write_range(void* at, size_t bytes) { observe_pieces(at, bytes, 4, Action::store, CALLER); }

// The linker's --wrap=memcpy sends the program's calls here.
void* __real_memcpy(void* to, const void* from, size_t bytes);
void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  if (simulator::is_observing()) observe_copy(to, from, bytes, CALLER);
  return __real_memcpy(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  observe_copy(to, from, bytes, CALLER);
  return __real_memcpy(to, from, bytes);
}
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  observe_copy(to, from, bytes, CALLER);
  return std::memmove(to, from, bytes);
}
void* __tsan_memset(void* to, int value, size_t bytes) {
  observe_pieces(to, bytes, 16, Action::store, CALLER);
  return std::memset(to, value, bytes);
}

// What the host's code in the same files needs.
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
ATOMICS(8, char)
ATOMICS(16, int16_t)
ATOMICS(32, int32_t)
ATOMICS(64, int64_t)
}
// NOLINTEND(readability-identifier-naming)
