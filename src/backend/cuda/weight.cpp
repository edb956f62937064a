#include "backend/cuda/weight.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "backend/cuda/hopper/product.h"
#include "backend/cuda/hopper/tiling.h"
#include "core/error.h"

namespace nybble::cuda {
namespace {

/// Every array starts where 16-byte copies can read it.
int64_t padded(int64_t bytes) {
  return ceil_div(bytes, 16) * 16;
}

Shape common_shape(std::span<const HostMatrix> matrices) {
  require(!matrices.empty(), "a weight needs at least one matrix");
  const Shape shape = matrices.front().shape;
  for (const HostMatrix& matrix : matrices) {
    require(matrix.shape == shape, "a weight's matrices differ in shape: ", shape, " and ",
            matrix.shape);
    require(matrix.encoding != Encoding::nvfp4 || shape.cols % kNvfp4Block == 0,
            "an NVFP4 matrix needs a multiple of 16 columns, but is ", shape);
  }
  return shape;
}

Shape shape_of_each(const Tensor& stacked, int64_t matrices) {
  require(stacked.dtype() == DType::bf16, "a weight on cuda must be bf16, not ", stacked.dtype());
  require(matrices > 0 && stacked.rows() % matrices == 0, "a tensor of ", stacked.shape(),
          " does not hold ", matrices, " equal matrices");
  return {stacked.rows() / matrices, stacked.cols()};
}

MatrixStack empty_stack(const Weight& weight) {
  return {.count = static_cast<int>(weight.matrices()),
          .rows = static_cast<int>(weight.shape().rows),
          .cols = static_cast<int>(weight.shape().cols)};
}

float float_at(const HostMatrix& matrix, int64_t index) {
  if (matrix.encoding == Encoding::f32) {
    float value = 0;
    std::memcpy(&value, matrix.data + index * 4, 4);
    return value;
  }
  uint16_t bits = 0;
  std::memcpy(&bits, matrix.data + index * 2, 2);
  return f16_to_float(bits);
}

/// Copies bytes that are on the host, or on the GPU already.
void bring(Device& device, const void* from, void* to, int64_t bytes) {
  cudaPointerAttributes source{};
  check(cudaPointerGetAttributes(&source, from), "locate a weight");
  if (source.type == cudaMemoryTypeDevice) {
    device.copy(from, to, bytes);
  } else {
    device.write(from, to, bytes);
  }
}

void upload_data(Device& device, const HostMatrix& matrix, uint8_t* to) {
  if (matrix.encoding == Encoding::nvfp4 || matrix.encoding == Encoding::bf16) {
    bring(device, matrix.data, to, matrix.data_bytes());
    return;
  }
  constexpr int64_t kPiece = int64_t{1} << 18;
  const int64_t size = matrix.shape.size();
  std::vector<uint16_t> rounded(std::min(size, kPiece));
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    const int64_t count = std::min(kPiece, size - begin);
    for (int64_t i = 0; i < count; ++i) {
      rounded[i] = float_to_bf16(float_at(matrix, begin + i));
    }
    device.write(rounded.data(), to + begin * 2, count * 2);
  }
}

/// Writes the matrix at `to`, in its file's order.
DeviceMatrix upload(Device& device, const HostMatrix& matrix, uint8_t* to) {
  upload_data(device, matrix, to);
  if (matrix.encoding != Encoding::nvfp4) {
    return {.data = to};
  }
  uint8_t* scales = to + padded(matrix.data_bytes());
  bring(device, matrix.block_scales, scales, matrix.scale_bytes());
  return {.data = to, .block_scales = scales, .global_scale = matrix.global_scale};
}

DeviceMatrix upload_as_tiles(Device& device, const HostMatrix& matrix, uint8_t* to) {
  const Tensor plain = device.scratch<uint8_t>(device_bytes(matrix));
  hopper::make_tiles(device, upload(device, matrix, plain.data<uint8_t>()), matrix.shape, to);
  return {.data = to, .global_scale = matrix.global_scale == 0 ? 1 : matrix.global_scale};
}

bool suit_tiles(std::span<const HostMatrix> matrices) {
  return matrices.size() <= hopper::kMostExperts &&
         std::ranges::all_of(matrices, [](const HostMatrix& matrix) {
           return matrix.encoding == Encoding::nvfp4 && matrix.shape.size() > 0 &&
                  (matrix.shape.rows | matrix.shape.cols) % hopper::kSide == 0;
         });
}

}  // namespace

int64_t device_bytes(const HostMatrix& matrix) {
  return matrix.encoding == Encoding::nvfp4
             ? padded(matrix.data_bytes()) + padded(matrix.scale_bytes())
             : padded(matrix.shape.size() * 2);
}

