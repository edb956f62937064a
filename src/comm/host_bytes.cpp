// The collectives on host memory. Bytes travel as tensors, so that every transport can move them.

#include "backend/backend.h"
#include "comm/communicator.h"
#include "comm/transport.h"

namespace nybble {
namespace {

constexpr int64_t kWord = size_of(DType::i32);

Tensor room_for(Backend& backend, int64_t bytes) {
  return backend.empty(DType::i32, {1, ceil_div(bytes, kWord)});
}

Tensor as_tensor(Backend& backend, std::string bytes) {
  Tensor words = room_for(backend, std::ssize(bytes));
  bytes.resize(words.bytes());
  backend.write(bytes.data(), words);
  return words;
}

std::string as_bytes(Backend& backend, const Tensor& words, int64_t size) {
  std::string bytes(words.bytes(), '\0');
  backend.read(words, bytes.data());
  bytes.resize(size);
  return bytes;
}

}  // namespace

std::vector<int64_t> Communicator::all_gather_size(int64_t size) const {
  Backend& device = *backend();
  const Tensor own = room_for(device, sizeof(size));
  device.write(&size, own);
  std::vector<int64_t> sizes(this->size());
  device.read(all_gather(own), sizes.data());
  return sizes;
}

std::string Communicator::broadcast_bytes(const std::string& bytes, int root) const {
  if (size() == 1) {
    return bytes;
  }
  Backend& device = *backend();
  int64_t length = std::ssize(bytes);
  const Tensor header = room_for(device, sizeof(length));
  device.write(&length, header);
  broadcast(header, root);
  if (rank_ == root) {
    broadcast(as_tensor(device, bytes), root);
    return bytes;
  }
  device.read(header, &length);
  const Tensor words = room_for(device, length);
  broadcast(words, root);
  return as_bytes(device, words, length);
}

std::vector<std::string> Communicator::all_gather_bytes(const std::string& bytes) const {
  return gather_bytes_at(bytes, std::nullopt);
}

std::vector<std::string> Communicator::gather_bytes(const std::string& bytes, int root) const {
  return gather_bytes_at(bytes, root);
}

std::vector<std::string> Communicator::gather_bytes_at(const std::string& bytes,
                                                       std::optional<int> root) const {
  if (size() == 1) {
    return {bytes};
  }
  Backend& device = *backend();
  const std::vector<int64_t> sizes = all_gather_size(std::ssize(bytes));
  const Tensor own = as_tensor(device, bytes);
  Exchange exchange;
  for (int peer = 0; peer < size(); ++peer) {
    if (root.value_or(peer) == peer) {
      exchange.sends.push_back({peer, own});
    }
    if (root.value_or(rank_) == rank_) {
      exchange.receives.push_back({peer, room_for(device, sizes[peer])});
    }
  }
  start(exchange)();

  std::vector<std::string> all;
  all.reserve(exchange.receives.size());
  for (const auto& [peer, words] : exchange.receives) {
    all.push_back(as_bytes(device, words, sizes[peer]));
  }
  return all;
}

void Communicator::barrier() const {
  if (size() > 1) {
    all_gather_size(0);
  }
}

}  // namespace nybble
