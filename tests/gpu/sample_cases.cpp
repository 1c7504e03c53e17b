// Each op's samples, and the longer ones that `check_op` derives from them, by each kernel that takes them.
#include <kiln/detail/dispatch.h>
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

#include <algorithm>

#include "cases.h"
#include "src/check_op/checker.h"

namespace kiln::test {
namespace {

using checking::Placement;
using detail::concat;

/// How a sample is put on the GPU.
struct Form {
  DType dtype;
  Placement placement = Placement::plain;
  bool tf32 = true;
};

const std::vector<Form> usual_forms = {{DType::f32}, {DType::bf16}};

std::vector<Form> all_forms() {
  std::vector<Form> forms = {{DType::f16}, {DType::f64}, {DType::f32, Placement::plain, false}};
  for (const Placement placement : {Placement::plain, Placement::offset, Placement::padded, Placement::transposed}) {
    for (const Form& usual : usual_forms) forms.push_back({usual.dtype, placement});
  }
  return forms;
}

/// Gives the number of elements in the results, or nothing if the op refuses the sample.
std::optional<int64_t> visit_forms(const Op& op, const Sample& sample, const std::vector<Form>& forms,
                                   const std::string& name, Case::Kind kind, const VisitCase& visit) {
  std::optional<int64_t> elements;
  for (const Form& form : forms) {
    set_allow_tf32(form.tf32);
    const TensorList inputs = checking::in_dtype(sample, form.dtype).inputs;
    const auto call =
        checking::try_infer(op, checking::stand_ins(inputs, {form.placement}, Device::cuda()), sample.attrs);
    if (!call) continue;
    elements = 0;
    for (const Tensor& output : call->outputs()) *elements += output.defined() ? output.numel() : 0;
    for (const Kernel& kernel : op.kernels()) {
      const bool is_dense = form.placement == Placement::plain || form.placement == Placement::offset;
      if (kernel.device != DeviceType::cuda || !(kernel.strided || is_dense)) continue;
      const auto run = [&] {
        if (!checking::would_run(kernel, *call)) return;  // asked only here, since a library may have to make a plan
        const ForceKernel force(op.name(), kernel.name);
        TensorList on_gpu = inputs;
        for (Tensor& x : on_gpu) x = x.defined() ? checking::placed(x, form.placement, Device::cuda()) : x;
        op.call(on_gpu, sample.attrs);
      };
      const char* const precision = form.tf32 ? "" : " without TF32";
      visit(
          {concat(name, ", ", form.dtype, precision, ", ", name_of(form.placement), ", by ", kernel.name), kind, run});
    }
  }
  set_allow_tf32(true);
  return elements;
}

/// The op and some work on its result, which `compile` may join.
void visit_compiled(const Op& op, const Sample& sample, DType dtype, const VisitCase& visit) {
  const TensorList inputs = checking::in_dtype(sample, dtype).inputs;
  if (!checking::try_infer(op, checking::stand_ins(inputs, {}, Device::cuda()), sample.attrs)) return;
  const auto run = [&] {
    const TensorList on_gpu = checking::placed(inputs, Device::cuda());
    compile([&] {
      TensorList results = op.call(on_gpu, sample.attrs);
      if (!results.empty() && results[0].defined()) results[0] = results[0] * 2;
      return results;
    })();
  };
  visit({concat("compiled, ", dtype), Case::Kind::generated, run});
}

void visit_op(const Op& op, const VisitCase& visit) {
  manual_seed(1);
  const std::vector<Sample> samples = op.record().samples();
  for (size_t i = 0; i < samples.size(); ++i) {
    const std::string name = concat("sample ", i);
    const auto elements = visit_forms(op, samples[i], all_forms(), name, Case::Kind::given, visit);
    if (!elements || op.record().has_fixed_samples || (op.record().elementwise && i > 0)) continue;
    checking::derive_samples(samples[i].inputs, *elements, {}, [&](const checking::Derived& derived) {
      return visit_forms(op, {derived.inputs, samples[i].attrs}, usual_forms, concat(name, ' ', derived.how),
                         Case::Kind::derived, visit);
    });
  }
  // Elementwise ops differ only in their arithmetic, which touches no memory.
  const auto joins = [](const Kernel& kernel) {
    return kernel.device == DeviceType::cuda && (kernel.may_fuse || kernel.has_epilogue);
  };
  if (op.record().elementwise || std::ranges::none_of(op.kernels(), joins)) return;
  visit_compiled(op, samples.front(), DType::f32, visit);
  visit_compiled(op, samples.back(), DType::bf16, visit);
}

}  // namespace

std::vector<CaseGroup> sample_cases() {
  std::vector<CaseGroup> groups;
  for (const Op* op : all_ops()) {
    CaseGroup group{op->name(), [op](const VisitCase& visit) { visit_op(*op, visit); }};
    for (const Kernel& kernel : op->kernels()) {
      if (kernel.device == DeviceType::cuda) group.kernels.push_back(concat(op->name(), ' ', kernel.name));
    }
    if (!group.kernels.empty()) groups.push_back(std::move(group));
  }
  return groups;
}

}  // namespace kiln::test
