#pragma once

// Adds a LoRA's update to one matrix, a band of rows at a time, in each format that can be stored.

#include <functional>
#include <span>

#include "compress/merge_rounding.h"
#include "core/thread_pool.h"
#include "format/adapter_file.h"
#include "format/matrix.h"

namespace nybble {

/// Takes a result's bytes, piece by piece.
using ByteSink = std::function<void(const void* data, int64_t bytes)>;

/// Writes `values`, rounded to nearest, in the type of the float tensor `like`.
void write_floats_as(const TensorHeader& like, const std::vector<float>& values,
                     const ByteSink& sink);

/// E4M3 weights, each times the scale of its block.
struct Fp8Matrix {
  Shape shape;
  const uint8_t* codes = nullptr;
  Shape block;                ///< those at the edges may be smaller
  std::vector<float> scales;  ///< a row for each band of blocks
};

class MatrixMerger {
 public:
  /// With an `entry` of rank zero, the update is zero.
  MatrixMerger(LoraEntry entry, LoraValues factors, MergeRounding rounding, ThreadPool& threads);

  /// Writes f32, f16 or bf16.
  Survival write_floats(const HostMatrix& base, Encoding encoding, const ByteSink& sink) const;

  /// How often an NVFP4 matrix's global scale must be doubled for the merged weights to fit.
  /// Doubling leaves the old weights on the grid, where any other factor would round them again.
  int doublings_needed(const HostMatrix& base) const;

  /// Writes the codes and then the block scales. A block keeps its grid unless another is nearer.
  Survival write_nvfp4(const HostMatrix& base, float global_scale, const ByteSink& sink) const;

  /// Writes the codes, and doubles the scales of blocks that would not fit.
  Survival write_fp8(Fp8Matrix& base, const ByteSink& sink) const;

 private:
  /// Given a row's number and its update, fills in the rest, and stores it at `bytes`.
  using RowWriter = std::function<Survival(int64_t index, MergedRow& row, std::byte* bytes)>;

  void fill_update(int64_t index, std::span<float> update) const;
  void for_rows(int64_t begin, int64_t count,
                const std::function<void(int64_t index, MergedRow& row)>& visit) const;
  Survival write_rows(int64_t row_bytes, const RowWriter& write, const ByteSink& sink) const;
  Survival round(MergedRow& row, int64_t index, Grid grid) const;
  std::vector<float> fitting_scales(const Fp8Matrix& base) const;

  LoraEntry entry_;
  LoraValues factors_;
  MergeRounding rounding_;
  ThreadPool* threads_;
};

}  // namespace nybble
