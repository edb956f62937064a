#include "nn/modules.h"

#include <algorithm>
#include <utility>

namespace nybble {

Modules::Modules(const WeightStore& weights, Adapters adapters, size_t block)
    : block_(weights.block(block)), index_(block), adapters_(std::move(adapters)) {
  for (const Adapter* adapter : adapters_.all()) {
    adapter->fetch(block);
  }
}

Modules Modules::of_rows(Backend& backend, const Tensor& rows) const {
  Modules narrowed = *this;
  narrowed.adapters_ = adapters_.of_rows(backend, rows);
  return narrowed;
}

Modules Modules::with_owners(const Tensor& owners) const {
  Modules others = *this;
  if (owners) {
    others.adapters_ = {{adapters_.all().begin(), adapters_.all().end()}, owners};
  }
  return others;
}

Tensor Modules::optional_vector(const std::string& name) const {
  const auto found = block_->vectors.find(name);
  return found != block_->vectors.end() ? found->second : Tensor();
}

Linear Modules::linear(const std::string& name, const Matrix& tied) const {
  Linear layer{.matrix = tied, .bias = optional_vector(name + ".bias"), .block = index_};
  if (const auto own = block_->matrices.find(name); own != block_->matrices.end()) {
    layer.name = own->first;
  }
  layer.mix.owners = adapters_.owners();
  for (const Adapter* adapter : adapters_.all()) {
    const Adapter::BlockLoras& loras = adapter->block(index_);
    const auto found = loras.find(name);
    const Lora* lora = found != loras.end() ? &found->second : nullptr;
    if (layer.mix.owners) {
      layer.mix.loras.push_back(lora);
    } else {
      layer.lora = lora;
    }
  }
  return layer;
}

Var Modules::run_experts(const Context& ctx, const Var& x, const ExpertOrder& order,
                         const std::function<Var(const ExpertOrder&)>& mlp) const {
  if (!block_->run_experts || ctx.tape != nullptr || ctx.observer != nullptr) {
    return mlp(order);
  }
  ExpertWork work{x.value, order, [&](const ExpertOrder& part) { return mlp(part).value; }, true};
  for (const auto& [name, matrix] : block_->matrices) {
    const auto adapts = [this, &name = name](const Adapter* adapter) {
      return adapter->block(index_).contains(name);
    };
    if (matrix.supply && (matrix.input_scale > 0 || std::ranges::any_of(adapters_.all(), adapts))) {
      work.plain = false;
    }
  }
  return {block_->run_experts(work)};
}

}  // namespace nybble
