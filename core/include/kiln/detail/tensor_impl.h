#pragma once

#include <memory>

#include "kiln/device.h"
#include "kiln/dtype.h"
#include "kiln/shape.h"

namespace kiln::detail {

struct GradHooks;
class Storage;
class TapeEntry;
struct TensorAccess;
struct TensorImpl;

/// How a tensor reads its storage.
struct Layout {
  Shape shape;
  Strides strides;
  int64_t offset = 0;
  DType dtype = DType::f32;
  Device device;

  friend bool operator==(const Layout&, const Layout&) = default;
};

/// A module's place for one parameter, which assignment can give to another tensor.
struct ParameterSlot : std::enable_shared_from_this<ParameterSlot> {
  std::weak_ptr<TensorImpl> weight;  // the last leaf that it held
  bool is_frozen = false;            // whether that one was
};

/// What all copies of one Tensor handle share.
struct TensorImpl : Layout {
  std::shared_ptr<Storage> storage;

  bool requires_grad = false;
  bool is_parameter = false;         // of a module, now or once
  bool has_optimizer = false;        // now or once
  int output_index = 0;              // which output of `entry` this is
  std::shared_ptr<TapeEntry> entry;  // null for a leaf
  std::shared_ptr<TensorImpl> grad;
  std::shared_ptr<GradHooks> hooks;          // a leaf's; those of a result are in its entry
  std::shared_ptr<ParameterSlot> left_slot;  // where another weight has taken its place
};

[[noreturn]] void fail_undefined_tensor();

}  // namespace kiln::detail
