#include "backend/cpu/link.h"

#include <algorithm>

#include "backend/cpu/weights.h"
#include "backend/link.h"

namespace nybble::cpu {
namespace {

/// Codes, and then scales.
void copy_matrix(const HostMatrix& matrix, const Tensor& row) {
  std::byte* scales = std::copy_n(matrix.data, matrix.data_bytes(), row.data<std::byte>());
  std::copy_n(reinterpret_cast<const std::byte*>(matrix.block_scales), matrix.scale_bytes(),
              scales);
}

class CpuLink final : public Link {
 public:
  explicit CpuLink(const Arena& arena) : arena_(arena) {}

  bool shares_memory() const override { return true; }
  const Arena& host_arena() const override { return arena_; }

  Transfer fetch(std::vector<Copy> copies) override {
    for (const auto& [from, to] : copies) {
      std::copy_n(from.data<std::byte>(), from.bytes(), to.data<std::byte>());
    }
    return {};
  }

  Transfer stow(std::vector<Copy> copies) override { return fetch(std::move(copies)); }

  int64_t matrix_bytes(Encoding encoding, Shape shape) const override {
    constexpr int64_t kLine = 64;
    const HostMatrix matrix{.encoding = encoding, .shape = shape};
    return ceil_div(matrix.data_bytes() + matrix.scale_bytes(), kLine) * kLine;
  }

  std::shared_ptr<Weight> lodge(std::span<const Encoding> encodings, Shape shape,
                                const Tensor& room) override {
    std::vector<HostMatrix> matrices;
    for (const Encoding encoding : encodings) {
      matrices.push_back({.encoding = encoding, .shape = shape});
    }
    return std::make_shared<CpuWeight>(std::move(matrices), room);
  }

  Image make_image(const Weight& /*lodged*/, const HostMatrix& matrix, const Tensor& row) override {
    copy_matrix(matrix, row);
    return {row, matrix.global_scale};
  }

  Transfer bring(Weight& lodged, std::vector<Move> moves) override {
    auto& weight = dynamic_cast<CpuWeight&>(lodged);
    for (const Move& move : moves) {
      if (move.image.row) {
        fetch({{move.image.row, weight.room().row_range(move.place, 1)}});
        weight.move(move.matrix, move.place, move.image.global_scale);
      }
    }
    return start_readers(moves,
                         [&weight](size_t /*reader*/, const Move& move, const HostMatrix& matrix) {
                           copy_matrix(matrix, weight.room().row_range(move.place, 1));
                           weight.move(move.matrix, move.place, matrix.global_scale);
                         });
  }

 private:
  const Arena& arena_;
};

}  // namespace

std::shared_ptr<Link> make_link(const Arena& arena) {
  return std::make_shared<CpuLink>(arena);
}

}  // namespace nybble::cpu
