// Fine-tunes a published ResNet-18 on a folder of pictures that has a subfolder for each class, and exports it as ONNX.
#include <kiln/kiln.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "common/interrupt.h"
#include "common/picture_sets.h"
#include "common/program.h"
#include "common/resnet18.h"
#include "common/training_run.h"

using namespace kiln;
using namespace example;

namespace {

struct Settings {
  std::string data, weights;
  int64_t size, batch_size, epochs, workers;
  double lr;
};

void add_flags(TrainingRun& run, Settings& s) {
  run.add_path("--data", s.data, "Folder with a subfolder of PNG and JPEG files for each class");
  run.add_path("--weights", s.weights, "A ResNet-18's weights, as safetensors or torchvision's .pth");
  run.add_dtype();
  run.add_fixed({
      // The flag, its variable, its help, its default on a CPU and on a GPU, and its range.
      {"--size", &s.size, "The side of the square that the model sees", 224, {}, 32, 2048},
      {"--batch-size", &s.batch_size, "Pictures in each step", 16, 32, 1},
      {"--lr", &s.lr, "AdamW's highest learning rate; the new last layer has three times that", 1e-3, {}, 0, 1000},
  });
  run.add_free(
      {{"--epochs", &s.epochs, "Passes over the training pictures", 5, {}, 1},
       {"--workers", &s.workers, "Threads that load pictures", std::min(num_threads(), 16) * 1.0, {}, 0, 256}});
}

/// Takes RGB from 0 to 1, and itself scales that as the published weights expect.
struct Classifier : ResNet18 {
  using ResNet18::ResNet18;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): so the weights keep their names
  Tensor operator()(const Tensor& images) const {
    const Tensor mean = tensor({0.485, 0.456, 0.406}, {3, 1, 1}, images.options());
    const Tensor deviation = tensor({0.229, 0.224, 0.225}, {3, 1, 1}, images.options());
    return ResNet18::operator()((images - mean) / deviation);
  }
};

/// All but the last layer, which is for other classes.
void load_published(Classifier& model, const std::string& path) {
  StateDict published = io::load(path);
  published["fc.weight"] = model.fc.weight.detach().clone();
  published["fc.bias"] = model.fc.bias.detach().clone();
  try {
    model.load_state_dict(published);
  } catch (const Error& error) {
    throw Error(path + " does not hold a ResNet-18: " + error.what());
  }
}

/// Each picture's probability of each class.
Tensor predict(Classifier& model, const io::ImageFolder& pictures, const io::BatchOptions& options) {
  const NoGrad no_grad;
  TensorList parts;
  model.eval();
  for (const auto& [images, labels] : io::batches(pictures, options)) parts.push_back(softmax(model(images / 255), -1));
  model.train();
  return cat(parts).to(Device::cpu());
}

double accuracy(const Tensor& probabilities, const io::ImageFolder& pictures) {
  return mean((argmax(probabilities, -1) == labels_of(pictures)).to(DType::f64)).item<double>();
}

void save_results(Classifier& model, const io::ImageFolder& held_out, const Tensor& probabilities,
                  const TrainingRun& run) {
  run.save_model(model);
  std::ofstream names(run.path("classes.txt"));
  for (const std::string& name : held_out.classes) names << name << '\n';
  if (!names.flush()) throw Error("cannot write " + run.path("classes.txt"));

  if (has_onnx()) {
    const int64_t side = held_out.options.size->height;
    export_onnx(model, zeros({2, 3, side, side}, {.device = run.device()}), run.path("model.onnx"),
                {.input_names = {"images"}, .output_names = {"logits"}});
    std::cout << "saved " << run.path("model.onnx") << '\n';
  } else {
    std::cerr << "no model.onnx, since kiln was built without ONNX's libraries. With them, --resume exports it\n";
  }

  std::vector<std::string> paths;
  paths.reserve(held_out.samples.size());
  for (const io::ImageFolder::Sample& sample : held_out.samples) paths.push_back(sample.path);
  const auto [probability, prediction] = max(probabilities, -1);
  io::save_table(run.path("predictions.csv"),
                 {{{.name = "path", .values = arange(held_out.size()), .classes = paths},
                   {.name = "class", .values = labels_of(held_out), .classes = held_out.classes},
                   {.name = "prediction", .values = prediction, .classes = held_out.classes},
                   {.name = "probability", .values = probability}}});
  std::cout << "saved " << run.path("predictions.csv") << '\n';
}

