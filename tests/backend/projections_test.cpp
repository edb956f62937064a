#include <algorithm>

#include "backend/matrices.h"

namespace nybble::kernel_test {
namespace {

/// A term beside what the reference needs of it.
struct KnownTerm {
  Table x;  ///< gathered
  std::vector<Table> values;
  std::shared_ptr<const Weight> weight;
  Term term;
};

using KnownSum = std::vector<KnownTerm>;

struct Input {
  Table gathered;
  Tensor x;
  Tensor rows;
};

/// How rows are shared among experts. A lone matrix has two offsets.
struct Shares {
  Indices offsets;

  int64_t rows() const { return offsets.back(); }
  int64_t matrices() const { return std::ssize(offsets) - 1; }
};

class Projecting : public WithMatrices {
 protected:
  Input input(int64_t cols, bool gathers) {
    const Table x = normal(gathers ? 50 : shares_.rows(), cols);
    const Indices rows = indices(shares_.rows(), 50);
    return gathers ? Input{x.pick(rows), put(x), put(rows)} : Input{x, put(x), {}};
  }

  KnownTerm term(const Input& in, Encoding encoding, int64_t features, float scale = 1) {
    const int64_t depth = in.x.cols();
    const Matrices matrices = make(std::vector(shares_.matrices(), encoding),
                                   transposed_ ? Shape{depth, features} : Shape{features, depth});
    const auto weight = backend().load_weight(matrices.stored);
    return {in.gathered, matrices.values, weight, {in.x, weight.get(), scale, in.rows}};
  }

  /// A weight, and with a rank the second factor of its adapter.
  KnownSum adapted(const Input& in, Encoding encoding, int64_t features, int64_t rank) {
    KnownSum sum = {term(in, encoding, features)};
    if (rank > 0) {
      sum.push_back(term(input(rank, false), Encoding::bf16, features, 0.75F));
    }
    return sum;
  }

  int64_t features_of(const KnownSum& sum) const {
    return transposed_ ? sum[0].values[0].cols : sum[0].values[0].rows;
  }

  Projections projections_of(const std::vector<KnownSum>& sums, DType dtype) {
    Projections projections{
        .transposed = transposed_,
        .expert_offsets = shares_.matrices() > 1 ? put(shares_.offsets) : Tensor()};
    for (const KnownSum& known : sums) {
      Sum& sum = projections.sums.emplace_back();
      sum.y = poisoned(shares_.rows(), features_of(known), dtype);
      for (const KnownTerm& term : known) {
        sum.terms.push_back(term.term);
      }
    }
    return projections;
  }

  Table expected(const KnownSum& sum, Table y) const {
    for (const KnownTerm& term : sum) {
      const reference::Form form = {.transposed = transposed_,
                                    .scale = term.term.scale,
                                    .accumulate = true,
                                    .offsets = shares_.offsets};
      y = reference::matmul(term.x, term.values, form, y);
    }
    return y;
  }

  /// Checks the sums in f32, where no term is rounded, and that each has the same bits alone.
  void check(const std::vector<KnownSum>& sums, bool accumulate = false) {
    Projections all = projections_of(sums, DType::f32);
    std::vector<Table> old;
    std::vector<Tensor> outputs;
    for (Sum& sum : all.sums) {
      old.push_back(normal_f32(sum.y.rows(), sum.y.cols(), accumulate ? 1 : 0));
      outputs.push_back(sum.y = accumulate ? put_f32(old.back()) : sum.y);
    }
    all.accumulate = accumulate;
    run(outputs, [&](Backend& device) { device.project(all); });
    for (size_t i = 0; i < sums.size(); ++i) {
      expect_near(str("sum ", i), outputs[i], expected(sums[i], old[i]));
      Projections alone = all;
      alone.sums = {{all.sums[i].terms, put_f32(old[i])}};
      backend().project(alone);
      expect_same_bits(str("sum ", i, " alone"), get(alone.sums[0].y), get(outputs[i]));
    }
  }

  /// Gating changes no bit of the plain kernels' result, whether the halves are kept or not.
  void check_gated(const KnownSum& gate, const KnownSum& up) {
    const Projections plain = projections_of({gate, up}, activations());
    backend().project(plain);
    const Tensor wanted = poisoned(shares_.rows(), features_of(gate));
    backend().swiglu(plain.sums[0].y, plain.sums[1].y, wanted);
    for (const bool kept : {true, false}) {
      Projections fused = projections_of({gate, up}, activations());
      fused.gated = poisoned(wanted.rows(), wanted.cols());
      for (Sum& sum : fused.sums) {
        sum.y = kept ? sum.y : Tensor();
      }
      backend().project(fused);
      expect_same_bits("gated", get(fused.gated), get(wanted));
      for (size_t i = 0; kept && i < 2; ++i) {
        expect_same_bits(str("half ", i), get(fused.sums[i].y), get(plain.sums[i].y));
      }
    }
  }

