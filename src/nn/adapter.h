#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "format/adapter_file.h"
#include "format/checkpoint.h"
#include "nn/linear.h"
#include "nn/tensor_table.h"

namespace nybble {

class AdapterWindows;

struct AdapterOptions {
  int64_t rank = 16;
  float alpha = 32;  ///< the update is scaled by alpha / rank
  /// Ends of module names ("o_proj"), or the groups "attention", "mlp" (experts included),
  /// "experts" (the routed ones) and "all-linear" (attention and mlp; also what none means).
  std::vector<std::string> targets;
  uint64_t seed = 0;
  bool rank_stabilized = false;  ///< rsLoRA: the scale is alpha / sqrt(rank)
  /// A layer's routed experts share the factors that face the hidden state: gate's and up's A, and
  /// down's B.
  bool shared_outer = false;
};

/// What an adapter needs to know of its model.
struct AdapterBase {
  std::shared_ptr<Backend> backend;
  DType activations = DType::bf16;
  std::shared_ptr<const TensorTable> table;
  std::shared_ptr<const Checkpoint> checkpoint;
  Offload offload;
  Communicator ranks;
};

/// LoRA factors for some of one model's linear layers. Those of a model on several ranks are cut as
/// its weights are: every rank makes the same calls, and rank 0 writes.
class Adapter {
 public:
  using BlockLoras = std::map<std::string, Lora, std::less<>>;

  /// A trainable adapter that changes nothing yet: A is random, as in PEFT, and B is zero.
  static Adapter create(const AdapterBase& base, const AdapterOptions& options);

  /// The same factors, for the caller to fill through `parameters`.
  static Adapter uninitialized(const AdapterBase& base, const AdapterOptions& options);

  /// Places every tensor of a PEFT folder, or fails naming one that has no place. `between` is
  /// optional: it is called after each module, and may use the back end.
  static Adapter load(const AdapterBase& base, const std::filesystem::path& folder, bool trainable,
                      const std::function<void()>& between = {});

  void save(const std::filesystem::path& folder, const std::string& base_model) const;

  const AdapterBase& base() const { return base_; }
  const BlockLoras& block(size_t index) const { return blocks_.at(index); }
  /// For an adapter that lives on the host: the block's factors are on the device from `fetch`
  /// until a block that is not its neighbour is sent for. `prefetch` only starts them on their way.
  void fetch(size_t block) const;
  void prefetch(size_t block) const;
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }

 private:
  Adapter(const AdapterBase& base, bool trainable);

  /// Adds uninitialized factors, and an entry for each of the layer's matrices. They take their
  /// rank, scale and sharing from `form`.
  void add(size_t block, const TensorSpec& layer, LoraEntry form);
  bool holds(const LoraEntry& entry) const;
  void write(const LoraEntry& entry, const LoraValues& values);
  /// Reads this rank's entries, which lie at `sources` in the file.
  void fill(const AdapterFile& file, const std::vector<size_t>& sources, const std::string& what,
            const std::function<void()>& between);
  /// Adds the file's entries, and returns the place there of each.
  std::vector<size_t> add_entries(const AdapterFile& file, const std::string& what);

  AdapterBase base_;
  Parameters parameters_;
  std::vector<BlockLoras> blocks_;
  std::vector<LoraEntry> entries_;
  std::shared_ptr<AdapterWindows> windows_;  ///< null unless it lives on the host
};

}  // namespace nybble
