#pragma once

#include <array>
#include <cstddef>
#include <new>
#include <utility>

#include "kiln/tensor.h"

namespace kiln::detail {

/// What one thread keeps of its finished calls, so that the next ones need not go to the heap.
class Spares {
 public:
  /// Null if there is none of this size.
  void* take_record(size_t bytes) {
    if (bytes > largest_record) return nullptr;
    Record*& first = records_[steps_in(bytes)];
    if (first == nullptr) return nullptr;
    kept_bytes_ -= rounded(bytes);
    __builtin_prefetch(first->next, 1);  // those of a long tape have left the cache
    return std::exchange(first, first->next);
  }

  /// False if the caller must free it. It has `rounded(bytes)` bytes.
  bool keep_record(void* record, size_t bytes) {
    if (bytes > largest_record || kept_bytes_ >= most_bytes) return false;
    Record*& first = records_[steps_in(bytes)];
    first = new (record) Record{first};
    kept_bytes_ += rounded(bytes);
    return true;
  }

  static size_t rounded(size_t bytes) { return steps_in(bytes) * step; }

  TensorList take_list() { return list_count_ > 0 ? std::move(lists_[--list_count_]) : TensorList(); }

  /// Takes the room of an empty list.
  void keep_list(TensorList& list) {
    if (list_count_ < lists_.size() && list.capacity() <= longest_list) lists_[list_count_++].swap(list);
  }

  void free_records() {
    for (Record*& first : records_) {
      while (first != nullptr) ::operator delete(std::exchange(first, first->next));
    }
    kept_bytes_ = 0;
  }

  Spares() = default;
  ~Spares() { free_records(); }
  Spares(const Spares&) = delete;
  Spares& operator=(const Spares&) = delete;

 private:
  struct Record {
    Record* next;
  };

  static constexpr size_t step = 16, largest_record = 1024;
  static constexpr size_t most_bytes = size_t{16} << 20;  // a tape of about 15,000 entries
  static constexpr size_t longest_list = 8;

  static size_t steps_in(size_t bytes) { return (bytes + step - 1) / step; }

  std::array<Record*, largest_record / step + 1> records_{};
  size_t kept_bytes_ = 0;
  std::array<TensorList, 8> lists_;
  size_t list_count_ = 0;
};

}  // namespace kiln::detail