  /// Runs `body` on batches that, on a GPU, need blocks of every shape.
  void in_every_setting(const std::function<void(Encoding)>& body) {
    std::vector<Shares> all = {{{0, 0}}, {{0, 1}}, {{0, 70}}, {{0, 3, 3, 4, 90, 101}}};
    if (on_gpu()) {
      all.push_back(random_shares(150, 3));
      all.push_back(random_shares(50, 170));
    }
    for (const Shares& shares : all) {
      shares_ = shares;
      for (const Encoding encoding : {Encoding::nvfp4, Encoding::bf16}) {
        SCOPED_TRACE(str(shares.rows(), " rows on ", shares.matrices(), " matrices in encoding ",
                         static_cast<int>(encoding)));
        body(encoding);
      }
    }
  }

  Shares random_shares(int experts, int most_rows) {
    Shares shares{{0}};
    for (int e = 0; e < experts; ++e) {
      shares.offsets.push_back(shares.offsets.back() + random_.between(0, most_rows));
    }
    return shares;
  }

  Shares shares_;
  bool transposed_ = false;
};

TEST_P(Projecting, SeveralWeightsReadTheSameRows) {
  in_every_setting([&](Encoding encoding) {
    const Input in = input(64, shares_.matrices() > 1);
    check({adapted(in, encoding, 192, 0), adapted(in, encoding, 64, 72),
           adapted(in, encoding, 64, 8)});
  });
}

TEST_P(Projecting, UnlikeSumsKeepTheirBits) {
  shares_ = {{0, 2, 37}};
  const Input in = input(128, true);
  check({adapted(in, Encoding::nvfp4, 64, 4), adapted(in, Encoding::bf16, 40, 16),
         adapted(in, Encoding::nvfp4, 64, 16), adapted(in, Encoding::nvfp4, 33, 0),
         adapted(input(64, false), Encoding::nvfp4, 64, 0)});
  check(std::vector(5, adapted(in, Encoding::bf16, 32, 8)));
  check({{term(in, Encoding::bf16, 64), term(in, Encoding::nvfp4, 64)},
         {term(in, Encoding::nvfp4, 64), term(in, Encoding::bf16, 64, 0)}});
  check_gated(adapted(in, Encoding::nvfp4, 64, 4), adapted(in, Encoding::bf16, 64, 16));
}

TEST_P(Projecting, GatingChangesNoBits) {
  in_every_setting([&](Encoding encoding) {
    const Input in = input(128, shares_.matrices() > 1);
    check_gated(adapted(in, encoding, 192, 16), adapted(in, encoding, 192, 0));
  });
}

TEST_P(Projecting, AnInputGradientSumsWeightsAndAdapters) {
  transposed_ = true;
  in_every_setting([&](Encoding encoding) {
    const KnownSum sum = {term(input(64, false), encoding, 320),
                          term(input(128, false), encoding, 320, -2),
                          term(input(8, false), Encoding::bf16, 320),
                          term(input(16, false), Encoding::bf16, 320, 0.5F)};
    check({sum}, encoding == Encoding::nvfp4);
  });
}

TEST_P(Projecting, OtherAdaptersTermsChangeNoValue) {
  in_every_setting([&](Encoding encoding) {
    const Input in = input(128, shares_.matrices() > 1);
    const Tensor owners = put(Indices(50 + shares_.rows(), 1));
    KnownSum others;
    for (const int64_t rank : {3, 64, 8, 16, 4, 16}) {
      others.push_back(term(input(rank, false), Encoding::bf16, 64));
      backend().keep_rows(owners, in.rows, 0, others.back().term.x);
    }
    for (const int64_t rank : {0, 4, 16}) {
      KnownSum own = adapted(in, encoding, 64, rank);
      own.back().term.scale = 1;
      KnownSum mixed = own;
      mixed.insert(mixed.begin() + 1, others.begin(), others.begin() + 3);
      mixed.insert(mixed.end(), others.begin() + 3, others.end());
      const Projections both = projections_of({own, mixed}, activations());
      backend().project(both);
      expect_equal(str("beside rank ", rank), both.sums[1].y, get(both.sums[0].y));
    }
  });
}

TEST_P(Projecting, AChoiceOfAStacksMatricesHasTheirBitsAndNoCopy) {
  shares_ = {{0, 3, 3, 80}};
  const Indices chosen{4, 0, 2};
  for (const Encoding encoding : {Encoding::nvfp4, Encoding::bf16}) {
    for (const int64_t side : {48, 128}) {
      const Matrices all = make(std::vector(5, encoding), {side, side});
      const auto alone = backend().load_weight({{all.stored[4], all.stored[0], all.stored[2]}});
      const auto choice = backend().select_matrices(backend().load_weight(all.stored), chosen);
      EXPECT_LT(choice->bytes(), 100);
      const Tensor x = put(normal(shares_.rows(), side));
      for (const bool transposed : {false, true}) {
        const Product product{.transposed = transposed, .expert_offsets = put(shares_.offsets)};
        const Tensor wanted = poisoned(shares_.rows(), side);
        const Tensor y = poisoned(shares_.rows(), side);
        backend().matmul(x, *alone, product, wanted);
        backend().matmul(x, *choice, product, y);
        expect_same_bits(str("side ", side), get(y), get(wanted));
      }
      EXPECT_THROW(backend().select_matrices(choice, Indices{3}), Error);
    }
  }
}

NYBBLE_ON_EVERY_TARGET(Projecting);

}  // namespace
}  // namespace nybble::kernel_test
