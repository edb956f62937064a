#include "compress/layer_pass.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "compress/streamed_model.h"

namespace nybble {
namespace {

using Sequences = std::span<const std::vector<Token>>;

int64_t count_tokens(Sequences sequences) {
  int64_t tokens = 0;
  for (const std::vector<Token>& sequence : sequences) {
    tokens += std::ssize(sequence);
  }
  return tokens;
}

std::vector<Sequences> split_into_batches(const Model& model, Sequences sequences,
                                          int64_t batch_tokens) {
  require(!sequences.empty(), "there are no sequences to run");
  require(batch_tokens > 0, "batch_tokens must be positive, not ", batch_tokens);
  std::vector<Sequences> batches;
  size_t first = 0;
  int64_t tokens = 0;
  for (size_t index = 0; index < sequences.size(); ++index) {
    model.check_sequence(sequences[index], str("sequence ", index + 1));
    if (tokens > 0 && tokens + std::ssize(sequences[index]) > batch_tokens) {
      batches.push_back(sequences.subspan(first, index - first));
      first = index;
      tokens = 0;
    }
    tokens += std::ssize(sequences[index]);
  }
  batches.push_back(sequences.subspan(first));
  return batches;
}

bool shares_selection(const ModelConfig& config, size_t layer) {
  return config.indexer && std::cmp_less(layer, config.layers) && !config.indexer->owners[layer];
}

ModelOptions whole_layers(ModelOptions options) {
  const int own[] = {options.ranks.rank()};
  options.ranks = options.ranks.split(own);
  options.layout = {};
  return options.load_weights ? options : streamed(options);
}

}  // namespace

std::string digest_of(Sequences sequences) {
  uint64_t hash = 0xCBF29CE484222325U;  // FNV-1a, a word at a time
  const auto add = [&](uint64_t word) { hash = (hash ^ word) * 0x100000001B3U; };
  for (const std::vector<Token>& sequence : sequences) {
    add(sequence.size());
    for (const Token token : sequence) {
      add(token);
    }
  }
  return str(std::hex, hash);
}

LayerPass::LayerPass(const std::filesystem::path& folder, std::vector<std::vector<Token>> sequences,
                     LayerPassOptions options)
    : sequences_(std::move(sequences)),
      options_(std::move(options)),
      model_(folder, whole_layers(options_.model)),
      batches_(split_into_batches(model_, sequences_, options_.batch_tokens)),
      tokens_(count_tokens(sequences_)),
      states_(options_.work,
              str(options_.job, "\ntokens ", digest_of(sequences_), " batch ",
                  options_.batch_tokens, " ", model_.context().activations, " layers ",
                  model_.config().layers, " hidden ", model_.config().hidden)) {
  states_.require_space(disk_bytes() - (states_.present() ? state_bytes() : 0));
}

int64_t LayerPass::state_bytes() const {
  const ModelConfig& config = model_.config();
  int64_t bytes = tokens_ * config.hidden * size_of(model_.context().activations);
  const int64_t top_k = config.indexer ? config.indexer->top_k : 0;
  const auto selects = [&](const std::vector<Token>& tokens) { return std::ssize(tokens) > top_k; };
  for (const Sequences batch : batches_) {
    if (std::ranges::any_of(batch, selects)) {
      bytes += count_tokens(batch) * top_k * size_of(DType::i32);
    }
  }
  return bytes;
}

Batch LayerPass::pack(size_t batch) const {
  std::vector<Segment> segments;
  for (const std::vector<Token>& sequence : batches_.at(batch)) {
    segments.push_back({sequence});
  }
  std::vector<int32_t> every_row(count_tokens(batches_[batch]));
  std::iota(every_row.begin(), every_row.end(), 0);
  return pack_batch(model_.backend(), segments, every_row, nullptr);
}

void LayerPass::embed() {
  states_.begin();
  for (size_t batch = 0; batch < batches_.size(); ++batch) {
    states_.write(model_.backend(), batch, {model_.embed(model_.context(), pack(batch)).value});
  }
  states_.commit(0);
}

PassBatch LayerPass::load(size_t batch) {
  if (!states_.present()) {
    embed();
  }
  Batch packed = pack(batch);
  const BatchStates states = states_.read(model_.backend(), batch);
  const Shape expected = {packed.tokens.size(), model_.config().hidden};
  require(states.hidden.shape() == expected, "the saved states of batch ", batch, " are ",
          states.hidden.shape(), ", not ", expected, ": delete ", states_.folder().string());
  return {batches_[batch], std::move(packed), states.hidden, states.selection};
}

void LayerPass::for_each_batch(const std::function<void(const PassBatch&)>& visit) {
  for (size_t batch = 0; batch < batches_.size(); ++batch) {
    visit(load(batch));
  }
}

void LayerPass::run(Observer* observer) {
  require(!finished(), "the pass has run every layer");
  if (!states_.present()) {
    embed();
  }
  Context ctx = model_.context();
  ctx.observer = observer;
  has_run_ = false;
  states_.begin();
  int64_t done = static_cast<int64_t>(layer()) * tokens_;
  for (size_t batch = 0; batch < batches_.size(); ++batch) {
    PassBatch input = load(batch);
    const Var output = model_.layer(ctx, input.batch, layer(), {input.hidden}, input.selection);
    const bool shared = shares_selection(model_.config(), layer() + 1);
    states_.write(model_.backend(), batch, {output.value, shared ? input.selection : Tensor()});
    done += output.rows();
    if (options_.on_progress) {
      options_.on_progress(done, model_.config().layers * tokens_);
    }
  }
  has_run_ = true;
}

void LayerPass::commit() {
  require(std::exchange(has_run_, false), "layer ", layer(), " has not run to its end");
  states_.commit(layer() + 1);
  if (finished()) {
    model_.weights().block(layer());  // the final norm and the head displace the last layer
  }
}

void LayerPass::advance_to(size_t layer) {
  if (layer < this->layer()) {
    discard();
  }
  while (this->layer() < layer) {
    if (!has_run_) {
      run(nullptr);
    }
    commit();
  }
}

void LayerPass::discard() {
  has_run_ = false;
  states_.clear();
}

}  // namespace nybble
