#pragma once

#include <bit>
#include <memory>
#include <optional>
#include <vector>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"

namespace kiln::detail {

/// Memory that existed before the step, and that its calls use: a weight, a batch, a slice of a data set.
struct Input {
  std::shared_ptr<Storage> storage;
  size_t begin = 0, bytes = 0;
  uint64_t version = 0;  // the storage's, before the step
  bool is_written = false;

  std::byte* address() const { return bytes == 0 ? nullptr : storage->data() + begin; }
};

/// Whether one of them is written, and they are two storages over the same bytes.
bool clash(const Input& a, const Input& b);

/// All that can differ between two calls of a step that one plan serves.
struct Binding {
  std::vector<Input> inputs;
  /// Storage that the step made, and that something still holds. It gets its memory and its values from the replay.
  std::vector<std::shared_ptr<Storage>> outputs;
  std::vector<Scalar> numbers;
};

/// Whether no dtype can tell them apart. It is so for a NaN and itself, but not for 0 and -0.
inline bool is_same_number(Scalar a, Scalar b) {
  return std::bit_cast<uint64_t>(a.as<double>()) == std::bit_cast<uint64_t>(b.as<double>()) &&
         a.as<int64_t>() == b.as<int64_t>();
}

/// The settings, beyond a step's calls, that its kernels and passes depend on.
int64_t current_settings();

/// What the host code of one call of a step asked for. No kernel is chosen yet.
struct Recording {
  /// What becomes of a storage that the step made.
  enum class Fate { temporary, copied, lent };

  struct Made {
    std::shared_ptr<Storage> storage;
    Fate fate = Fate::temporary;
  };
  /// The bytes of an outside storage that one operand spans, as a part of an input.
  struct Region {
    size_t input = 0, begin = 0;
  };
  struct InputUse {
    bool is_likely_to_move = false;           // to another address by the next call, as an argument is
    std::shared_ptr<const Layout> gaps = {};  // of its one operand, if that leaves out some of its bytes
  };
  /// What was in force from one call on.
  struct Context {
    size_t first_call;
    Origin origin;
    ForcedKernels forced;
  };

  /// The calls, and then all the rest that a plan depends on, as integers. Two recordings with equal words differ only
  /// in their bindings. A call is:
  ///
  ///     op, count of inputs, count of outputs, operands..., attributes
  ///
  /// An operand is 0 if it is undefined, else its place (1 + a region, or -1 - a made storage), dtype, offset, rank,
  /// sizes and strides. The attributes are `has_numbers` and the dtypes of the call's numbers, each after its count;
  /// or the address of their type, their size, and their bytes.
  std::vector<int64_t> words;
  static constexpr int64_t has_numbers = -1;
  static size_t words_for(size_t bytes) { return (bytes + sizeof(int64_t) - 1) / sizeof(int64_t); }

  size_t calls = 0;
  uint64_t hash_of_ops = 0;  // the same for other shapes
  std::vector<Context> contexts;
  std::vector<Made> made;
  std::vector<Region> regions;
  Binding binding;
  std::vector<InputUse> uses;  // one for each input

  /// How many random draws the step takes, and the made storage in which each device finds the first.
  uint64_t draws = 0;
  std::vector<size_t> random_bases;
  /// Two inputs clash, so no call may be moved or fused.
  bool has_hidden_overlap = false;
};

}  // namespace kiln::detail
