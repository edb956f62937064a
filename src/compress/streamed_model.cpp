#include "compress/streamed_model.h"

#include <algorithm>
#include <set>

#include "nn/weight_survey.h"

namespace nybble {
namespace {

class LatestBlock : public WeightStore {
 public:
  LatestBlock(Backend& backend, const Checkpoint& checkpoint, const TensorTable& table)
      : backend_(backend), checkpoint_(checkpoint), table_(table) {
    for (const auto& [name, tensor] : checkpoint.tensors()) {
      files_.insert(tensor.file.get());
    }
  }

  std::shared_ptr<const Block> block(size_t index) const override {
    if (held_ == nullptr || index != index_) {
      backend_.synchronize();
      held_ = nullptr;
      release_pages();
      const TensorTable one = {.blocks = {table_.blocks.at(index)}};
      held_ = load_resident(backend_, checkpoint_, one, nullptr)->block(0);
      index_ = index;
      most_bytes_ = std::max(most_bytes_, held_->bytes());
      release_pages();  // a GPU has its copy now, and the CPU maps again what it reads
    }
    return held_;
  }

  int64_t bytes() const override { return most_bytes_; }

 private:
  /// Whole files, because the kernel maps more pages than are touched.
  void release_pages() const {
    for (const MappedFile* file : files_) {
      file->release(file->data(), file->size());
    }
  }

  Backend& backend_;
  const Checkpoint& checkpoint_;
  const TensorTable& table_;
  std::set<const MappedFile*> files_;
  mutable std::shared_ptr<const Block> held_;
  mutable size_t index_ = 0;
  mutable int64_t most_bytes_ = 0;
};

}  // namespace

ModelOptions streamed(ModelOptions options) {
  require(!options.trainable, "a model whose weights are streamed cannot be trained in full");
  options.load_weights = [limit = options.memory.weights.device](
                             Backend& backend, const Checkpoint& checkpoint,
                             const TensorTable& table) -> std::unique_ptr<WeightStore> {
    if (limit) {
      const WeightSurvey survey(backend.link(), table, CheckpointSource(backend, checkpoint));
      check_weight_memory(*limit, survey.sizes.least());
    }
    return std::make_unique<LatestBlock>(backend, checkpoint, table);
  };
  return options;
}

}  // namespace nybble
