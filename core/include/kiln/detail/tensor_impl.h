#pragma once

#include <atomic>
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

  // What the tape needs to record a write in place: see autograd/src/writes.cpp.
  std::shared_ptr<TensorImpl> base;           // of a view made with gradients on: the tensor that its chain began at
  std::weak_ptr<TensorImpl> cut_from;         // the same for a view made with them off
  bool is_opaque = false;                     // a view whose gradient is not simply that of its elements of the base
  std::atomic<uint32_t> view_count = 0;       // how many have this tensor as their base
  std::atomic<uint32_t> recorded_writes = 0;  // of a view: how many of its base's its `entry` allows for

  ~TensorImpl() { leave_base(); }

  /// A base that was moved, as a module's tensors can be, has left its views behind.
  bool has_base() const { return base != nullptr && base->storage == storage; }
  bool is_behind() const { return has_base() && recorded_writes != base->recorded_writes; }
  void leave_base() {
    if (base == nullptr) return;
    --base->view_count;
    base.reset();
    is_opaque = false;
  }
};

[[noreturn]] void fail_undefined_tensor();

}  // namespace kiln::detail
