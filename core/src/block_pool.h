#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <set>
#include <vector>

namespace kiln::detail {

struct Block;
struct BlockPool;

struct BySizeThenAddress {
  using is_transparent = void;
  bool operator()(const Block* a, const Block* b) const;
  bool operator()(const Block* block, size_t size) const;
};
using BlockSet = std::set<Block*, BySizeThenAddress>;

/// A piece of a segment, which is one raw allocation. No two free blocks are neighbours.
struct Block {
  std::byte* data = nullptr;
  size_t size = 0;
  Block* before = nullptr;  // neighbours in the segment
  Block* after = nullptr;
  BlockPool* pool = nullptr;
  // A block keeps its node of the set while it is outside, so that moving in and out never touches the heap.
  BlockSet::node_type node;
  BlockSet::iterator place;
  std::vector<void*> other_streams;
  size_t awaited_events = 0;
  Block* next_scalar = nullptr;

  bool is_free() const { return node.empty(); }
  bool is_whole_segment() const { return before == nullptr && after == nullptr; }
};

inline bool BySizeThenAddress::operator()(const Block* a, const Block* b) const {
  return a->size != b->size ? a->size < b->size : std::less<>()(a->data, b->data);
}
inline bool BySizeThenAddress::operator()(const Block* block, size_t size) const { return block->size < size; }

/// The segments that serve one stream's small requests, or its large ones: splitting, merging and best fit.
struct BlockPool {
  BlockPool(void* owner, bool small) : stream(owner), is_small(small) {}

  void* const stream;
  const bool is_small;

  /// The smallest free block of `size` or more, passing over untouched segments larger than `largest_segment`.
  Block* best_fit(size_t size, size_t largest_segment) const {
    for (auto it = free_.lower_bound(size); it != free_.end(); ++it) {
      if ((*it)->size <= largest_segment || !(*it)->is_whole_segment()) return *it;
    }
    return nullptr;
  }

  /// Puts the first `size` bytes of a free block in use.
  Block* take(Block* block, size_t size) {
    if (block->size == size) {
      remove(block);
      return block;
    }
    Block* front = new_block(block->data, size);
    link(block->before, front);
    link(front, block);
    reshape(block, block->data + size, block->size - size);
    return front;
  }

  /// Frees a block in use, and merges it with its free neighbours.
  void give_back(Block* block) {
    if (Block* before = block->before; before != nullptr && before->is_free()) {
      remove(before);
      block->data = before->data;
      block->size += before->size;
      drop(before);
    }
    if (Block* after = block->after; after != nullptr && after->is_free()) {
      reshape(after, block->data, block->size + after->size);
      drop(block);
    } else {
      insert(block);
    }
  }

  /// Makes sure that the next new block needs nothing from the heap.
  void keep_spare_record() {
    if (spare_ != nullptr) return;
    Block& fresh = records_.emplace_back();
    BlockSet one{&fresh};
    fresh.node = one.extract(one.begin());
    fresh.pool = this;
    spare_ = &fresh;
  }

  /// A new segment, as one free block.
  Block* add_segment(void* data, size_t size) {
    Block* block = new_block(static_cast<std::byte*>(data), size);
    insert(block);
    return block;
  }

  bool has_free_segment() const { return std::ranges::any_of(free_, &Block::is_whole_segment); }

  /// Forgets each segment that is wholly free, after passing its address and size to `release`.
  template <class Release>
  void release_free_segments(const Release& release) {
    for (auto it = free_.begin(); it != free_.end();) {
      Block* block = *it++;
      if (!block->is_whole_segment()) continue;
      release(block->data, block->size);
      remove(block);
      drop(block);
    }
  }

 private:
  void insert(Block* block) { block->place = free_.insert(free_.end(), std::move(block->node)); }
  void remove(Block* block) { block->node = free_.extract(block->place); }

  // A free block that grows or shrinks mostly keeps its rank by size, and then the tree needs no work.
  void reshape(Block* block, std::byte* data, size_t size) {
    const bool grows = size > block->size;
    block->data = data;
    block->size = size;
    const bool keeps_rank = grows ? block == *free_.rbegin() || (*std::next(block->place))->size > size
                                  : block == *free_.begin() || (*std::prev(block->place))->size < size;
    if (keeps_rank) return;
    remove(block);
    insert(block);
  }

  static void link(Block* first, Block* second) {
    if (first != nullptr) first->after = second;
    if (second != nullptr) second->before = first;
  }

  Block* new_block(std::byte* data, size_t size) {
    keep_spare_record();
    Block* block = spare_;
    spare_ = block->after;
    block->data = data;
    block->size = size;
    block->before = block->after = nullptr;
    return block;
  }

  void drop(Block* block) {
    link(block->before, block->after);
    block->after = spare_;
    spare_ = block;
  }

  BlockSet free_;
  std::deque<Block> records_;
  Block* spare_ = nullptr;  // unused records, chained through `after`
};

}  // namespace kiln::detail
