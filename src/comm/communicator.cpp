#include "comm/communicator.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <utility>

#include "backend/backend.h"
#include "comm/transport.h"

namespace nybble {
namespace {

/// Up to this much from each member, a sum takes one exchange in which all receive everything.
/// Above it two exchanges move less: each member sums a piece, and then all gather the pieces.
constexpr int64_t kWholeSumBytes = int64_t{256} << 10;
/// Pieces begin at multiples of this many elements, where kernels load them fastest.
constexpr int64_t kPieceAlignment = 64;

int64_t total(Communicator::Counts rows) {
  return std::accumulate(rows.begin(), rows.end(), int64_t{0});
}

Tensor converted(Backend& backend, const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) {
    return x;
  }
  Tensor y = backend.empty(dtype, x.shape());
  backend.convert(x, y);
  return y;
}

Tensor add_in_order(Backend& backend, std::span<const Tensor> terms) {
  if (terms.size() == 2) {  // one addition rounds once anyway
    Tensor sum = backend.empty_like(terms[0]);
    backend.add(terms[0], terms[1], sum);
    return sum;
  }
  const Tensor sum = backend.empty(DType::f32, terms[0].shape());
  backend.convert(terms[0], sum);
  for (const Tensor& term : terms.subspan(1)) {
    backend.add(sum, converted(backend, term, DType::f32), sum);
  }
  return converted(backend, sum, terms[0].dtype());
}

}  // namespace

struct Communicator::Shared {
  std::shared_ptr<Backend> backend;
  std::shared_ptr<Transport> transport;
  std::mutex traffic_mutex;
  Traffic traffic;
};

Communicator::Communicator(std::shared_ptr<Transport> transport, std::shared_ptr<Backend> backend)
    : shared_(std::make_shared<Shared>()), members_(transport->size()), rank_(transport->rank()) {
  std::iota(members_.begin(), members_.end(), 0);
  shared_->backend = std::move(backend);
  shared_->transport = std::move(transport);
}

Communicator Communicator::split(std::span<const int> members) const {
  const auto own = std::ranges::find(members, rank_);
  require(own != members.end(), "rank ", rank_, " is not in the group that it asks for");
  Communicator group = *this;
  group.rank_ = static_cast<int>(own - members.begin());
  group.members_.clear();
  for (const int member : members) {
    require(member >= 0 && member < size(), "there is no rank ", member, " among ", size());
    require(std::ranges::count(members, member) == 1, "rank ", member, " is in a group twice");
    group.members_.push_back(members_[member]);
  }
  return group;
}

std::shared_ptr<Backend> Communicator::backend() const {
  return shared_ ? shared_->backend : nullptr;
}

std::shared_ptr<Transport> Communicator::transport() const {
  return shared_ ? shared_->transport : nullptr;
}

std::string Communicator::description() const {
  return size() == 1 ? "one rank" : str(size(), " ranks over ", shared_->transport->description());
}

Traffic Communicator::traffic() const {
  if (!shared_) {
    return {};
  }
  const std::scoped_lock lock(shared_->traffic_mutex);
  return shared_->traffic;
}

std::function<void()> Communicator::start(Exchange exchange) const {
  const auto own_send = std::ranges::find(exchange.sends, rank_, &Message::peer);
  const auto own_receive = std::ranges::find(exchange.receives, rank_, &Message::peer);
  if (own_send != exchange.sends.end() && own_receive != exchange.receives.end()) {
    require(own_send->tensor.shape() == own_receive->tensor.shape(), "rank ", rank_,
            " sends itself ", own_send->tensor.shape(), " and expects ",
            own_receive->tensor.shape());
    shared_->backend->convert(own_send->tensor, own_receive->tensor);
  }

  const auto address = [&](std::vector<Message>& messages) {
    std::erase_if(messages, [&](const Message& message) {
      return message.peer == rank_ || message.tensor.size() == 0;
    });
    int64_t bytes = 0;
    for (Message& message : messages) {
      require(message.peer >= 0 && message.peer < size(), "there is no rank ", message.peer,
              " among ", size());
      message.peer = members_[message.peer];
      bytes += message.tensor.bytes();
    }
    return bytes;
  };
  const int64_t sent = address(exchange.sends);
  const int64_t received = address(exchange.receives);
  if (sent + received == 0) {
    return [] {};
  }
  {
    const std::scoped_lock lock(shared_->traffic_mutex);
    ++shared_->traffic.exchanges;
    shared_->traffic.sent_bytes += sent;
    shared_->traffic.received_bytes += received;
  }
  Transport::Finish finish = shared_->transport->start(exchange);
  return [shared = shared_, kept = std::move(exchange), finish = std::move(finish)] { finish(); };
}

