#include "models/inventory.h"

#include <cmath>

#include "format/small_checkpoint.h"
#include "models/family.h"

namespace nybble::scratch {
namespace {

void check(const fs::path& folder) {
  check_inventory(Checkpoint(folder), tensor_table(read_model_config(folder)));
}

TEST(Inventory, AccountsForSparesScalesAndBuffers) {
  const Folder folder;
  put_model(folder, kSmallGlm);
  edit_tensors(folder, [](Blobs& blobs) {
    for (const char* name : {"12.enorm.weight", "1.self_attn.indexer.wk.weight",
                             "0.self_attn.o_proj.input_scale", "0.self_attn.k_proj.k_scale",
                             "0.self_attn.k_proj.k_bias", "0.self_attn.rotary_emb.inv_freq"}) {
      blobs[str("model.layers.", name)] = f32({1});
    }
  });
  const Checkpoint checkpoint(folder);
  const TensorTable table = tensor_table(read_model_config(folder));
  const Inventory inventory = take_inventory(checkpoint, table);
  EXPECT_TRUE(inventory.problems.empty());
  EXPECT_EQ(inventory.unused.size(), 6);
  EXPECT_EQ(inventory.used.size() + 6, checkpoint.tensors().size());
}

TEST(Inventory, NamesAnyOtherTensor) {
  for (const char* name :
       {"model.layers.13.input_layernorm.weight", "model.layers.1.mlp.experts.3.up_proj.weight",
        "model.layers.0.self_attn.o_proj.bias", "model.layers.0.self_attn.o_proj.weight_scale",
        "model.layers.0.self_attn.o_proj.pre_quant_scale", "model.layers.0.other.input_scale"}) {
    const Folder folder;
    put_model(folder, kSmallGlm);
    edit_tensors(folder, [&](Blobs& blobs) { blobs[name] = f32({1}); });
    EXPECT_ERROR(check(folder), name);
  }
}

TEST(Inventory, NamesWhatIsMissingOrMisshapen) {
  const Folder folder;
  put_model(folder, kSmallGlm);
  edit_tensors(folder, [](Blobs& blobs) {
    blobs.erase("model.layers.2.self_attn.indexer.wk.weight");
    blobs["model.norm.weight"] = f32({31});
  });
  EXPECT_ERROR(check(folder), "model.layers.2.self_attn.indexer.wk.weight is missing");
  EXPECT_ERROR(check(folder), "model.norm.weight is F32 [31]");
}

TEST(Inventory, ATiedHeadMustRepeatTheEmbedding) {
  const Folder folder;
  put_model(folder, kSmallLlama);
  edit_tensors(folder,
               [](Blobs& blobs) { blobs["lm_head.weight"] = blobs["model.embed_tokens.weight"]; });
  EXPECT_NO_THROW(check(folder));
  edit_tensors(folder, [](Blobs& blobs) { ++blobs["lm_head.weight"].bytes[99]; });
  EXPECT_ERROR(check(folder), "lm_head.weight differs from the embedding");
}

TEST(Inventory, ATiedHeadOfAnotherTypeIsComparedByValue) {
  const Folder folder;
  put_model(folder, kSmallLlama);
  std::vector<float> values = Checkpoint(folder).find("model.embed_tokens.weight")->floats();
  const auto put_head = [&](Blobs& blobs) { blobs["lm_head.weight"] = f32({37, 128}, values); };
  edit_tensors(folder, put_head);
  EXPECT_NO_THROW(check(folder));
  values.back() += 0.01F;
  edit_tensors(folder, put_head);
  EXPECT_ERROR(check(folder), "lm_head.weight differs from the embedding");
}

TEST(RandomCheckpoint, IsNormalAndFollowsItsSeed) {
  const Folder folder;
  put_model(folder / "a", kSmallLlama, 1);
  put_model(folder / "b", kSmallLlama, 1);
  put_model(folder / "c", kSmallLlama, 2);
  EXPECT_TRUE(tensors_in(folder / "a") == tensors_in(folder / "b"));
  EXPECT_FALSE(tensors_in(folder / "a") == tensors_in(folder / "c"));

  const Checkpoint checkpoint(folder / "a");
  const std::vector<float> values = checkpoint.find("model.layers.0.mlp.up_proj.weight")->floats();
  EXPECT_NE(values, checkpoint.find("model.layers.1.mlp.up_proj.weight")->floats());
  for (const auto& [power, moment] : {std::pair(1, 0), std::pair(2, 1), std::pair(4, 3)}) {
    double sum = 0;
    for (const float value : values) {
      sum += std::pow(value / 0.02, power);
    }
    EXPECT_NEAR(sum / static_cast<double>(values.size()), moment, 0.02 + 0.06 * moment);
  }
  EXPECT_EQ(checkpoint.vector("model.norm.weight", 128), std::vector(128, 1.0F));
  EXPECT_ERROR(write_random_checkpoint(folder / "a"), "already holds weights");
}

TEST(WriteCheckpoint, KeepsTheRouterBiasInF32) {
  const Folder folder;
  put(folder / "config.json", kSmallGlm);
  write_checkpoint(folder, tensor_table(read_model_config(folder)),
                   [](const BlockSpec&, const TensorSpec& tensor, int64_t expert) {
                     return std::vector(tensor.shape.size(), 7.001F + static_cast<float>(expert));
                   });
  const Checkpoint checkpoint(folder);
  EXPECT_EQ(checkpoint.vector("model.layers.1.mlp.gate.e_score_correction_bias", 3)[0], 7.001F);
  EXPECT_EQ(checkpoint.find("model.layers.1.mlp.experts.2.up_proj.weight")->floats()[0], 9);
}

}  // namespace
}  // namespace nybble::scratch
