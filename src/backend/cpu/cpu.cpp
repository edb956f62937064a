#include "backend/cpu/cpu.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/link.h"
#include "core/host_memory.h"

namespace nybble {
namespace cpu {
namespace {

constexpr std::align_val_t kAlignment{64};

Arena::Allocator host_allocator() {
  return {
      .device = "cpu",
      .allocate = [](size_t bytes) { return ::operator new(bytes, kAlignment, std::nothrow); },
      .release = [](void* block) { ::operator delete(block, kAlignment); },
  };
}

}  // namespace

CpuBackend::CpuBackend(const Kernels& kernels, int threads)
    : kernels_(kernels), arena_(host_allocator()), pool_(threads), link_(make_link(arena_)) {}

std::string CpuBackend::device() const {
  return "cpu";
}

std::string CpuBackend::description() const {
  return str("cpu (", kernels_.name, ", ", pool_.size(),
             pool_.size() == 1 ? " thread)" : " threads)");
}

bool CpuBackend::supports(DType activations) const {
  return activations == DType::f32 || activations == DType::bf16;
}

const Arena& CpuBackend::arena() const {
  return arena_;
}

int64_t CpuBackend::free_bytes() const {
  return available_host_bytes(arena_.live_bytes());
}

void CpuBackend::write(const void* host, const Tensor& to) {
  std::copy_n(static_cast<const std::byte*>(host), to.bytes(), to.data<std::byte>());
}

void CpuBackend::read(const Tensor& from, void* host) {
  std::copy_n(from.data<std::byte>(), from.bytes(), static_cast<std::byte*>(host));
}

Backend::PendingRead CpuBackend::start_read(const Tensor& from) {
  std::vector<std::byte> bytes(from.bytes());
  read(from, bytes.data());
  return [bytes = std::move(bytes)](void* host) {
    std::ranges::copy(bytes, static_cast<std::byte*>(host));
  };
}

void CpuBackend::synchronize() {}

void CpuBackend::zero(const Tensor& tensor) {
  parallel(tensor.bytes(), 16 * kPiece, [&](int64_t begin, int64_t end) {
    std::memset(tensor.data<std::byte>() + begin, 0, end - begin);
  });
}

}  // namespace cpu

std::shared_ptr<Backend> make_cpu_backend(const CpuOptions& options) {
  return std::make_shared<cpu::CpuBackend>(cpu::choose_kernels(options), options.threads);
}

}  // namespace nybble
