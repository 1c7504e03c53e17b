#include "kiln/io/dataset.h"

#include "src/file_errors.h"

namespace kiln::io {

std::string Dataset::describe(int64_t index) const { return detail::concat("sample ", index); }

Subset::Subset(std::shared_ptr<const Dataset> dataset, std::vector<int64_t> indices)
    : dataset_(std::move(dataset)), indices_(std::move(indices)) {
  require_in("io::Subset", dataset_ != nullptr, "the dataset is null");
  const int64_t whole = dataset_->size();
  for (const int64_t index : indices_) detail::checked_sample_index("io::Subset", index, whole);
}

TensorList Subset::get(int64_t index) const {
  return dataset_->get(indices_[detail::checked_sample_index("io::Subset", index, size())]);
}

std::string Subset::describe(int64_t index) const {
  return dataset_->describe(indices_[detail::checked_sample_index("io::Subset", index, size())]);
}

}  // namespace kiln::io
