// files WAY SIZE PATH: writes or loads a large file, on one thread. Each way is a process, for its time and peak
// memory. SIZE is a checkpoint's megabytes, or a table's rows.
#include <kiln/kiln.h>

#include <fstream>
#include <iomanip>
#include <random>
#include <string>

using namespace kiln;

namespace {

// A third of its checkpoint is the weights, and the rest is AdamW's state.
struct Run : nn::Module {
  explicit Run(int64_t megabytes) {
    for (int64_t i = 0; i < megabytes / 10; ++i) add_parameter("w" + std::to_string(i), ones({10'000'000 / 12}));
  }
};

void save_checkpoint(int64_t megabytes, const std::string& path) {
  Run model(megabytes);
  optim::AdamW optimizer(model.parameters());
  for (const Tensor& weight : model.parameters()) sum(weight).backward();
  optimizer.step();
  Checkpoint(model, {{"optimizer", optimizer}}).save(path);
}

void load_checkpoint(int64_t megabytes, const std::string& path) {
  Run model(megabytes);
  optim::AdamW optimizer(model.parameters());
  Checkpoint(model, {{"optimizer", optimizer}}).load(path);
}

void save_table(int64_t rows, const std::string& path) {
  std::ofstream file(path);
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  file << "a,b,c,d,e,f,g,h,i,kind\n" << std::fixed << std::setprecision(6);
  for (int64_t row = 0; row < rows; ++row) {
    for (int column = 0; column < 9; ++column) file << normal(random) << ',';
    file << "kind" << random() % 10 << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  set_num_threads(1);
  const std::string way = argv[1], path = argv[3];
  const int64_t size = std::stoll(argv[2]);
  if (way == "save_checkpoint") {
    save_checkpoint(size, path);
  } else if (way == "save_table") {
    save_table(size, path);
  } else if (way == "Checkpoint::load") {
    load_checkpoint(size, path);
  } else if (way == "io::load") {
    io::load(path);
  } else {
    const int64_t rows = way == "io::load_table" ? io::load_table(path).rows() : io::load_tensor(path).size(0);
    return rows == size ? 0 : 1;
  }
}
