#include "replicas.h"

#include <sstream>

#include "kiln/detail/tensor_access.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "kiln/random.h"

namespace kiln::detail {
namespace {

/// An entry for each tensor, ended by a zero.
std::string describe(const nn::Module& model) {
  std::ostringstream text;
  const auto add = [&](const char* kind, const nn::NamedTensor& entry) {
    const Tensor& tensor = entry.tensor;
    text << kind << " \"" << entry.name << "\", " << tensor.dtype() << ' ' << tensor.shape();
    if (!tensor.is_contiguous()) text << " with its dimensions in the order " << memory_order(tensor);
    text << '\0';
  };
  for (const nn::NamedTensor& entry : model.named_parameters())
    add(entry.tensor.requires_grad() ? "the parameter" : "the frozen parameter", entry);
  for (const nn::NamedTensor& entry : model.named_buffers()) add("the buffer", entry);
  return text.str();
}

std::string next_entry(std::istream& entries) {
  std::string entry;
  return std::getline(entries, entry, '\0') ? entry : "nothing more";
}

}  // namespace

void require_same_model(Ranks& ranks, const nn::Module& model) {
  const std::vector<std::string> models = ranks.gather("making a DataParallel", describe(model));
  for (int rank = 1; rank < ranks.size(); ++rank) {
    if (models[rank] == models[0]) continue;
    std::istringstream ours(models[0]), theirs(models[rank]);
    std::string our, their;
    while (our == their) our = next_entry(ours), their = next_entry(theirs);
    fail("DataParallel: rank ", rank, " has another model: it has ", their, " where rank 0 has ", our);
  }
}

void share_weights(Ranks& ranks, const nn::Module& model) {
  if (ranks.size() == 1) return;
  const NoGrad no_grad;
  for (const TensorList& tensors : {model.parameters(), model.buffers()}) {
    for (const Tensor& tensor : tensors) {
      const bool is_root = ranks.rank() == 0;
      const Tensor sent = is_root ? tensor.to(Device::cpu()).contiguous() : empty(tensor.shape(), {tensor.dtype()});
      ranks.broadcast("sharing the weights", {static_cast<std::byte*>(sent.raw_data()), sent.nbytes()});
      if (!is_root) tensor.copy_(sent);
    }
  }
}

void with_shared_random_state(Ranks& ranks, const std::string& doing, const std::function<void()>& draw) {
  if (ranks.size() == 1) return draw();                  // other threads may be drawing
  constexpr uint64_t seed_spacing = 0x9E3779B97F4A7C15;  // far from the seeds that people choose
  RandomState state = random_state();
  ranks.broadcast(doing, std::as_writable_bytes(std::span(&state, 1)));
  set_random_state(state);
  draw();
  state = random_state();
  state.seed += seed_spacing * static_cast<uint64_t>(ranks.rank());
  set_random_state(state);
}

}  // namespace kiln::detail
