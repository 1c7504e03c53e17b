// Writes docs/ops.md from the registry, or checks it. The page is that of a build with everything. A build without
// CUDA, cuDNN or NCCL takes what it cannot know from the page as it stands, so any build can do both.
#include <kiln/kernel/op.h>
#include <kiln/kernel/require.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

namespace kiln {
namespace {

enum class Maker : uint8_t { user, function, rule, compiler };

const std::map<Maker, std::string> sections = {
    {Maker::user, "## Ops that you call\n\nEach is run by the function or method of its name.\n"},
    {Maker::function, "## Internal: parts of other functions\n"},
    {Maker::rule, "## Internal: made by backward rules\n"},
    {Maker::compiler, "## Internal: made by `compile`\n"},
};

struct Origin {
  Maker maker;
  std::string caller = {};
};

// The internal ops, but for those that are named after their forward op with "_grad".
const std::map<std::string, Origin> origins = {
    {"adam", {Maker::function, "`Adam`, `AdamW`"}},
    {"attention", {Maker::function, "`scaled_dot_product_attention`"}},
    {"clip_norm", {Maker::function, "`clip_grad_norm_`"}},
    {"clip_value", {Maker::function, "`clip_grad_value_`"}},
    {"copy", {Maker::function, "`copy_`, `clone`, `contiguous`, `to(dtype)`"}},
    {"dropout_bits", {Maker::function, "`scaled_dot_product_attention`"}},
    {"fill", {Maker::function, "`fill_`, `full`, `zeros`, `ones`"}},
    {"gelu_tanh", {Maker::function, "`gelu`"}},
    {"group_statistics", {Maker::function, "`group_norm`, `instance_norm`"}},
    {"huber", {Maker::function, "`huber_loss`, `smooth_l1_loss`"}},
    {"multinomial_scores", {Maker::function, "`multinomial`"}},
    {"multinomial_search", {Maker::function, "`multinomial`"}},
    {"polygamma", {Maker::function, "`digamma`"}},
    {"record_tokens", {Maker::function, "`TokenCountPool`"}},
    {"recurrence", {Maker::function, "`cumprod`"}},
    {"recurrent_steps", {Maker::function, "`LSTM`, `GRU`"}},
    {"sgd", {Maker::function, "`SGD`"}},
    {"sgd_momentum", {Maker::function, "`SGD`"}},
    {"small_pow", {Maker::function, "`pow`"}},
    {"sort_index", {Maker::function, "`index_add`, `scatter_add`"}},
    {"sum_over_ranks", {Maker::function, "`DataParallel`, `Job::sum`"}},
    {"topk_indices", {Maker::function, "`topk`"}},
    {"total_norm", {Maker::function, "`clip_grad_norm_`"}},
    {"transfer", {Maker::function, "`to(device)`"}},
    {"unscale", {Maker::function, "`GradScaler`"}},
    {"update_loss_scale", {Maker::function, "`GradScaler`"}},
    {"weighted_loss", {Maker::function, "`kl_div`, `cross_entropy`, `binary_cross_entropy_with_logits`"}},
    {"max_pool2d_pick", {Maker::rule}},
    {"batch_statistics", {Maker::compiler}},
    {"fused_index_add", {Maker::compiler}},
    {"matmul_wide", {Maker::compiler}},
    {"selected_dots", {Maker::compiler}},
};

// Kernels that a build with CUDA may still lack.
constexpr std::array optional_kernels{"cudnn", "nccl"};

constexpr std::string_view introduction = R"(# Ops and kernels

<!-- Written from the registry by tests/docs/ops_page.cpp. The test docs.ops gives the command. -->

These are the names that errors, `KernelLog`, the profiler and `explain` show, and that `ForceKernel`, `add_kernel` and
`check_op` take. A function of the [API reference](api.md) that has no op here, such as `einsum`, `stack` or `mse_loss`, is
composed of others. Kernels may change in any release, and so may internal ops, but for the gradient ops to which
[you can add a kernel](custom-ops.md#a-kernel-for-a-built-in-op).

| Column | Meaning |
|---|---|
| Gradient | the op has a backward rule, which can be differentiated again |
| Elementwise | each result depends only on the operands' elements at its place |
| CPU, CUDA | its kernels, in the order in which they are tried; `cudnn` and `nccl` need a build with those; a view needs none |
)";

// Each plan gives these ops other work, so they are not in the registry.
constexpr std::string_view generated_ops = R"(
`compile` also makes these, which are not in the registry, so `ForceKernel`, `add_kernel` and `check_op` do not take them:

| Op | Runs | CPU | CUDA |
|---|---|---|---|
| `fused` | [fused ops](compile.md#what-a-plan-changes) | `blocks` | `nvrtc` |
| `fused_linear`, `fused_matmul` | a product, and the ops after it | `blocked` | `holding` `pipelined` `small` `tiled` |
| `fused_conv2d`, `fused_conv2d_input_grad`, `fused_conv2d_weight_grad` | likewise for a convolution | `direct` | `few_channels` `mma` `pipelined` `window` |
)";

std::string read(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// The line of `page` for this op; empty if it has none.
std::string row_in(const std::string& page, const std::string& op) {
  const size_t start = page.find("\n| `" + op + "` |");
  return start == std::string::npos ? "" : page.substr(start + 1, page.find('\n', start + 1) - start);
}

std::string kernels_of(const Op& op, DeviceType device) {
  std::string names;
  for (const Kernel& kernel : op.kernels()) {
    if (kernel.device == device) names += " `" + kernel.name + "`";
  }
  return names;
}

bool is_built(const std::string& kernel) {
  return std::ranges::any_of(
      all_ops(), [&](const Op* op) { return kernels_of(*op, DeviceType::cuda).find(kernel) != std::string::npos; });
}

// The op's CUDA kernels, or those of its old row if that differs only by what this build lacks.
std::string cuda_cell(const Op& op, const std::string& old_row) {
  std::string own = kernels_of(op, DeviceType::cuda);
  if (old_row.empty()) return own;
  const size_t end = old_row.rfind(" |"), start = old_row.rfind('|', end) + 1;
  std::string old = old_row.substr(start, end - start);
  if (kernels_of(find_op("add"), DeviceType::cuda).empty()) return old;
  std::string visible = old;
  for (const char* name : optional_kernels) {
    const std::string cell = std::string(" `") + name + "`";
    if (const size_t at = visible.find(cell); at != std::string::npos && !is_built(cell))
      visible.erase(at, cell.size());
  }
  return visible == own ? old : own;
}

Origin origin_of(const std::string& op, const std::string& reference) {
  if (origins.contains(op)) return origins.at(op);
  const std::string functions = reference.substr(0, reference.find("\n## Writing ops"));
  for (const std::string& form : {" " + op + "(", "`, `" + op + "`"}) {
    if (functions.find(form) != std::string::npos) return {Maker::user};
  }
  require(op.ends_with("_grad"), "docs/api.md has no function called ", op,
          ". Run scripts/api_reference.py, or if the op is internal, add it to `origins` in tests/docs/ops_page.cpp");
  return {Maker::rule};
}

std::string new_page(const std::string& old_page, const std::string& reference) {
  std::map<Maker, std::string> rows;
  for (const auto& [name, origin] : origins) find_op(name);  // an error if the list has outlived the op
  for (const Op* op : all_ops()) {
    const auto [maker, caller] = origin_of(op->name(), reference);
    rows[maker] += "| `" + op->name() + "` |" + (maker == Maker::function ? " " + caller + " |" : "") +
                   (op->record().backward ? " yes |" : " |") + (op->record().elementwise ? " yes |" : " |") +
                   kernels_of(*op, DeviceType::cpu) + " |" + cuda_cell(*op, row_in(old_page, op->name())) + " |\n";
  }
  std::string page(introduction);
  for (const auto& [maker, table] : rows) {
    page += "\n" + sections.at(maker) + (maker == Maker::function ? "\n| Op | Run by |" : "\n| Op |") +
            " Gradient | Elementwise | CPU | CUDA |\n|---|---|---|---|---|" +
            (maker == Maker::function ? "---|\n" : "\n");
    page += table;
  }
  return page.append(generated_ops);
}

void print_lines_only_in(const std::string& page, const std::string& other, const char* label) {
  std::istringstream lines(page);
  for (std::string line; std::getline(lines, line);) {
    if (other.find(line + '\n') == std::string::npos) std::cerr << label << line << '\n';
  }
}

void run(const std::vector<std::string>& arguments) {
  require(arguments.size() == 3 && (arguments[1] == "--check" || arguments[1] == "--write"),
          "usage: ops_page --check|--write DOCS_FOLDER");
  const std::string path = arguments[2] + "/ops.md", old_page = read(path);
  const std::string page = new_page(old_page, read(arguments[2] + "/api.md"));
  if (page == old_page) return;
  if (arguments[1] == "--write")
    return require((std::ofstream(path) << page << std::flush).good(), "cannot write ", path);
  print_lines_only_in(old_page, page, "page:     ");
  print_lines_only_in(page, old_page, "registry: ");
  fail("docs/ops.md is stale. To rewrite it, run: ", arguments[0], " --write ", arguments[2]);
}

}  // namespace
}  // namespace kiln

int main(int argc, char** argv) {
  try {
    kiln::run({argv, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
