#pragma once

#include <cstddef>
#include <cstdint>

/// This program replaces `operator new`, to count what it holds and to make it fail.
namespace kiln::test::heap {

/// False under ThreadSanitizer, whose own `operator new` cannot be replaced. Then the rest does nothing.
bool is_watched();

/// What `operator new` has handed out, in all threads, and not got back.
int64_t live_bytes();

/// This thread's `nth` request from now throws std::bad_alloc, or with 0 none does. Returns what was left of the count
/// before, which is 0 once its request has failed.
size_t fail_nth_request(size_t nth);

}  // namespace kiln::test::heap
