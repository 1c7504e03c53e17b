#pragma once

#include <random>

#include "support/support.h"

namespace kiln::test {

/// A step made up from a seed: elementwise ops over views, casts, dropout, writes in place and shared weights, then a
/// backward pass and an update. Two of one seed start alike and do the same.
class RandomProgram {
 public:
  /// Unless it `rounds`, its ops have one right answer. If it does, it has no jumps, but has functions whose last bit
  /// depends on the kernel, and linear layers, under autocast for every other seed.
  RandomProgram(unsigned seed, Device device, bool rounds) : seed_(seed), device_(device), rounds_(rounds) {
    std::mt19937 random(seed);
    rows_ = std::array{1, 3, 8, 70}[random() % 4];
    columns_ = std::array{1, 5, 16, 24}[random() % 4];
    manual_seed(seed);
    for (const Shape& shape : {Shape{rows_, columns_}, Shape{columns_}, Shape{rows_, 1}, Shape{}})
      weights_.push_back(randn(shape, {.device = device}).requires_grad_());
    weights_.push_back((randn({columns_, columns_}, {.device = device}) * 0.2).requires_grad_());
    state_ = randn({rows_ + 1, columns_}, {.device = device});
  }

  /// From now on the host code does something else at each call, and `change` alters what it captured.
  void start_changing() {
    changes_ = true;
    data_ = randn({rows_ + 9, columns_ + 1}, {.device = device_});
    carried_ = make_argument();
    offset_ = make_argument();
  }

  void change(unsigned call) {
    std::mt19937 random(seed_ * 100 + call);
    calls_ = call;
    if (random() % 2 == 0) number_ = 0.25 * static_cast<double>(random() % 8);
    if (random() % 3 == 0) offset_ = make_argument();
    if (random() % 4 == 0) flag_ = !flag_;
    if (random() % 4 == 0) weights_[1] = randn({columns_}, {.device = device_}).requires_grad_();
    if (random() % 4 == 0) weights_[2].requires_grad_(!weights_[2].requires_grad());
    if (random() % 4 == 0) state_ = state_.clone();
  }

  Tensor make_argument() const { return randn({rows_, columns_}, {.device = device_}); }

  TensorList step(const Tensor& x) { return learn(forward(x)); }

  /// The loss, and two other results.
  TensorList forward(const Tensor& x) {
    random_.seed(seed_);
    values_ = {x * 1, weights_[0]};
    buffers_ = {x, state_.slice(0, 0, rows_), state_.slice(0, 1), zeros({rows_, columns_}, x.options())};
    {
      const Autocast autocast(rounds_ && seed_ % 2 == 0 ? std::optional(DType::bf16) : std::nullopt);
      for (int i = 0; i < 24; ++i) {
        if (below(4) == 0) write_in_place();
        values_.push_back(changes_ && below(3) == 0 ? changing_value() : next_value());
      }
    }
    const Tensor last = values_.back().to(DType::f32), other = pick();
    const Tensor loss = mean(squash(last + other + weights_[0]));
    kept_ = pick().detach();
    if (changes_) carried_ = squash(carried_ + pick().detach().to(DType::f32));
    TensorList results = {loss, pick().detach(), buffers_[below(4)] + 0};
    values_.clear();
    buffers_.clear();
    return results;
  }

  TensorList learn(const TensorList& results) {
    if (below(2) == 0) {
      for (const Tensor& weight : weights_) weight.set_grad(below(2) == 0 ? Tensor() : zeros_like(weight));
    }
    results[0].backward();
    const NoGrad no_grad;
    for (const Tensor& weight : weights_) {
      if (weight.grad().defined() && calls_ % 3 != 2) weight -= weight.grad() * (0.1 / (1 + calls_));
    }
    return results;
  }

  /// Copies of all that a step changes, apart from its argument.
  TensorList snapshot() const {
    TensorList copies = {state_.clone(), kept_.clone()};
    if (changes_) copies.push_back(carried_);
    for (const Tensor& weight : weights_) {
      copies.push_back(weight.detach().clone());
      if (weight.grad().defined()) copies.push_back(weight.grad().clone());
    }
    return copies;
  }

 private:
  size_t below(size_t count) { return random_() % count; }

  Tensor squash(const Tensor& x) const { return rounds_ ? tanh(x) : x / (abs(x) + 1); }

  /// Mostly a recent one, so that chains form.
  Tensor pick() { return values_[values_.size() - 1 - below(below(3) == 0 ? values_.size() : 2)]; }

  Tensor changing_value() {
    const Tensor a = pick(), b = pick();
    switch (below(8)) {
      case 0: return a * number_;
      case 1: return a + carried_;
      case 2: return a - offset_;
      case 3: return flag_ ? squash(a) : a + b;
      case 4: return a + data_.slice(0, calls_, calls_ + rows_).slice(1, 1);
      case 5: return a + full({columns_}, number_, a.options());
      case 6: return a + tensor<double>({number_}).to(device_).to(a.dtype());
      default: return rounds_ ? a - calls_ : where(a > number_, a, b);
    }
  }

  Tensor next_value() {
    const Tensor a = pick(), b = pick();
    switch (below(rounds_ ? 20 : 17)) {
      case 0: return a + b;
      case 1: return a * squash(b);
      case 2: return a - weights_[below(4)];
      case 3: return (rounds_ ? sigmoid(a) : squash(a)) * weights_[below(4)].to(a.dtype());
      case 4: return relu(a);
      case 5: return (rounds_ ? gelu(a) : abs(a)) * 0.5 + 0.25;
      case 6: return rounds_ ? maximum(a, b) : where(a > 0.1, b, a);
      case 7: return rounds_ ? a : a.to(std::array{DType::f32, DType::bf16, DType::f16, DType::f64}[below(4)]);
      case 8: return dropout(a, 0.25);
      case 9: return squash(a.reshape({-1})).view(a.shape());
      case 10: return (a.transpose(0, 1).contiguous() * 0.75).transpose(0, 1);
      case 11: return a + b.select(0, rows_ - 1);
      case 12: return a.clone();
      case 13: return a + buffers_[below(4)].clone();
      case 14: return squash(a) - squash(a) * full({columns_}, 0.3, a.options());
      case 15: return a - mean(b, 1).unsqueeze(1);
      case 16: return rounds_ ? -a : a + (b < 0).to(DType::i32) * 2;
      default: return linear(a, weights_[4], weights_[1]);
    }
  }

  void write_in_place() {
    const NoGrad no_grad;
    const Tensor target = buffers_[below(4)], other = buffers_[below(4)], value = squash(pick());
    switch (below(7)) {
      case 0: target += value; break;
      case 1: target *= 0.5; break;
      case 2: target.copy_(value); break;
      case 3: target.fill_(static_cast<double>(below(2))); break;
      case 4: target.select(1, 0).copy_(value.select(1, columns_ - 1)); break;
      case 5: target.copy_(other); break;
      default: target -= other.select(0, 0) * 0.5;
    }
  }

  unsigned seed_;
  Device device_;
  bool rounds_;
  int64_t rows_, columns_;
  std::mt19937 random_;  // NOLINT(bugprone-random-generator-seed): each step seeds it
  TensorList weights_, values_, buffers_;
  Tensor state_, kept_;

  bool changes_ = false, flag_ = false;
  int64_t calls_ = 0;
  double number_ = 1;
  Tensor data_, carried_, offset_;
};

}  // namespace kiln::test
