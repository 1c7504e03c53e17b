#pragma once

#include <algorithm>

#include "fusion.h"
#include "tiling.h"

/// What the writers of generated kernels share.
namespace kiln::detail {

/// The part of an array's offset that a row's or a column's number gives, as " + ..." terms.
std::string offset_along(const std::vector<Run>& runs, const char* index);

/// A reducer's functor, and the value that changes no result of a reduction.
const char* name_of(Formula::Reducer reducer);
std::string identity_of(const Formula::Node& reduction);

/// A whole source. `definitions` go into the namespace of device.cuh.
rtc::Source source_of(const std::vector<std::string>& headers, const std::vector<const Op*>& functors,
                      const std::string& definitions);

/// Where `item` is in the list, to which it is added if need be.
template <class T>
size_t place_in(std::vector<T>& list, const T& item) {
  const auto place = static_cast<size_t>(std::ranges::find(list, item) - list.begin());
  if (place == list.size()) list.push_back(item);
  return place;
}

/// Adds words and functors to a kernel. Each function gives the text by which the source names what it added.
class KernelWriter {
 protected:
  KernelWriter(std::vector<const Op*>& functors, FusedKernel& kernel)
      : functors_(functors), kernel_(kernel), first_word_(kernel.words.size()) {}

  std::string word(uint64_t contents);
  /// For the call's next input.
  std::string address_word();
  std::string number_word(Scalar value, DType compute);
  /// The first of those that `dropout_factor` in device.cuh describes.
  std::string dropout_words(const Formula::Node& node);
  /// The first of those that hold a check's `IndexError`.
  std::string error_words(const Formula::Node& node);
  /// The -0 that `Sum` must add to this node to round it; empty if it needs none.
  std::string rounding_zero(const Formula::Node& node);
  std::string functor_name(const Op* op);

 private:
  std::vector<const Op*>& functors_;
  FusedKernel& kernel_;
  size_t first_word_;
  std::string negative_zero_;
};

}  // namespace kiln::detail
