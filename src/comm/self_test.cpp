#include "comm/self_test.h"

#include <algorithm>
#include <chrono>
#include <functional>

#include "backend/backend.h"
#include "comm/joint_work.h"
#include "core/random.h"

namespace nybble {
namespace {

using Values = std::vector<float>;

constexpr int64_t kSmall = 1001;
constexpr int64_t kLarge = int64_t{1} << 20;

/// Of such different sizes that their sum depends on its order.
Values values_of(int from, int to, int64_t count) {
  Random random(random_bits(from, to));
  Values values(count);
  for (float& value : values) {
    const uint64_t bits = random.bits();
    value = (static_cast<float>(bits >> 40) - 0x1p23F) / static_cast<float>(1 << (bits % 24));
  }
  return values;
}

void append(Values& values, const Values& more) {
  values.insert(values.end(), more.begin(), more.end());
}

class Test {
 public:
  explicit Test(const Communicator& ranks)
      : ranks_(ranks), backend_(*ranks.backend()), rank_(ranks.rank()), work_(ranks) {}

  double run() {
    gather();
    exchange();
    sum(kSmall);
    narrow_sum();
    const double seconds = sum(kLarge);
    work_.finish();
    return kLarge * sizeof(float) / seconds;
  }

 private:
  Tensor column(const Values& values) const { return backend_.upload(values).with_cols(1); }

  void expect(const char* what, const Tensor& found, const Values& wanted) {
    work_.attempt([&] {
      require(backend_.download<float>(found) == wanted, "rank ", rank_, " got wrong values from ",
              what, " among ", ranks_.description());
    });
  }

  void gather() {
    Values all;
    for (int from = 0; from < ranks_.size(); ++from) {
      append(all, values_of(from, 0, kSmall));
    }
    expect("an all-gather", ranks_.all_gather(column(values_of(rank_, 0, kSmall))), all);

    const int root = ranks_.size() - 1;
    const Tensor own = column(values_of(rank_, 0, kSmall));
    ranks_.broadcast(own, root);
    expect("a broadcast", own, values_of(root, 0, kSmall));
  }

  /// A third of the pairs of ranks exchange nothing.
  void exchange() {
    const auto count = [](int from, int to) { return (from + 2 * to + 2) % 3 * 50 * kSmall; };
    std::vector<int64_t> sent;
    std::vector<int64_t> received;
    Values outgoing;
    Values incoming;
    for (int peer = 0; peer < ranks_.size(); ++peer) {
      append(outgoing, values_of(rank_, peer, sent.emplace_back(count(rank_, peer))));
      append(incoming, values_of(peer, rank_, received.emplace_back(count(peer, rank_))));
    }
    const Communicator::Pending pending = ranks_.start_all_to_all(column(outgoing), sent, received);
    sum(kSmall);
    expect("an overlapped all-to-all", pending(), incoming);
  }

  void narrow_sum() {
    const auto rounded = [](float value) { return bf16_to_float(float_to_bf16(value)); };
    Values total(kSmall);
    for (int from = 0; from < ranks_.size(); ++from) {
      std::ranges::transform(total, values_of(from, 0, kSmall), total.begin(),
                             [&](float sum, float term) { return sum + rounded(term); });
    }
    std::ranges::transform(total, total.begin(), rounded);
    const Tensor wide = column(values_of(rank_, 0, kSmall));
    const Tensor narrow = backend_.empty(DType::bf16, wide.shape());
    backend_.convert(wide, narrow);
    backend_.convert(ranks_.sum(narrow), wide);
    expect("a sum in bf16", wide, total);
  }

  /// Returns its seconds.
  double sum(int64_t count) {
    Values total = values_of(0, 0, count);
    for (int from = 1; from < ranks_.size(); ++from) {
      std::ranges::transform(total, values_of(from, 0, count), total.begin(), std::plus());
    }
    const Tensor own = column(values_of(rank_, 0, count));
    expect("a sum", ranks_.sum(own), total);

    ranks_.barrier();
    const auto start = std::chrono::steady_clock::now();
    ranks_.sum(own);
    backend_.synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  const Communicator& ranks_;
  Backend& backend_;
  int rank_;
  JointWork work_;
};

}  // namespace

double self_test(const Communicator& ranks) {
  require(ranks.size() > 1, "a rank that is alone has no collectives to test");
  return Test(ranks).run();
}

}  // namespace nybble
