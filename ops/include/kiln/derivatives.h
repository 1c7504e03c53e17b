#pragma once

#include <functional>
#include <vector>

#include "kiln/tensor.h"

/// Derivatives of functions. Each of these calls its function once, and changes no `Tensor::grad`. The inputs are
/// floating, and need not require a gradient. Where an output does not depend on an input, the derivative is zeros.
namespace kiln {

/// A function of one tensor.
using TensorFunction = std::function<Tensor(const Tensor&)>;
/// A function of several.
using TensorListFunction = std::function<TensorList(const TensorList&)>;

/// Options of `vjp`, `jvp` and `hessian`.
struct DerivativeOptions {
  bool create_graph = false;  ///< Record the results' own computation, so that a loss can be made of them.
};

/// Options of `jacobian` and `batch_jacobian`.
struct JacobianOptions {
  bool create_graph = false;  ///< Record the results' own computation, so that a loss can be made of them.
  /// Take a pass for each element of the inputs, and not of the outputs. The function needs second derivatives.
  bool forward_mode = false;
};

/// What a function gave, and the products with its Jacobian.
template <class Tensors>
struct OutputAndProduct {
  Tensors output, product;
};

/// `v`, in the output's shape, times the Jacobian: the gradient of sum(v * function(x)), in x's shape.
/// `v` may be left out if the output has one element.
OutputAndProduct<Tensor> vjp(const TensorFunction& function, const Tensor& x, const Tensor& v = {},
                             const DerivativeOptions& options = {});
/// The same with a `v` for each output, and a product for each input.
OutputAndProduct<TensorList> vjp(const TensorListFunction& function, const TensorList& inputs, const TensorList& v = {},
                                 const DerivativeOptions& options = {});

/// The Jacobian times `v`, in x's shape: how the output changes as x moves along `v`. `v` may be left out if x has one
/// element. It differentiates the backward pass, so the function needs second derivatives.
OutputAndProduct<Tensor> jvp(const TensorFunction& function, const Tensor& x, const Tensor& v = {},
                             const DerivativeOptions& options = {});
/// The same with a `v` for each input, and a product for each output.
OutputAndProduct<TensorList> jvp(const TensorListFunction& function, const TensorList& inputs, const TensorList& v = {},
                                 const DerivativeOptions& options = {});

/// The derivative of each output element by each of x, as [the output's shape..., x's shape...].
Tensor jacobian(const TensorFunction& function, const Tensor& x, const JacobianOptions& options = {});
/// The same for each output, and within that for each input.
std::vector<TensorList> jacobian(const TensorListFunction& function, const TensorList& inputs,
                                 const JacobianOptions& options = {});

/// The Jacobian of each row of a batch, as [rows, an output row's shape..., an input row's shape...], in one pass for
/// each element of a row. Each row of the output must depend only on that row of x, which batch norm in training
/// breaks.
Tensor batch_jacobian(const TensorFunction& function, const Tensor& x, const JacobianOptions& options = {});

/// The second derivatives of a function that gives one number, as [x's shape..., x's shape...].
Tensor hessian(const TensorFunction& function, const Tensor& x, const DerivativeOptions& options = {});
/// The same for each pair of inputs.
std::vector<TensorList> hessian(const std::function<Tensor(const TensorList&)>& function, const TensorList& inputs,
                                const DerivativeOptions& options = {});

}  // namespace kiln