int train(const Settings& s, TrainingRun& run) {
  if (s.data.empty()) throw Error("give --data FOLDER, which has a subfolder of pictures for each class");
  if (s.weights.empty()) throw Error("give --weights FILE, or use ./dev run train_images, which downloads them");
  PictureSets data = find_picture_sets(s.data);
  data.held_out.options.size = s.size;
  data.training.options.size = s.size + s.size / 4;
  data.training.options.transform = [&](const Tensor& image) {
    return io::random_resized_crop(image, s.size, {.scale = {0.5, 1}});
  };
  const io::BatchOptions in_order{.size = s.batch_size, .num_workers = s.workers, .device = run.device()};
  auto batches = io::batches(data.training, {.size = std::min(s.batch_size, data.training.size()),
                                             .shuffle = true,
                                             .drop_last = true,
                                             .num_workers = s.workers,
                                             .device = run.device()});
  const int64_t steps = s.epochs * batches.size();

  Classifier model(std::ssize(data.training.classes));
  if (!run.resumes()) load_published(model, s.weights);
  model.to(run.device());
  model.to_channels_last();
  TensorList body = model.parameters();
  body.resize(body.size() - model.fc.parameters().size());
  optim::AdamW optimizer({{.params = body}, {.params = model.fc.parameters(), .lr = 3 * s.lr}}, {.lr = s.lr});
  optim::Scheduler scheduler(optimizer, optim::cosine(steps));
  const Checkpoint checkpoint(model, {{"optimizer", optimizer}, {"scheduler", scheduler}, {"batches", batches}});
  run.start(checkpoint, {data.listing});
  SummaryWriter log(run.path("log"),
                    {.purge_step = scheduler.step_count() + 1, .events = SummaryWriter::can_write_events()});
  std::cout << "training on " << data.training.size() << " pictures of " << data.training.classes.size()
            << " classes, and holding out " << data.held_out.size() << ", with " << run.device() << " ("
            << run.device().hardware_name() << ")\n"
            << std::flush;

  auto step = compile([&](const Tensor& images, const Tensor& labels) {
    const Autocast autocast(run.low_precision());
    Tensor loss = cross_entropy(model(random_horizontal_flip(images) / 255), labels);
    run.update(loss, optimizer, model);
    return loss;
  });

  const Interrupt interrupt;
  for (ProgressBar progress("training", steps, scheduler.step_count());
       scheduler.step_count() < steps && !interrupt.requested();) {
    for (const auto& [images, labels] : batches) {  // after a load, the rest of an epoch
      const Tensor loss = step(images, labels);
      scheduler.step();
      const int64_t done = scheduler.step_count();
      log.add_scalar("loss/train", loss, done);
      if (done == 1 && SummaryWriter::can_write_events()) log.add_image("pictures", io::make_grid(images), done);
      if (run.device().is_cpu() || done % 10 == 0 || done == steps)  // reading the loss waits for a GPU
        progress.show(done, finite_loss(loss.item<double>()));
      if (done % batches.size() == 0) {
        const double correct = accuracy(predict(model, data.held_out, in_order), data.held_out);
        log.add_scalar("accuracy/held_out", correct, done);
        progress.interject() << "epoch " << done / batches.size() << "  held-out accuracy " << correct << '\n'
                             << std::flush;
      }
      if (run.is_save_due()) {
        log.flush();
        run.save(checkpoint);
      }
      if (interrupt.requested()) break;
    }
  }
  log.close();
  run.save(checkpoint);
  if (scheduler.step_count() < steps) return run.stopped(scheduler.step_count(), interrupt);
  save_results(model, data.held_out, predict(model, data.held_out, in_order), run);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return exit_status([&] {
    TrainingRun run("train_images", "Fine-tunes a ResNet-18 on a folder of pictures, and exports it as ONNX.");
    Settings settings{};
    add_flags(run, settings);
    return run.parse(argc, argv) ? train(settings, run) : 0;
  });
}
