// Adapters and optimizer state are the same files in every layout.

#include <gmock/gmock.h>

#include <fstream>

#include "format/safetensors.h"
#include "train/distill.h"
#include "train/parameter_file.h"
#include "train/sharded.h"
#include "train/top_logits.h"

namespace nybble::sharded {
namespace {

namespace fs = std::filesystem;

const ModelOptions kExact{{"cpu", DType::f32}};

/// Zero for a factor that is not one expert's own.
int expert_number(const std::string& name) {
  const size_t found = name.find(".experts.");
  return found == std::string::npos || name.find('*') != std::string::npos
             ? 0
             : 1 + std::stoi(name.substr(found + 9));
}

Named tensors_of(const fs::path& file) {
  Named tensors;
  const SafetensorsFile stored(file);
  for (const auto& [name, tensor] : stored.tensors()) {
    tensors[name] = tensor.floats();
  }
  return tensors;
}

class ShardedFiles : public testing::Test {
 protected:
  ShardedFiles() { tiny::write_model(folder_ / "model", kGlm); }

  fs::path at(const std::string& name) const { return folder_ / name; }
  Named adapter_at(const std::string& name) const {
    return tensors_of(at(name) / "adapter_model.safetensors");
  }
  void on(Ranks ranks, const std::function<void(Model&)>& work,
          const ModelOptions& options = kExact) const {
    on_ranks(ranks, at("model"), options, work);
  }

  void save_random(const std::string& name, uint64_t seed, bool shared_outer = false) const {
    on(kOne, [&](Model& model) { random_adapter(model, seed, shared_outer).save(at(name), ""); });
  }

