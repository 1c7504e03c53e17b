#include <list>
#include <unordered_map>
#include <unordered_set>

#include "kiln/detail/trace.h"
#include "kiln/kernel.h"
#include "sampling/token_ops.h"

namespace kiln {
namespace {

struct Request {
  std::string id;
  Tensor counts;
  Tensor prompt_mask = {};

  bool is_started() const { return prompt_mask.defined(); }
};

using IdSet = std::unordered_set<std::string_view>;

}  // namespace

class TokenCountPool::Requests {
 public:
  Requests(int64_t vocabulary, Device device, int64_t capacity)
      : vocabulary_(vocabulary), device_(device), capacity_(capacity) {}

  int64_t vocabulary() const { return vocabulary_; }
  int64_t capacity() const { return capacity_; }
  Tensor zeroed_row(DType dtype) const { return zeros({1, vocabulary_ + 1}, {dtype, device_}); }

  const Request* find(const std::string& id) const {
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? nullptr : &*found->second;
  }

  const Request& started(const char* function, const std::string& id) const {
    const Request* request = find(id);
    require_in(function, request != nullptr && request->is_started(), "request '", id,
               "' was not started with add_prompt, or was evicted or released since (the capacity is ", capacity_, ")");
    return *request;
  }

  void check_device(const char* function, const char* name, const Tensor& tensor) const {
    require_in(function, tensor.defined(), name, " is undefined");
    require_in(function, tensor.device() == device_, name, " is on ", tensor.device(), " but the pool is on ", device_);
  }

  void check_tokens(const char* function, const Tensor& tokens) const {
    check_device(function, "tokens", tokens);
    require_in(function, tokens.dtype() == DType::i64, "tokens is ", tokens.dtype(), " but must be i64");
  }

  /// Makes these the newest, in place of any of the same id, then evicts the oldest that are not `spared`.
  void admit(std::list<Request> arrivals, const IdSet& spared) {
    while (!arrivals.empty()) {
      erase(arrivals.front().id);
      by_id_.emplace(arrivals.front().id, arrivals.begin());
      by_age_.splice(by_age_.end(), arrivals, arrivals.begin());
    }
    for (auto next = by_age_.begin(); std::ssize(by_age_) > capacity_;) {
      const Request& oldest = *next++;
      if (!spared.contains(oldest.id)) erase(oldest.id);
    }
  }

  void start(const std::string& id, const Tensor& prompt_mask) { by_id_.at(id)->prompt_mask = prompt_mask; }

  bool erase(const std::string& id) {
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) return false;
    const auto place = found->second;
    by_id_.erase(found);
    by_age_.erase(place);
    return true;
  }

  void clear() {
    by_id_.clear();
    by_age_.clear();
  }

  TokenCountPoolStatus status() const {
    std::vector<std::string> ids;
    ids.reserve(by_age_.size());
    for (const Request& request : by_age_) ids.push_back(request.id);
    return {std::ssize(by_age_), capacity_, std::move(ids), {1, vocabulary_ + 1}, DType::i32, device_};
  }

 private:
  int64_t vocabulary_;
  Device device_;
  int64_t capacity_;
  std::list<Request> by_age_;
  std::unordered_map<std::string_view, std::list<Request>::iterator> by_id_;  // its keys lie in the list
};

TokenCountPool::TokenCountPool(int64_t vocabulary, Device device, const TokenCountPoolOptions& options) {
  require_in("TokenCountPool", vocabulary > 0 && vocabulary <= INT32_MAX, "vocabulary is ", vocabulary,
             " but must be from 1 to ", INT32_MAX);
  require_in("TokenCountPool", options.capacity > 0, "capacity is ", options.capacity, " but must be at least 1");
  requests_ = std::make_unique<Requests>(vocabulary, device, options.capacity);
}

TokenCountPool::TokenCountPool(TokenCountPool&&) noexcept = default;
TokenCountPool& TokenCountPool::operator=(TokenCountPool&&) noexcept = default;
TokenCountPool::~TokenCountPool() = default;

/// Which rows a call means is decided on the host, and a replay would not decide it again.
TokenCountPool::Requests& TokenCountPool::requests(const char* function) const {
  detail::forbid_in_trace(function);
  require_in(function, requests_ != nullptr, "the pool was moved from");
  return *requests_;
}

TensorList TokenCountPool::request(const std::vector<std::string>& ids) {
  constexpr const char* function = "TokenCountPool::request";
  Requests& all = requests(function);
  const IdSet asked(ids.begin(), ids.end());
  require_in(function, std::ssize(asked) <= all.capacity(), "asks for ", asked.size(),
             " distinct ids but the capacity is ", all.capacity());
  std::list<Request> arrivals;
  IdSet seen;
  for (const std::string& id : ids) {
    if (all.find(id) == nullptr && seen.insert(id).second) arrivals.push_back({id, all.zeroed_row(DType::i32)});
  }
  all.admit(std::move(arrivals), asked);

  TensorList rows;
  rows.reserve(ids.size());
  for (const std::string& id : ids) rows.push_back(all.find(id)->counts);
  return rows;
}

void TokenCountPool::add_prompt(const std::string& id, const Tensor& tokens) {
  constexpr const char* function = "TokenCountPool::add_prompt";
  Requests& all = requests(function);
  all.check_tokens(function, tokens);
  require_in(function, tokens.rank() == 1, "tokens is ", tokens.shape(), " but must be [n]");
  const Tensor mask = all.zeroed_row(DType::boolean);
  sampling::record_tokens_op().call({tokens.unsqueeze(0), mask});

  const Request* known = all.find(id);
  if (known == nullptr || known->is_started()) all.admit({{id, all.zeroed_row(DType::i32)}}, {id});
  all.start(id, mask);
}

void TokenCountPool::add_output(const std::vector<std::string>& ids, const Tensor& tokens) {
  constexpr const char* function = "TokenCountPool::add_output";
  const Requests& all = requests(function);
  all.check_tokens(function, tokens);
  require_in(function, (tokens.rank() == 1 || tokens.rank() == 2) && tokens.size(0) == std::ssize(ids), "tokens is ",
             tokens.shape(), " but must be [", ids.size(), "] or [", ids.size(), ", n], a row for each id");
  TensorList inputs{tokens.rank() == 1 ? tokens.unsqueeze(1) : tokens};
  for (const std::string& id : ids) inputs.push_back(all.started(function, id).counts);
  sampling::record_tokens_op().call(std::move(inputs));
}

bool TokenCountPool::release(const std::string& id) { return requests("TokenCountPool::release").erase(id); }

void TokenCountPool::clear() { requests("TokenCountPool::clear").clear(); }

TokenCountPoolStatus TokenCountPool::status() const { return requests("TokenCountPool::status").status(); }

Tensor apply_penalties(const Tensor& logits, const TokenCountPool& pool, const std::vector<std::string>& ids,
                       const Penalties& penalties) {
  constexpr const char* function = "apply_penalties";
  const TokenCountPool::Requests& all = pool.requests(function);
  all.check_device(function, "logits", logits);
  const Shape wanted{std::ssize(ids), all.vocabulary()};
  require_in(function, logits.shape() == wanted, "logits is ", logits.shape(), " but must be [ids, vocabulary], here ",
             wanted);
  TensorList inputs{logits.detach()};
  for (const std::string& id : ids) {
    const Request& request = all.started(function, id);
    inputs.push_back(request.counts);
    inputs.push_back(request.prompt_mask);
  }
  return sampling::apply_penalties_op()(std::move(inputs), penalties);
}

}  // namespace kiln
