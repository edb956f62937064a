// What the CPU's ways of cutting and fusing products must not change.

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu.h"
#include "backend/harness.h"
#include "format/codecs.h"

namespace nybble::kernel_test {
namespace {

class CpuProducts : public Kernel {
 protected:
  /// Every code, with scales of both signs that include the subnormal ones.
  HostMatrix packed(Shape shape) {
    const auto bytes = std::make_shared<std::vector<uint8_t>>(shape.size() * 9 / 16);
    for (int64_t i = 0; i < std::ssize(*bytes); ++i) {
      const bool scale = i >= shape.size() / 2;
      (*bytes)[i] = random_.between(0, scale ? 80 : 127) + 128 * random_.between(0, 1);
    }
    return {.encoding = Encoding::nvfp4,
            .shape = shape,
            .data = reinterpret_cast<const std::byte*>(bytes->data()),
            .block_scales = bytes->data() + shape.size() / 2,
            .global_scale = 0.013F,
            .owner = bytes};
  }

  HostMatrix plain(Shape shape) {
    const auto values = std::make_shared<Tensor>(put(normal(shape.rows, shape.cols, 0.1)));
    return {.encoding = activations() == DType::f32 ? Encoding::f32 : Encoding::bf16,
            .shape = shape,
            .data = values->data<std::byte>(),
            .owner = values};
  }

  Table multiply(Backend& device, const Table& x, const HostMatrix& w, bool transposed) {
    const Tensor y = poisoned(x.rows, transposed ? w.shape.cols : w.shape.rows, DType::f32);
    device.matmul(put(x), *device.load_weight({&w, 1}), {.transposed = transposed}, y);
    return get(y);
  }
};

TEST_P(CpuProducts, MatchAcrossBlocksAndRuns) {
  const Shape shape = {613, 1168};
  for (const HostMatrix& w : {packed(shape), plain(shape)}) {
    Table values(shape.rows, shape.cols);
    std::ranges::copy(decode_matrix(w), values.values.begin());
    const auto weight = backend().load_weight({&w, 1});
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(str(encoding_name(w.encoding), transposed ? ", transposed" : ""));
      const Table x = normal(290, transposed ? shape.rows : shape.cols);
      const Tensor y = poisoned(x.rows, transposed ? shape.cols : shape.rows, DType::f32);
      run({y}, [&, input = put(x)](Backend& device) {
        device.matmul(input, *weight, {.transposed = transposed}, y);
      });
      const Table whole = get(y);
      for (const int count : {1, 15, 16, 17, 48, 64, 65}) {
        const Indices rows = indices(count, x.rows);
        expect_same_bits(str(count, " rows"), multiply(backend(), x.pick(rows), w, transposed),
                         whole.pick(rows));
      }
      const Indices rows = {0, 100, 159, 160, 289};
      expect_near("y", put_f32(whole.pick(rows)),
                  reference::matmul(x.pick(rows), {values}, {.transposed = transposed},
                                    Table(std::ssize(rows), y.cols())));
    }
  }
}

TEST_P(CpuProducts, DoNotDependOnTheBatchAtTheEndsOfTheRange) {
  for (const HostMatrix& w :
       {packed({64, 128}), packed({64, 512}), plain({64, 128}), plain({64, 512})}) {
    const Shape shape = w.shape;
    for (const double size : {0x1p-126, 0x1p-118, 0x1p124}) {
      Table x = normal(70, shape.cols, size);
      for (int64_t i = 0; size > 1 && i < std::ssize(x.values); ++i) {
        x.values[i] *=
            i % (shape.cols + 1) == 0 ? 1 : 0;  // one a row, so that no infinities cancel
      }
      const Table whole = multiply(backend(), x, w, false);
      for (int32_t row = 0; row < x.rows; ++row) {
        expect_same_bits(str(encoding_name(w.encoding), " times values near ", size),
                         multiply(backend(), x.pick({row}), w, false), whole.pick({row}));
      }
    }
  }
}

TEST_P(CpuProducts, FuseWithTheBitsOfThePlainKernels) {
  constexpr int64_t kIn = 96;
  constexpr int64_t kOut = 600;
  constexpr int64_t kRank = 8;
  const auto experts = [&](Shape shape, bool quantized) {
    return backend().load_weight(
        std::vector{plain(shape), quantized ? packed(shape) : plain(shape), plain(shape)});
  };
  const auto gate = experts({kOut, kIn}, true);
  const auto up = experts({kOut, kIn}, true);
  const auto narrow = experts({40, kIn}, true);
  const auto factor = experts({kOut, kRank}, false);
  const Tensor x = put(normal(50, kIn));

  for (const Indices& offsets : {Indices{0, 1, 2, 2}, {0, 3, 10, 30}, {0, 0, 300, 340}}) {
    const int64_t count = offsets.back();
    const Tensor rows = put(indices(count, x.rows()));
    const Term adapter = {put(normal(count, kRank)), factor.get(), 0.5F};
    const Sum gates = {{{x, gate.get(), 1, rows}, adapter}, poisoned(count, kOut)};
    const Sum ups = {{{x, up.get(), 1, rows}}, poisoned(count, kOut)};
    const Sum other = {{{x, narrow.get(), 2, rows}}, poisoned(count, 40, DType::f32)};
    const Tensor gated = poisoned(count, kOut);
    const Tensor dx = poisoned(count, kIn);

    const auto check = [&](Projections call, const std::vector<Tensor>& outputs) {
      call.expert_offsets = put(offsets);
      backend().Backend::project(call);
      std::vector<Table> expected;
      for (const Tensor& output : outputs) {
        expected.push_back(get(output));
        backend().zero(output);
      }
      run(outputs, [&](Backend& device) { device.project(call); });
      for (size_t i = 0; i < outputs.size(); ++i) {
        expect_same_bits(str("output ", i, " of ", count, " rows"), get(outputs[i]), expected[i]);
      }
    };
    check({.sums = {gates, other, ups}}, {gates.y, other.y, ups.y});
    check({.sums = {{gates.terms}, {ups.terms}}, .gated = gated}, {gated});
    check({.sums = {gates, ups}, .gated = gated}, {gates.y, ups.y, gated});
    check({.sums = {{{{gates.y, gate.get()}, {ups.y, up.get()}}, dx}}, .transposed = true}, {dx});
  }
}

std::vector<Target> cpu_targets() {
  std::vector<Target> all = targets();
  std::erase_if(all, [](const Target& target) { return target.name.starts_with("cuda"); });
  return all;
}

INSTANTIATE_TEST_SUITE_P(Kernels, CpuProducts, ::testing::ValuesIn(cpu_targets()),
                         ::testing::PrintToStringParamName());

class FusedChains : public CpuProducts {};

TEST_P(FusedChains, GiveTheBitsOfAvx2) {
  const auto avx2 = make_cpu_backend({.threads = 1, .instruction_set = "avx2"});
  const Shape shape = {608, 480};  // avx512_bf16 sums longer rows in another order
  for (const HostMatrix& w : {packed(shape), plain(shape)}) {
    for (const bool transposed : {false, true}) {
      for (const int tokens : {1, 2, 45}) {
        const Table x = normal(tokens, transposed ? shape.rows : shape.cols);
        expect_same_bits(str(tokens, " tokens by ", encoding_name(w.encoding)),
                         multiply(backend(), x, w, transposed), multiply(*avx2, x, w, transposed));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, FusedChains,
                         ::testing::Values(Target{"avx512_bf16", DType::bf16},
                                           Target{"avx512", DType::bf16},
                                           Target{"avx512", DType::f32}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace nybble::kernel_test
