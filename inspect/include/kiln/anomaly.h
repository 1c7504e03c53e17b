#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "kiln/error.h"
#include "kiln/phase.h"
#include "kiln/shape.h"

namespace kiln {
namespace detail {
class LaunchObserver;
}

/// Where a NaN or an infinity first showed.
struct Anomaly {
  std::string op;
  std::string module;  ///< The path of the module that ran the op, or whose gradient it computed; may be empty.
  Phase phase = Phase::forward;
  std::string backward_of;  ///< The forward op in whose backward rule it ran; else empty.
  bool in_place = false;    ///< Whether `tensor` counts the op's inputs, of which it wrote one, and not its outputs.
  size_t tensor = 0;        ///< Which output, or input, holds the value.
  Shape index;              ///< The first such element, in row-major order.
  double value = 0;
  bool inputs_were_finite = true;  ///< For an elementwise op, those at that element.
};

/// What an `AnomalyMode` throws.
class AnomalyError : public Error {
 public:
  AnomalyError(const std::string& message, Anomaly anomaly)
      : Error(message), anomaly_(std::make_shared<const Anomaly>(std::move(anomaly))) {}

  /// The message's facts, as data.
  const Anomaly& anomaly() const { return *anomaly_; }

 private:
  std::shared_ptr<const Anomaly> anomaly_;  // shared, so that copying the exception cannot throw
};

/// Options of `AnomalyMode`.
struct AnomalyOptions {
  bool infinities = true;  ///< Whether infinities count, or NaNs alone.
};

/// Until the scope ends, checks what each of this thread's kernels writes, and throws an `AnomalyError` at the first
/// that computes a NaN, or an infinity from finite inputs. Filling with such a value, copying one, and passing on an
/// infinity are allowed. It waits for the GPU after each kernel, and compiled steps run kernel by kernel.
/// Of nested scopes, the innermost decides.
class AnomalyMode {
 public:
  explicit AnomalyMode(const AnomalyOptions& options = {});
  ~AnomalyMode();
  AnomalyMode(const AnomalyMode&) = delete;
  AnomalyMode& operator=(const AnomalyMode&) = delete;

 private:
  std::unique_ptr<detail::LaunchObserver> observer_;
};

}  // namespace kiln
