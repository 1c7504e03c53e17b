#pragma once

#include <cstddef>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "kiln/nn/module.h"

namespace kiln::detail {
[[noreturn]] void fail_module_index(size_t index, size_t size);
}

namespace kiln::nn {

/// Holds modules of type `M`, or derived from it, as children named "0", "1" and so on. Their owner calls them:
///
///     nn::ModuleList<Block>& blocks = add_module("blocks", nn::ModuleList<Block>(6, [] { return Block(384); }));
///     for (Block& block : blocks) x = block(x, mask);
template <class M = Module>
class ModuleList : public Module {
 public:
  /// Walks the modules in order.
  class Iterator {
   public:
    using value_type = M;
    using difference_type = std::ptrdiff_t;

    Iterator() = default;
    M& operator*() const { return **place_; }
    Iterator& operator++() { return *this = Iterator(place_ + 1); }
    Iterator operator++(int) { return Iterator(place_++); }
    bool operator==(const Iterator&) const = default;

   private:
    friend class ModuleList;
    explicit Iterator(M* const* place) : place_(place) {}

    M* const* place_ = nullptr;
  };

  ModuleList() = default;

  /// The results of `count` calls of `make`.
  template <class Make>
  ModuleList(size_t count, Make make) {
    while (size() < count) append(make());
  }

  /// Adds a last module.
  template <class Derived>
  Derived& append(Derived module) {
    static_assert(std::is_base_of_v<M, Derived>, "this list holds modules of another type");
    Derived& child = add_module(std::to_string(size()), std::move(module));
    modules_.push_back(&child);
    return child;
  }

  /// Puts another module in place of module `index`, which it destroys. See `nn::replace`.
  template <class Derived>
  Derived& replace(size_t index, Derived module) {
    Derived& child = replace_module((*this)[index], std::move(module));
    modules_[index] = &child;
    return child;
  }

  /// The number of modules.
  size_t size() const { return modules_.size(); }
  /// Module `index`; an error if there is none.
  M& operator[](size_t index) const {
    if (index >= size()) detail::fail_module_index(index, size());
    return *modules_[index];
  }
  /// The modules as a range.
  Iterator begin() const { return Iterator(modules_.data()); }
  Iterator end() const { return Iterator(modules_.data() + size()); }

 private:
  using Module::add_module;  // a child added so would not be in the list

  std::vector<M*> modules_;
};

}  // namespace kiln::nn
