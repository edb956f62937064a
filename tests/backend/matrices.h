#pragma once

// Random weights for the tests of products.

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/harness.h"

namespace nybble::kernel_test {

/// Matrices as a file would hold them, beside their values.
struct Matrices {
  std::vector<HostMatrix> stored;
  std::vector<Table> values;

  /// The bytes start at an odd address, and end where their allocation does.
  void add(HostMatrix matrix, Table table, const std::vector<uint8_t>& data,
           const std::vector<uint8_t>& scales) {
    auto owner = std::make_shared<std::array<std::vector<uint8_t>, 2>>();
    const auto misalign = [](const std::vector<uint8_t>& bytes, std::vector<uint8_t>& copy) {
      copy.resize(bytes.size() + 1);
      std::ranges::copy(bytes, copy.begin() + 1);
      return copy.data() + 1;
    };
    matrix.data = reinterpret_cast<const std::byte*>(misalign(data, owner->front()));
    matrix.block_scales = scales.empty() ? nullptr : misalign(scales, owner->back());
    matrix.owner = owner;
    stored.push_back(std::move(matrix));
    values.push_back(std::move(table));
  }

  void add_nvfp4(const Table& codes, const Table& scales, float global_scale) {
    Table table = codes;
    std::vector<uint8_t> data(codes.values.size() / 2);
    for (size_t i = 0; i < codes.values.size(); ++i) {
      const int code = static_cast<int>(codes.values[i]);
      const double scale = reference::e4m3(static_cast<int>(scales.values[i / 16]));
      table.values[i] = reference::e2m1(code) * scale * global_scale;
      data[i / 2] |= code << (i % 2 * 4);
    }
    add({.encoding = Encoding::nvfp4,
         .shape = {codes.rows, codes.cols},
         .global_scale = global_scale},
        table, data, {scales.values.begin(), scales.values.end()});
  }

  /// Magnitudes from 2^-7 to 1/2, of which only the top `precision` fraction bits may be set.
  void add_floats(Encoding encoding, Shape shape, int precision, Random& random) {
    const int fraction_bits = encoding == Encoding::f32 ? 23 : (encoding == Encoding::f16 ? 10 : 7);
    const int bias = encoding == Encoding::f16 ? 15 : 127;
    const int bytes = encoding == Encoding::f32 ? 4 : 2;
    precision = std::min(precision, fraction_bits);
    Table table(shape.rows, shape.cols);
    std::vector<uint8_t> data;
    for (double& value : table.values) {
      const uint32_t sign = random.between(0, 1);
      const int exponent = random.between(-7, -2);
      const uint32_t fraction = random.between(0, (1 << precision) - 1);
      value = std::ldexp(1 + std::ldexp(fraction, -precision), exponent) * (sign == 1 ? -1 : 1);
      const uint32_t bits = sign << (8 * bytes - 1) | (exponent + bias) << fraction_bits |
                            fraction << (fraction_bits - precision);
      for (int byte = 0; byte < bytes; ++byte) {
        data.push_back(bits >> (8 * byte));
      }
    }
    add({.encoding = encoding, .shape = shape}, table, data, {});
  }
};

class WithMatrices : public Kernel {
 protected:
  Matrices make(const std::vector<Encoding>& encodings, Shape shape) {
    Matrices matrices;
    for (const Encoding encoding : encodings) {
      if (encoding == Encoding::nvfp4) {
        const float global_scale = matrices.stored.size() % 2 == 0 ? 0.0123F : 0.0017F;
        const Table codes = integers(shape.rows, shape.cols, 0, 15);
        matrices.add_nvfp4(codes, integers(shape.rows, shape.cols / 16, 48, 80), global_scale);
      } else {
        matrices.add_floats(encoding, shape, on_gpu() ? 7 : 23, random_);
      }
    }
    return matrices;
  }
};

}  // namespace nybble::kernel_test
