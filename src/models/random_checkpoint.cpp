#include "models/random_checkpoint.h"

#include <algorithm>

#include "core/error.h"
#include "core/random.h"
#include "core/thread_pool.h"
#include "format/shards.h"
#include "models/config.h"
#include "models/family.h"
#include "nn/weights.h"

namespace nybble {
namespace {

/// The elements that are converted or drawn between two writes.
constexpr int64_t kChunk = int64_t{1} << 23;

/// One vector or matrix of the table.
struct Slot {
  const BlockSpec* block = nullptr;
  const TensorSpec* spec = nullptr;
  int64_t expert = 0;
  TensorHeader header;  ///< as if it were stored alone
};

/// Calls `fill` to append each slot's bytes in turn.
void write_table(const std::filesystem::path& folder, const TensorTable& table,
                 ShardOptions options, const std::function<void(const Slot&, ShardWriter&)>& fill) {
  std::vector<Slot> slots;
  std::vector<std::vector<TensorHeader>> modules;
  for (const BlockSpec& block : table.blocks) {
    for (const FileTensor& tensor : file_tensors(block)) {
      const char* dtype = stored_dtype(tensor.name);
      modules.push_back({{tensor.name, dtype, tensor.shape}});
      for (const auto& [spec, expert] : tensor.parts) {
        const std::string name = parameter_name(block, *spec, expert);
        slots.push_back({&block, spec, expert, {name, dtype, {spec->shape.size()}}});
      }
    }
  }
  ShardWriter writer(folder, modules, options);
  for (const Slot& slot : slots) {
    fill(slot, writer);
  }
  writer.commit();
}

/// Draws bf16 normals by picking from 65,536 that were drawn once. That is far more than the values
/// bf16 can tell apart, and one 64-bit draw makes four picks.
class NormalSource {
 public:
  explicit NormalSource(float deviation) : chunk_(kChunk) {
    for (uint64_t i = 0; i < (1U << 15); ++i) {
      const float value = deviation * random_normal(0, i);
      choices_.push_back(float_to_bf16(value));
      choices_.push_back(float_to_bf16(-value));
    }
  }

  void append(uint64_t seed, int64_t size, ShardWriter& writer) {
    for (int64_t done = 0; done < size; done += kChunk) {
      const int64_t count = std::min(kChunk, size - done);
      threads_.for_each(ceil_div(count, 4), 1 << 14, [&, seed, done](int64_t begin, int64_t end) {
        for (int64_t draw = begin; draw < end; ++draw) {
          const uint64_t bits = random_bits(seed, done / 4 + draw);
          for (int64_t pick = 0; pick < 4; ++pick) {
            chunk_[4 * draw + pick] = choices_[(bits >> (16 * pick)) & 0xFFFFU];
          }
        }
      });
      writer.append(chunk_.data(), 2 * count);
    }
  }

 private:
  ThreadPool threads_;
  std::vector<uint16_t> choices_;
  std::vector<uint16_t> chunk_;
};

}  // namespace

const char* stored_dtype(const std::string& tensor) {
  return tensor.ends_with("e_score_correction_bias") ? "F32" : "BF16";
}

void append_floats(const TensorHeader& header, const std::vector<float>& values,
                   ShardWriter& writer) {
  const int64_t size = header.size();
  require(std::ssize(values) == size, header.name, " needs ", size, " values, not ", values.size());
  if (header.dtype == "F32") {
    writer.append(values.data(), header.bytes());
    return;
  }
  std::vector<uint16_t> rounded(std::min(size, kChunk));
  for (int64_t begin = 0; begin < size; begin += kChunk) {
    const int64_t count = std::min(kChunk, size - begin);
    std::transform(&values[begin], &values[begin] + count, rounded.begin(), float_to_bf16);
    writer.append(rounded.data(), 2 * count);
  }
}

void write_checkpoint(const std::filesystem::path& folder, const TensorTable& table,
                      const std::function<std::vector<float>(const BlockSpec&, const TensorSpec&,
                                                             int64_t expert)>& values) {
  write_table(folder, table, {}, [&](const Slot& slot, ShardWriter& writer) {
    append_floats(slot.header, values(*slot.block, *slot.spec, slot.expert), writer);
  });
}

void write_random_checkpoint(const std::filesystem::path& folder, uint64_t seed,
                             bool prediction_layer) {
  const ModelConfig config = read_model_config(folder);
  TensorTable table = tensor_table(config);
  if (prediction_layer) {
    require(config.prediction_layers > 0, (folder / "config.json").string(),
            " declares no prediction layer: set num_nextn_predict_layers to 1");
    table.blocks.push_back(prediction_table(config).blocks.front());
  }
  NormalSource normals(config.initializer_range);
  const auto fill = [&](const Slot& slot, ShardWriter& writer) {
    if (slot.spec->is_vector()) {
      const float value = slot.spec->role == Role::gain ? 1 : 0;
      append_floats(slot.header, std::vector(slot.header.size(), value), writer);
    } else {
      normals.append(named_seed(seed, slot.header.name), slot.header.size(), writer);
    }
  };
  // A seed remakes these weights, so they need not wait for the disk.
  write_table(folder, table, {.durability = Durability::cached}, fill);
}

}  // namespace nybble