 private:
  tiny::Folder folder_;
};

TEST_F(ShardedFiles, EachExpertKeepsItsOwnNumber) {
  on({2, {1, 2}}, [&](Model& model) {
    Adapter adapter = Adapter::create(model.adapter_base(), {.rank = 4, .targets = {"experts"}});
    for (const Parameter& parameter : adapter.parameters().all()) {
      for (const std::string& name : parameter.names) {
        const std::vector<float> values(parameter.whole_shape().size(), expert_number(name));
        adapter.parameters().write(model.backend(), name, values);
      }
    }
    adapter.save(at("adapter"), "");
  });
  const Named saved = adapter_at("adapter");
  EXPECT_EQ(saved.size(), 2 * 9 * 3 * 2);
  for (const auto& [name, values] : saved) {
    EXPECT_THAT(values, testing::Each(expert_number(name))) << name;
  }

  // What the products read, by the test's own account of which experts a rank has.
  const auto expect_experts = [&](Ranks ranks, const std::vector<std::vector<float>>& by_rank) {
    on(ranks, [&](Model& model) {
      const Adapter adapter = Adapter::load(model.adapter_base(), at("adapter"), false);
      const std::vector<float>& numbers = by_rank[model.shard().ranks.rank()];
      for (const auto& [name, lora] : adapter.block(2)) {
        for (const Matrix& factor : {lora.a, lora.b}) {
          std::vector<float> expected;
          for (const float number : numbers) {
            expected.insert(expected.end(), factor.weight->shape().size(), number);
          }
          EXPECT_EQ(model.backend().download<float>(factor.source), expected) << name;
        }
      }
    });
  };
  expect_experts(kOne, {{1, 2, 3, 4, 5, 6, 7, 8, 9}});
  expect_experts({4, {4}}, {{1, 2, 3}, {4, 5}, {6, 7}, {8, 9}});
  expect_experts(kPublished,
                 {{1, 2, 3}, {1, 2, 3}, {4, 5}, {4, 5}, {6, 7}, {6, 7}, {8, 9}, {8, 9}});
}

TEST_F(ShardedFiles, AnAdapterPassesThroughAnyLayoutUnchanged) {
  for (const bool shared_outer : {false, true}) {
    save_random("first", 1, shared_outer);
    for (const Ranks ranks : {Ranks{2, {2, 1, 2}}, Ranks{8, {1, 8}}, kPublished}) {
      on(ranks, [&](Model& model) {
        Adapter::load(model.adapter_base(), at("first"), true).save(at("second"), "");
      });
      EXPECT_EQ(adapter_at("second"), adapter_at("first"));
    }
  }
}

TEST_F(ShardedFiles, ANewAdapterIsTheSameInEveryLayout) {
  for (const auto& [name, ranks] : {std::pair("one", kOne), std::pair("eight", kPublished)}) {
    on(ranks, [&, name = name](Model& model) {
      Adapter::create(model.adapter_base(), everywhere(model, true)).save(at(name), "");
    });
  }
  EXPECT_EQ(adapter_at("eight"), adapter_at("one"));
}

TEST_F(ShardedFiles, ARankThatLoadsOtherValuesIsFoundOut) {
  save_random("right", 1);
  save_random("stale", 2);
  on({4, {4}}, [&](Model& model) {
    const fs::path folder = at(model.shard().ranks.rank() == 2 ? "stale" : "right");
    EXPECT_THAT([&] { Adapter::load(model.adapter_base(), folder, false); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("see the same file")));
  });
}

TEST_F(ShardedFiles, AFailureOnOneRankIsEveryRanksAndTheyGoOn) {
  save_random("right", 1);
  std::ofstream(at("file")) << "in the way";
  on({4, {2, 2, 2}}, [&](Model& model) {
    const fs::path folder = at(model.shard().ranks.rank() == 3 ? "absent" : "right");
    EXPECT_THAT([&] { Adapter::load(model.adapter_base(), folder, false); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("absent")));
    const Adapter adapter = Adapter::load(model.adapter_base(), at("right"), false);
    EXPECT_THROW(adapter.save(at("file") / "adapter", ""), Error);
    adapter.save(at("again"), "");
  });
  EXPECT_EQ(adapter_at("again"), adapter_at("right"));
}

TEST_F(ShardedFiles, ARunResumesUnderAnotherLayout) {
  const auto train = [&](Ranks ranks, const std::string& from, int steps, const std::string& to) {
    on(ranks, [&](Model& model) {
      Adapter adapter = Adapter::load(model.adapter_base(), at(from), true);
      Trainer trainer(model, &adapter);
      if (from != "start") {
        trainer.optimizer().load(at(from) / "optimizer");
      }
      for (int step = 0; step < steps; ++step) {
        sft_step(trainer, some_examples(trainer.optimizer().steps()), 1e-3F);
      }
      adapter.save(at(to), "");
      trainer.optimizer().save(at(to) / "optimizer");
    });
  };
  save_random("start", 1);
  train(kOne, "start", 6, "whole");
  train(kPublished, "start", 2, "first");
  train({4, {1, 4}}, "first", 2, "second");
  train({2, {2, 1, 2}}, "second", 2, "third");
  expect_close(adapter_at("third"), adapter_at("whole"), 1e-4);
  expect_close(tensors_of(at("third") / "optimizer"), tensors_of(at("whole") / "optimizer"), 1e-4);

  train(kPublished, "first", 2, "resumed");
  train(kPublished, "start", 4, "unbroken");
  EXPECT_EQ(adapter_at("resumed"), adapter_at("unbroken"));
}

TEST_F(ShardedFiles, ATrainableModelIsSavedWhole) {
  const ModelOptions trainable{.device = kExact.device, .trainable = true};
  const auto save = [&](const std::string& name) {
    return [&, name](Model& model) {
      save_parameters(model.backend(), model.parameters(), at(name + ".masters"));
      load_parameters(model.backend(), model.parameters(), at("one.masters"));
      model.save(at(name));
    };
  };
  for (const auto& [name, ranks] : {std::pair("one", kOne), std::pair("eight", kPublished)}) {
    fs::create_directory(at(name));
    on(ranks, save(name), trainable);
  }
  EXPECT_EQ(tensors_of(at("eight.masters")), tensors_of(at("one.masters")));
  const Checkpoint whole(at("one"));
  const Checkpoint gathered(at("eight"));
  for (const auto& [name, tensor] : whole.tensors()) {
    EXPECT_EQ(gathered.tensors().at(name).floats(), tensor.floats()) << name;
  }
}

TEST_F(ShardedFiles, ATeachersLogitsAreBegunInOneLayoutAndFinishedInAnother) {
  const std::vector<Example> examples = some_examples();
  const auto write = [&](const Model& model, const TopLogitsOptions& options) {
    write_top_logits({&model}, examples, at("logits"), options);
  };
  on({2, {2}}, [&](Model& model) {
    const auto stop = [](int64_t, int64_t) { fail("stopped"); };
    EXPECT_THROW(write(model, {.top_k = 8, .batch_tokens = 4, .on_progress = stop}), Error);
  });
  on(kPublished, [&](Model& model) {
    write(model, {.top_k = 8, .batch_tokens = 4});
    EXPECT_THAT([&] { write(model, {}); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("exists already")));
  });
  on(kOne, [&](Model& model) {
    const CachedTeacher teacher(at("logits"), examples, model.config().vocabulary);
    const Divergences figures = distill_loss({&model}, teacher, examples, 64);
    EXPECT_THAT(figures.reference_logprobs,
                testing::Pointwise(testing::FloatNear(1e-4F), joined(score(model, examples, {}))));
    EXPECT_THAT(figures.kl, testing::Each(testing::FloatNear(0, 1e-5F)));
  });
}

}  // namespace
}  // namespace nybble::sharded
