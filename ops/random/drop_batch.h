#pragma once

#include "kiln/detail/cpu_rows.h"
#include "random/batches.h"
#include "random/distributions.h"

namespace kiln::detail {

/// Dropout of `count` elements, each by its word of the batch. `to` is `from` or apart from it.
template <class T>
void drop_batch(T* to, const T* from, int64_t count, const Drop<T>& drop, const BitsBatch& batch) {
  with_vectors_for<T>([&](auto /*bytes*/) {
    const auto* words = reinterpret_cast<const std::byte*>(batch.data());
    const Drop<T> own = drop;  // which no store can change
    for (int64_t i = 0; i < count; ++i) {
      uint32_t word;
      std::memcpy(&word, words + i * sizeof(word), sizeof(word));
      to[i] = convert<T>(own(from[i], word));
    }
  });
}

}  // namespace kiln::detail
