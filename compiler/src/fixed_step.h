#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "recording.h"

namespace kiln::detail {

/// All that a fixed step's host code could have seen of one argument.
struct ArgumentSignature {
  bool defined = false;
  Layout layout = {};  // without its offset
  bool requires_grad = false;
  bool is_leaf = true;
  size_t first_place = 0;            // of this tensor among the arguments
  std::vector<uint64_t> hooks = {};  // their ids

  static std::vector<ArgumentSignature> of(const TensorList& arguments);
  friend bool operator==(const ArgumentSignature&, const ArgumentSignature&) = default;
};

/// Does in a few loops what the host code of a fixed step did: it finds the inputs, and sets the gradients and results.
class FixedStep {
 public:
  bool fits(const std::vector<ArgumentSignature>& signature, const TensorList& arguments) const;
  /// Whether a tensor that the step used is gone, so that it can never fit again.
  bool is_dead() const;

  /// An error if an argument shares memory that is written.
  Binding bind(const TensorList& arguments) const;
  /// Drops the gradients that the step replaces unread, and raises the versions of what it writes.
  void begin(const Binding& binding, const TensorList& arguments) const;
  /// After the replay: sets the gradients, and gives the results.
  TensorList end(const Binding& binding, const TensorList& arguments) const;

 private:
  friend class FixedRecorder;

  /// A tensor over one of the binding's outputs; -1 for an undefined one.
  struct Product {
    int output = -1;
    Layout layout = {};
  };
  struct GradientUse {
    Tensor leaf;        // undefined where the leaf is an argument
    int argument = -1;  // which one, then
    bool is_read = false;
    std::optional<Layout> before = {};  // of the gradient that it read, without its offset
    bool is_replaced = false;
    Product after = {};

    const Tensor& leaf_in(const TensorList& arguments) const { return argument >= 0 ? arguments[argument] : leaf; }
  };
  /// Where an input comes from: an argument, a gradient or else a captured tensor.
  struct Source {
    int argument = -1, gradient = -1;
    std::weak_ptr<Storage> captured = {};
    size_t begin = 0, bytes = 0;  // in an argument or a gradient, from its first element
    bool is_written = false;
  };
  struct Output {
    Device device;
    size_t bytes;
    std::shared_ptr<Storage> kept;  // if the host code holds it; else each call has a new one
  };

  std::vector<ArgumentSignature> signature_;
  std::vector<std::function<bool()>> guards_;
  std::vector<Source> sources_;
  std::vector<Output> outputs_;
  std::vector<GradientUse> gradients_;
  std::vector<Product> results_;
  TensorList constants_;
};

}  // namespace kiln::detail
