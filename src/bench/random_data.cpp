#include "bench/random_data.h"

#include <utility>

#include "core/random.h"
#include "format/codecs.h"

namespace nybble::bench {
namespace {

constexpr int64_t kPieces = 1024;
/// In 16-bit values. It divides no width, so that rows begin at ever different places in a piece.
constexpr int64_t kPieceSize = 8 * 257;

/// Block scales run from 64 to 448, as most do in real checkpoints.
constexpr int kLeastScale = 0x68;
constexpr int kMostScale = 0x7E;
constexpr float kNvfp4Deviation = 682;  ///< of a random code times such a scale

int32_t piece_at(uint64_t seed, int64_t place) {
  return static_cast<int32_t>(random_bits(seed, place) % kPieces);
}

template <typename Draw>
std::vector<uint16_t> pool_values(uint64_t seed, const Draw& draw) {
  std::vector<uint16_t> values(kPieces * kPieceSize);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = draw(random_bits(seed, index));
  }
  return values;
}

/// The sum of three uniform draws is near enough to normal, and much quicker to make.
std::vector<uint16_t> bell_curve(uint64_t seed, float deviation) {
  return pool_values(seed, [deviation](uint64_t bits) {
    const auto sum = (bits & 0xFFFFF) + (bits >> 20 & 0xFFFFF) + (bits >> 40 & 0xFFFFF);
    return float_to_bf16(deviation * (static_cast<float>(sum) * 0x1p-19F - 3));
  });
}

uint16_t four_codes(uint64_t bits) {
  return static_cast<uint16_t>(bits);
}

uint16_t two_scales(uint64_t bits) {
  const auto scale = [](uint64_t x) { return kLeastScale + x % (kMostScale - kLeastScale + 1); };
  return static_cast<uint16_t>(scale(bits) << 8 | scale(bits >> 32));
}

uint64_t scale_seed(const RandomWeight& weight) {
  return named_seed(weight.seed, "s");
}

/// Differs from matrix to matrix, so that a check sees a kernel take the wrong one.
float global_scale(const RandomWeight& weight, int64_t matrix) {
  const float spread = 0.75F + random_uniform(named_seed(weight.seed, "g"), matrix) / 2;
  return spread * RandomData::kWeightDeviation / kNvfp4Deviation;
}

}  // namespace

// The pieces travel as f32, which every back end copies bit for bit.
RandomData::Pool::Pool(Backend& backend, std::vector<uint16_t> values)
    : values_(std::move(values)),
      pieces_(backend.arena().persistent(DType::f32, {kPieces, kPieceSize / 2})) {
  backend.write(values_.data(), pieces_);
}

std::shared_ptr<std::byte> RandomData::Pool::draw(Backend& backend, uint64_t seed,
                                                  int64_t bytes) const {
  std::vector<int32_t> order(ceil_div(bytes, 2 * kPieceSize));
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    order[place] = piece_at(seed, place);
  }
  const auto array =
      std::make_shared<Tensor>(backend.empty(DType::f32, {std::ssize(order), pieces_.cols()}));
  backend.gather_rows(pieces_, backend.upload(order), *array);
  return {array, array->data<std::byte>()};
}

uint16_t RandomData::Pool::at(uint64_t seed, int64_t index) const {
  return values_[piece_at(seed, index / kPieceSize) * kPieceSize + index % kPieceSize];
}

RandomData::RandomData(Backend& backend, uint64_t seed)
    : backend_(&backend),
      activations_(backend, bell_curve(named_seed(seed, "activations"), 1)),
      weights_(backend, bell_curve(named_seed(seed, "weights"), kWeightDeviation)),
      codes_(backend, pool_values(named_seed(seed, "codes"), four_codes)),
      scales_(backend, pool_values(named_seed(seed, "scales"), two_scales)) {}

Tensor RandomData::activations(uint64_t seed, DType dtype, Shape shape) const {
  Tensor drawn(activations_.draw(*backend_, seed, 2 * shape.size()), DType::bf16, shape);
  if (dtype == DType::bf16) {
    return drawn;
  }
  Tensor widened = backend_->empty(dtype, shape);
  backend_->convert(drawn, widened);
  return widened;
}

Tensor RandomData::stacked(const RandomWeight& weight) const {
  return {weights_.draw(*backend_, weight.seed, weight.bytes()),
          DType::bf16,
          {weight.matrices * weight.shape.rows, weight.shape.cols}};
}

std::vector<HostMatrix> RandomData::matrices(const RandomWeight& weight) const {
  HostMatrix matrix{.encoding = weight.nvfp4 ? Encoding::nvfp4 : Encoding::bf16,
                    .shape = weight.shape};
  const Pool& pool = weight.nvfp4 ? codes_ : weights_;
  const auto data = pool.draw(*backend_, weight.seed, weight.matrices * matrix.data_bytes());
  const auto scales =
      scales_.draw(*backend_, scale_seed(weight), weight.matrices * matrix.scale_bytes());
  matrix.owner =
      std::make_shared<std::vector<std::shared_ptr<std::byte>>>(std::vector{data, scales});

  std::vector<HostMatrix> matrices;
  for (int64_t index = 0; index < weight.matrices; ++index) {
    matrix.data = data.get() + index * matrix.data_bytes();
    if (weight.nvfp4) {
      matrix.block_scales = reinterpret_cast<uint8_t*>(scales.get()) + index * matrix.scale_bytes();
      matrix.global_scale = global_scale(weight, index);
    }
    matrices.push_back(matrix);
  }
  return matrices;
}

std::shared_ptr<const Weight> RandomData::load(const RandomWeight& weight) const {
  return backend_->load_weight(matrices(weight));
}

double RandomData::element(const RandomWeight& weight, int64_t matrix, int64_t row,
                           int64_t col) const {
  const int64_t index = (matrix * weight.shape.rows + row) * weight.shape.cols + col;
  if (!weight.nvfp4) {
    return bf16_to_float(weights_.at(weight.seed, index));
  }
  const int64_t block = index / kNvfp4Block;
  const auto code = static_cast<uint8_t>(codes_.at(weight.seed, index / 4) >> 4 * (index % 4));
  const auto scale =
      static_cast<uint8_t>(scales_.at(scale_seed(weight), block / 2) >> 8 * (block % 2));
  return double{e2m1_to_float(code)} * e4m3_to_float(scale) * global_scale(weight, matrix);
}

}  // namespace nybble::bench
