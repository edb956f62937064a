// FP8 checkpoints of any shape, under each kind of scale.

#include <cmath>

#include "core/thread_pool.h"
#include "format/codecs.h"
#include "format/scratch.h"
#include "seeds.h"

namespace nybble::scratch {
namespace {

struct Scaling {
  std::string name;
  Shape block;
  std::vector<int64_t> shape;
};

Scaling draw_scaling(Random& random, Shape weight, Shape configured) {
  const std::vector<int64_t> blocks{ceil_div(weight.rows, configured.rows),
                                    ceil_div(weight.cols, configured.cols)};
  return pick<Scaling>(random, {{"m.weight_scale_inv", configured, blocks},
                                {"m.weight_scale", configured, blocks},
                                {"m.weight_scale", {1, weight.cols}, {weight.rows, 1}},
                                {"m.weight_scale", {1, weight.cols}, {weight.rows}},
                                {"m.weight_scale", weight, {}},
                                {"m.weight_scale", weight, {1, 1}}});
}

TEST(Fp8, EachWeightIsItsCodeTimesItsBlocksScale) {
  const Folder folder;
  ThreadPool threads(2);
  for_seeds(60, [&](Random& random) {
    const Shape shape{random.between(1, chance(random, 8) ? 300 : 20), random.between(1, 20)};
    const Shape configured{pick(random, {1, 3, 8, 128}), pick(random, {2, 7, 128})};
    const auto [name, block, scales_shape] = draw_scaling(random, shape, configured);
    SCOPED_TRACE(str(shape, " in blocks of ", block, " by ", name));

    std::vector<uint8_t> codes(shape.size());
    std::ranges::generate(codes, [&] { return random.between(0, 126) + pick(random, {0, 128}); });
    const int64_t across = ceil_div(shape.cols, block.cols);
    const bool exponents = chance(random, 3);
    std::vector<uint8_t> biased(ceil_div(shape.rows, block.rows) * across);
    std::vector<float> scales;
    for (uint8_t& exponent : biased) {
      exponent = random.between(97, 137);
      scales.push_back(std::ldexp(exponents ? 1 : 1 + random.uniform(), exponent - 127));
    }
    put(folder / "config.json", str(R"({"quantization_config": {"weight_block_size": [)",
                                    configured.rows, ", ", configured.cols, "]}}"));
    const Blob stored =
        exponents ? Blob{"F8_E8M0", scales_shape, bytes_of(biased)} : f32(scales_shape, scales);
    put_tensors(
        folder / "model.safetensors",
        {{"m.weight", {"F8_E4M3", {shape.rows, shape.cols}, bytes_of(codes)}}, {name, stored}});

    const auto read = [&](Encoding encoding, ThreadPool* pool) {
      return decode_matrix(Checkpoint(folder, encoding).matrix("m", shape, pool));
    };
    const std::vector<float> exact = read(Encoding::f32, nullptr);
    const std::vector<float> narrow = read(Encoding::bf16, &threads);
    for (int64_t i = 0; i < shape.size(); ++i) {
      const int64_t index = i / shape.cols / block.rows * across + i % shape.cols / block.cols;
      ASSERT_EQ(exact[i], e4m3_to_float(codes[i]) * scales[index]) << i;
      ASSERT_LE(std::abs(narrow[i] - exact[i]), std::abs(exact[i]) * 0x1p-8) << i;
    }
  });
}

}  // namespace
}  // namespace nybble::scratch