DeviceWeight::DeviceWeight(Device& device, std::span<const HostMatrix> matrices)
    : Weight(std::ssize(matrices), common_shape(matrices)),
      stack_(empty_stack(*this)),
      tiled_(device.hopper() && suit_tiles(matrices)) {
  const int64_t table_bytes =
      matrices.size() > 1 ? std::ssize(matrices) * int64_t{sizeof(DeviceMatrix)} : 0;
  bytes_ = table_bytes;
  for (const HostMatrix& matrix : matrices) {
    bytes_ += device_bytes(matrix);
  }
  uploaded_ = device.arena().persistent_bytes(bytes_);

  auto* next = reinterpret_cast<uint8_t*>(uploaded_.get());
  std::vector<DeviceMatrix> table;
  for (const HostMatrix& matrix : matrices) {
    table.push_back(tiled_ ? upload_as_tiles(device, matrix, next) : upload(device, matrix, next));
    table.back().place = static_cast<int>(table.size() - 1);
    next += device_bytes(matrix);
    (matrix.encoding == Encoding::nvfp4 ? has_nvfp4_ : has_bf16_) = true;
  }

  stack_.first = table.front();
  if (table_bytes > 0) {
    device.write(table.data(), next, table_bytes);
    stack_.table = reinterpret_cast<const DeviceMatrix*>(next);
  }
  if (tiled_) {
    device.synchronize();  // products read frozen weights without waiting for earlier kernels
  }
}

DeviceWeight::DeviceWeight(const Tensor& stacked, int64_t matrices)
    : Weight(matrices, shape_of_each(stacked, matrices)),
      viewed_(stacked),
      bytes_(stacked.bytes()),
      stack_(empty_stack(*this)),
      has_bf16_(true) {
  stack_.first.data = stacked.data<uint8_t>();
}

DeviceWeight::DeviceWeight(Device& device, std::shared_ptr<const Weight> whole,
                           std::span<const int32_t> chosen)
    : Weight(std::ssize(chosen), whole->shape()),
      whole_(std::move(whole)),
      bytes_(std::ssize(chosen) * int64_t{sizeof(DeviceMatrix)}),
      stack_(empty_stack(*this)),
      has_nvfp4_(from(*whole_).has_nvfp4_),
      has_bf16_(from(*whole_).has_bf16_),
      tiled_(from(*whole_).tiled_) {
  const MatrixStack& source = from(*whole_).stack_;
  std::vector<DeviceMatrix> all(source.count);
  if (source.table != nullptr) {
    device.read(source.table, all.data(), std::ssize(all) * int64_t{sizeof(DeviceMatrix)});
  } else {
    for (int index = 0; index < source.count; ++index) {
      all[index] = source[index];
      all[index].place = index;
    }
  }
  std::vector<DeviceMatrix> table;
  for (const int32_t index : chosen) {
    table.push_back(all[index]);
  }
  uploaded_ = device.arena().persistent_bytes(bytes_);
  device.write(table.data(), uploaded_.get(), bytes_);
  device.synchronize();  // as above
  stack_.first = source.first;
  stack_.table = reinterpret_cast<const DeviceMatrix*>(uploaded_.get());
}

DeviceWeight::DeviceWeight(const Tensor& room, Shape shape)
    : Weight(room.rows(), shape), stack_(empty_stack(*this)), room_(room) {
  stack_.first.data = room.data<uint8_t>();
}

DeviceWeight::DeviceWeight(Device& device, std::span<const Encoding> encodings, Shape shape,
                           const Tensor& room)
    : Weight(std::ssize(encodings), shape),
      stack_(empty_stack(*this)),
      room_(room),
      encodings_(encodings.begin(), encodings.end()),
      table_(encodings.size()) {
  std::vector<HostMatrix> forms;
  for (const Encoding encoding : encodings) {
    forms.push_back({.encoding = encoding, .shape = shape});
    (encoding == Encoding::nvfp4 ? has_nvfp4_ : has_bf16_) = true;
  }
  tiled_ = device.hopper() && suit_tiles(forms);
  for (int index = 0; index < stack_.count; ++index) {
    move(index, 0, 1);
  }
  stack_.first = table_.front();
  if (stack_.count > 1) {
    whole_.reset(new DeviceWeight(room, shape));
    bytes_ = stack_.count * int64_t{sizeof(DeviceMatrix)};
    uploaded_ = device.arena().persistent_bytes(bytes_);
    stack_.table = reinterpret_cast<const DeviceMatrix*>(uploaded_.get());
    send_table(device);
  }
}

float DeviceWeight::lay_out(Device& device, const HostMatrix& matrix, const Tensor& row) const {
  auto* to = row.data<uint8_t>();
  return (tiled_ ? upload_as_tiles(device, matrix, to) : upload(device, matrix, to)).global_scale;
}

void DeviceWeight::move(int index, int place, float global_scale) {
  const uint8_t* data = room_.row_range(place, 1).data<uint8_t>();
  const bool has_scales = encodings_[index] == Encoding::nvfp4 && !tiled_;
  table_[index] = {.data = data,
                   .block_scales = has_scales ? data + padded(shape().size() / 2) : nullptr,
                   .global_scale = global_scale,
                   .place = place};
  if (stack_.count == 1) {
    stack_.first = table_.front();
  }
}

void DeviceWeight::send_table(Device& device) const {
  device.write(table_.data(), uploaded_.get(), bytes_);
}

const DeviceWeight& DeviceWeight::from(const Weight& weight) {
  const auto* own = dynamic_cast<const DeviceWeight*>(&weight);
  require(own != nullptr, "this weight was not loaded on cuda");
  return *own;
}

}  // namespace nybble::cuda
