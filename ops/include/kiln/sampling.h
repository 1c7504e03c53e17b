#pragma once

#include <string>
#include <vector>

#include "kiln/tensor.h"

namespace kiln {

/// How strongly `apply_penalties` steers a sampler away from tokens that it has seen. The defaults change nothing.
struct Penalties {
  double repetition = 1;  ///< Above 0. Divides a seen token's logit if that is positive, else multiplies it.
  double frequency = 0;   ///< Subtracted for each time that a token is in the output.
  double presence = 0;    ///< Subtracted once if a token is in the output.
};

/// Options of `TokenCountPool`.
struct TokenCountPoolOptions {
  int64_t capacity = 20;  ///< How many requests it holds before the oldest must go.
};

/// What a `TokenCountPool` holds.
struct TokenCountPoolStatus {
  int64_t count = 0;
  int64_t capacity = 0;
  std::vector<std::string> ids;  ///< Oldest first.
  Shape shape;                   ///< Of each row, as are the dtype and the device.
  DType dtype = DType::i32;
  Device device;
};

/// A sampler's cache of token counts, so that a step never recounts a request's history. Each request has an i32 row
/// [1, vocabulary + 1], whose last bin counts the padding token `vocabulary`, and a mask of its prompt's tokens.
///
/// Tokens are i64, on the pool's device. A call that throws changes nothing. A GPU skips a token out of range, and
/// reports it by the next synchronisation. A pool is for one thread at a time, outside compiled steps.
class TokenCountPool {
 public:
  explicit TokenCountPool(int64_t vocabulary, Device device = {}, const TokenCountPoolOptions& options = {});
  TokenCountPool(const TokenCountPool&) = delete;
  TokenCountPool& operator=(const TokenCountPool&) = delete;
  TokenCountPool(TokenCountPool&&) noexcept;
  TokenCountPool& operator=(TokenCountPool&&) noexcept;
  ~TokenCountPool();

  /// The rows of these requests, in order; missing ones are made, zeroed. At capacity the oldest row that is not asked
  /// for goes. A row follows its request until that is evicted, released or started again, and then keeps its values.
  TensorList request(const std::vector<std::string>& ids);
  /// Starts a request with the prompt `tokens` [n], where n may be 0. One that was started before begins afresh.
  void add_prompt(const std::string& id, const Tensor& tokens);
  /// Counts `tokens`, [ids] or [ids, n], as output of these requests; an error if one is not started, or was evicted.
  void add_output(const std::vector<std::string>& ids, const Tensor& tokens);
  /// Forgets a request, and tells whether the pool held it.
  bool release(const std::string& id);
  /// Forgets every request.
  void clear();
  /// What the pool holds.
  TokenCountPoolStatus status() const;

 private:
  friend Tensor apply_penalties(const Tensor& logits, const TokenCountPool& pool, const std::vector<std::string>& ids,
                                const Penalties& penalties);
  class Requests;

  Requests& requests(const char* function) const;

  std::unique_ptr<Requests> requests_;
};

/// Logits [ids, vocabulary] with the repetition, frequency and presence penalties of each row's request applied, in
/// that order; an error if a request is not started, or was evicted. The result has no gradient.
Tensor apply_penalties(const Tensor& logits, const TokenCountPool& pool, const std::vector<std::string>& ids,
                       const Penalties& penalties);

/// Options of `sample_tokens`, which apply in this order.
struct SamplingOptions {
  double temperature = 1;  ///< Divides the logits. 0 takes the likeliest token, and no random draw.
  int64_t top_k = 0;       ///< Keeps only so many of the likeliest tokens; 0 keeps all.
  double top_p = 1;        ///< Of those, keeps the fewest, and at least one, whose probabilities add up to this.
};

/// Draws a token from each row of logits [n, vocabulary], as i64 [n] on their device, with no wait for a GPU. A logit
/// of minus infinity is never drawn. Apply penalties first.
Tensor sample_tokens(const Tensor& logits, const SamplingOptions& options = {});

}  // namespace kiln
