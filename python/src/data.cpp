// Datasets and batches. Workers take the GIL to call a dataset or a transform that is written in Python, so nothing
// may wait for them while it holds the GIL.
#include "options.h"

namespace kiln::python {
namespace {

using SharedDataset = std::shared_ptr<io::Dataset>;

class PythonDataset : public io::Dataset {
 public:
  PythonDataset(int64_t count, py::object function) : count_(count), function_(share(std::move(function))) {}

  int64_t size() const override { return count_; }
  TensorList get(int64_t index) const override { return call_with_gil<TensorList>(*function_, index); }

 private:
  int64_t count_;
  SharedObject function_;
};

/// Batches of however many tensors the data has.
class AnyBatches : public io::BatchesBase {
 public:
  template <class Data>
  AnyBatches(Data data, const io::BatchOptions& options) : BatchesBase(std::move(data), options) {}

  /// One pass, of batches that Python keeps alive.
  class Cursor {
   public:
    explicit Cursor(const AnyBatches& batches) : batches_(batches), pass_(std::make_shared<Pass>(batches.start({}))) {}
    ~Cursor() { close(); }
    Cursor(const Cursor&) = delete;
    Cursor& operator=(const Cursor&) = delete;

    /// Empty at the end.
    TensorList next() {
      if (pass_ == nullptr) return {};
      const bool advances = std::exchange(has_begun_, true);
      std::shared_ptr<Pass> held = pass_;
      const ReleaseGil released;
      const std::shared_ptr<Pass> pass = std::move(held);  // so that it ends before the GIL is back
      if (advances) batches_.advance(*pass);
      return batches_.is_over(*pass) ? TensorList() : batches_.take(*pass);
    }

    void close() {
      if (pass_ == nullptr) return;
      std::shared_ptr<Pass> last = std::move(pass_);
      const ReleaseGil released;
      last.reset();
    }

   private:
    const AnyBatches& batches_;
    std::shared_ptr<Pass> pass_;
    bool has_begun_ = false;
  };
};

std::unique_ptr<AnyBatches> make_batches(const SharedDataset& dataset, const TensorList& tensors,
                                         const py::dict& given) {
  const auto options = options_from<io::BatchOptions>("batches", given);
  return dataset != nullptr ? std::make_unique<AnyBatches>(dataset, options)
                            : std::make_unique<AnyBatches>(tensors, options);
}

std::shared_ptr<io::ImageFolder> make_image_folder(const std::string& root, const py::object& transform,
                                                   const py::dict& given) {
  auto options = options_from<io::ImageFolderOptions>("ImageFolder", given);
  if (!transform.is_none())
    options.transform = [shared = share(transform)](const Tensor& x) { return call_with_gil<Tensor>(*shared, x); };
  const ReleaseGil released;
  return std::make_shared<io::ImageFolder>(root, options);
}

// Paths need not be UTF-8.
py::list bytes_list(const std::vector<std::string>& texts) {
  return list_of(texts, [](const std::string& text) { return py::bytes(text); });
}

py::tuple folder_listing(const io::ImageFolder& folder) {
  const auto as_tuple = [](const io::ImageFolder::Sample& sample) {
    return py::make_tuple(py::bytes(sample.path), sample.label);
  };
  return py::make_tuple(bytes_list(folder.classes), list_of(folder.samples, as_tuple), bytes_list(folder.passed_over));
}

// A copy, since batches may be reading the folder itself.
py::tuple readable_part(const io::ImageFolder& folder) {
  const auto part = std::make_shared<io::ImageFolder>(folder);
  return py::make_tuple(part, bytes_list(without_gil([&] { return part->drop_unreadable(); })));
}

}  // namespace

void bind_data(py::module_& module) {
  py::class_<io::Dataset, SharedDataset>(module, "Dataset")
      .def("size", &io::Dataset::size)
      .def("get", &io::Dataset::get, WithoutGil());
  py::class_<io::ArrayDataset, io::Dataset, std::shared_ptr<io::ArrayDataset>>(module, "ArrayDataset")
      .def(py::init([](const std::vector<std::string>& paths, const std::vector<std::string>& names) {
        return names.empty() ? io::ArrayDataset(paths) : io::ArrayDataset(paths.at(0), names);
      }))
      .def("rows", &io::ArrayDataset::rows, WithoutGil());
  py::class_<io::ImageFolder, io::Dataset, std::shared_ptr<io::ImageFolder>>(module, "ImageFolder")
      .def(py::init(&make_image_folder))
      .def("listing", folder_listing)
      .def("readable_part", readable_part);
  module.def("python_dataset", [](int64_t count, py::object function) -> SharedDataset {
    return std::make_shared<PythonDataset>(count, std::move(function));
  });
  module.def("subset", [](const SharedDataset& dataset, const std::vector<int64_t>& indices) -> SharedDataset {
    return std::make_shared<io::Subset>(dataset, indices);
  });

  py::class_<AnyBatches, io::BatchesBase>(module, "Batches").def(py::init(&make_batches));
  py::class_<AnyBatches::Cursor>(module, "BatchCursor")
      .def(py::init<const AnyBatches&>())
      .def("next", &AnyBatches::Cursor::next)
      .def("close", &AnyBatches::Cursor::close);
}

}  // namespace kiln::python
