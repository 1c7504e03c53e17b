#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "kiln/io.h"
#include "kiln/nn/module.h"
#include "kiln/optim.h"

namespace kiln {

/// Saves and restores a training run as one safetensors file: a model, the random state and any other parts. It
/// refers to them, so they must outlive it.
///
///     const Checkpoint checkpoint(model, {{"optimizer", optimizer}, {"batches", batches}, {"best_loss", best_loss}});
///     if (resume) checkpoint.load(path);
///     ...
///     checkpoint.save(path);
class Checkpoint {
 public:
  /// The version of the format that `save` writes. `load` reads it and all before it.
  static constexpr int format_version = 2;

  /// A variable to save, under a name that is not empty, has no dot, and is not "random": an optimizer, a Scheduler,
  /// a GradScaler, Batches, another module, a Tensor, or an int, int64_t, float or double.
  class Part {
   public:
    template <class T>
    Part(std::string name, T& variable) : name_(std::move(name)), variable_(&variable) {
      static_assert(!std::is_const_v<T> || std::is_same_v<T, const Tensor>, "loading changes a part: drop its const");
    }

   private:
    friend class Checkpoint;

    std::string name_;
    std::variant<optim::Optimizer*, optim::Scheduler*, optim::GradScaler*, io::BatchesBase*, nn::Module*, const Tensor*,
                 int*, int64_t*, float*, double*>
        variable_;
  };

  explicit Checkpoint(nn::Module& model, std::vector<Part> parts = {});

  /// Writes the file as `io::save` does: whatever happens, `path` holds the old checkpoint or the new one, whole.
  /// `io::load_metadata` reads the options' metadata back. A run that has diverged is an error, and nothing is written:
  /// one with NaN or +infinity in a parameter, or with other such values that the file to be replaced did not have.
  /// Infinity in a buffer such as a mask is saved as it is.
  void save(const std::string& path, const io::SaveOptions& options = {}) const;

  /// Restores every part in place, so that compiled steps stay valid. An optimizer's state follows its parameters by
  /// name. If entries are missing, unexpected or misshapen, or hold values that their tensors cannot, the error lists
  /// them. After any error no part has changed.
  void load(const std::string& path) const;

 private:
  detail::TensorNames tensor_names() const;

  nn::Module* model_;
  std::vector<Part> parts_;
};

/// Options of `load_weights`.
struct LoadWeightsOptions {
  bool strict = true;       ///< If not, missing and unexpected entries are passed over. Misshapen ones never are.
  std::string prefix = {};  ///< Where the model is in a file that holds more, such as "state_dict" or "model.module".
};

/// The names that `load_weights` passed over.
struct SkippedWeights {
  std::vector<std::string> missing;     ///< In the model, but not in the file.
  std::vector<std::string> unexpected;  ///< In the file, but not in the model.
};

/// Loads only a model's parameters and buffers, from a checkpoint or from a plain file of weights, such as PyTorch
/// writes with `torch.save`. A tied weight needs only one of its names, and a batch norm no `num_batches_tracked`.
/// After an error the model has not changed.
SkippedWeights load_weights(nn::Module& model, const std::string& path, const LoadWeightsOptions& options = {});

}  // namespace kiln