std::vector<Tensor> Communicator::runs_of(const Tensor& x, Counts rows) const {
  require(std::ssize(rows) == size(), "a group of ", size(), " ranks was given ", rows.size(),
          " counts");
  require(total(rows) == x.rows(), "counts that add up to ", total(rows),
          " do not divide a tensor of ", x.shape());
  std::vector<Tensor> runs;
  runs.reserve(rows.size());
  int64_t begin = 0;
  for (const int64_t count : rows) {
    runs.push_back(x.row_range(begin, count));
    begin += count;
  }
  return runs;
}

Tensor Communicator::all_gather(const Tensor& x) const {
  return size() == 1 ? x : all_gather(x, std::vector<int64_t>(size(), x.rows()));
}

Tensor Communicator::all_gather(const Tensor& x, Counts rows) const {
  if (size() == 1) {
    return x;
  }
  Tensor y = shared_->backend->empty(x.dtype(), {total(rows), x.cols()});
  const std::vector<Tensor> runs = runs_of(y, rows);
  Exchange exchange;
  for (int peer = 0; peer < size(); ++peer) {
    exchange.sends.push_back({peer, x});
    exchange.receives.push_back({peer, runs[peer]});
  }
  start(std::move(exchange))();
  return y;
}

Tensor Communicator::all_to_all(const Tensor& x, Counts sent, Counts received) const {
  return start_all_to_all(x, sent, received, false)();
}

Communicator::Pending Communicator::start_all_to_all(const Tensor& x, Counts sent,
                                                     Counts received) const {
  return start_all_to_all(x, sent, received, true);
}

Communicator::Pending Communicator::start_all_to_all(const Tensor& x, Counts sent, Counts received,
                                                     bool overlapped) const {
  if (size() == 1) {
    return [x] { return x; };
  }
  Tensor y = shared_->backend->empty(x.dtype(), {total(received), x.cols()});
  const std::vector<Tensor> outgoing = runs_of(x, sent);
  const std::vector<Tensor> incoming = runs_of(y, received);
  Exchange exchange = {.overlapped = overlapped};
  for (int peer = 0; peer < size(); ++peer) {
    exchange.sends.push_back({peer, outgoing[peer]});
    exchange.receives.push_back({peer, incoming[peer]});
  }
  return [y, finish = start(std::move(exchange))] {
    finish();
    return y;
  };
}

Tensor Communicator::sum_parts(std::span<const Tensor> parts) const {
  const Tensor& own = parts[rank_];
  require(own.dtype() != DType::i32, "ranks sum bf16 or f32, not ", own.dtype());
  std::vector<Tensor> terms(size(), own);
  Exchange exchange;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) {
      terms[peer] = shared_->backend->empty_like(own);
      exchange.sends.push_back({peer, parts[peer]});
      exchange.receives.push_back({peer, terms[peer]});
    }
  }
  start(std::move(exchange))();
  const Tensor fused = shared_->transport->add_in_order(terms);
  return fused ? fused : add_in_order(*shared_->backend, terms);
}

Tensor Communicator::sum(const Tensor& x) const {
  if (size() == 1) {
    return x;
  }
  if (size() == 2 || x.bytes() <= kWholeSumBytes) {
    return sum_parts(std::vector<Tensor>(size(), x));
  }
  const int64_t piece = ceil_div(x.size(), size() * kPieceAlignment) * kPieceAlignment;
  std::vector<int64_t> pieces(size());
  for (int peer = 0; peer < size(); ++peer) {
    pieces[peer] = std::clamp<int64_t>(x.size() - peer * piece, 0, piece);
  }
  return all_gather(sum_scatter(x.with_cols(1), pieces), pieces).with_cols(x.cols());
}

Tensor Communicator::sum_scatter(const Tensor& x, Counts rows) const {
  return size() == 1 ? x : sum_parts(runs_of(x, rows));
}

void Communicator::broadcast(const Tensor& x, int root) const {
  if (size() == 1) {
    return;
  }
  Exchange exchange;
  if (rank_ == root) {
    for (int peer = 0; peer < size(); ++peer) {
      exchange.sends.push_back({peer, x});
    }
  } else {
    exchange.receives.push_back({root, x});
  }
  start(std::move(exchange))();
}

void Communicator::send(const Tensor& x, int to) const {
  require(to != rank_ && size() > 1, "rank ", rank_, " has no other rank ", to, " to send to");
  start({.sends = {{to, x}}})();
}

Tensor Communicator::receive(DType dtype, Shape shape, int from) const {
  require(from != rank_ && size() > 1, "rank ", rank_, " has no other rank ", from,
          " to receive from");
  Tensor y = shared_->backend->empty(dtype, shape);
  start({.receives = {{from, y}}})();
  return y;
}

}  // namespace nybble
