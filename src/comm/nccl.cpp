#include "comm/nccl.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <utility>

#include "backend/guest.h"
#include "comm/library.h"
#include "comm/machine.h"
#include "comm/wire.h"

namespace nybble {
namespace {

// What is used of NCCL 2's interface.

using Comm = void*;
struct UniqueId {
  std::array<char, 128> bytes;
};
using Post = int(void* data, size_t count, int type, int peer, Comm comm, void* stream);
constexpr int kBytes = 0;  // ncclInt8

/// NCCL refuses two ranks on one GPU unless they seem to be on different machines.
void pose_as_own_machine(Crew& crew) {
  const std::vector<std::string> machines = crew.all_gather(machine_identity());
  setenv("NCCL_HOSTID", str("nybble-rank-", crew.rank()).c_str(), 1);
  if (std::ranges::count(machines, machines.front()) == crew.size()) {
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
  }
}

class NcclTransport final : public Transport, public Crew::Watcher {
 public:
  NcclTransport(const std::shared_ptr<Crew>& crew, std::shared_ptr<Backend> backend,
                const Library& library)
      : Transport(crew->rank(), crew->size(), crew),
        backend_(std::move(backend)),
        guest_(make_gpu_guest(*backend_)),
        library_(library),
        send_(library.function<Post>("ncclSend")),
        receive_(library.function<Post>("ncclRecv")),
        begin_group_(library.function<int()>("ncclGroupStart")),
        end_group_(library.function<int()>("ncclGroupEnd")) {
    std::vector<std::string> gpus = crew->all_gather(guest_->identity());
    set_sharers(static_cast<int>(std::ranges::count(gpus, gpus[rank()])));
    std::ranges::sort(gpus);
    if (std::ranges::adjacent_find(gpus) != gpus.end()) {
      pose_as_own_machine(*crew);
    }

    setenv("NCCL_COMM_BLOCKING", "1", 1);  // or else any call may answer ncclInProgress
    UniqueId id{};
    if (rank() == 0) {
      check(call("ncclGetUniqueId", &id));
    }
    id = wire::unpack<UniqueId>(crew->all_gather(wire::pack(id)).front());
    const Crew::Wait wait(*crew, Pulse::State::exchanging);
    guest_->make_current();
    check(call("ncclCommInitRank", &comm_, size(), id, rank()));
    crew->watch(this);
  }

  ~NcclTransport() override {
    crew()->unwatch(this);
    abort();  // destroying a communicator may wait for ranks that have gone
  }

  std::string description() const override {
    int version = 0;
    check(call("ncclGetVersion", &version));
    return str("NCCL ", version / 10'000, ".", version / 100 % 100, ".", version % 100);
  }

  Finish start(const Exchange& exchange) override {
    const auto post_all = [&](void* stream) {
      // Two ranks' first exchange waits on the host, while they connect.
      const Crew::Wait wait(*crew(), Pulse::State::exchanging);
      crew()->check();
      check(begin_group_());
      for (const auto& [peer, tensor] : exchange.sends) {
        check(send_(tensor.data(), tensor.bytes(), kBytes, peer, comm_, stream));
      }
      for (const auto& [peer, tensor] : exchange.receives) {
        check(receive_(tensor.data(), tensor.bytes(), kBytes, peer, comm_, stream));
      }
      check(end_group_());
    };
    return guest_->queue(post_all, exchange.overlapped);
  }

  Tensor add_in_order(std::span<const Tensor> terms) override {
    return guest_->add_in_order(terms);
  }

  void feel(Pulse& pulse) override {
    const GpuGuest::Progress progress = guest_->progress();
    pulse.waits_ended += progress.finished;
    pulse.state = progress.running ? Pulse::State::exchanging : pulse.state;
    int status = 0;
    call("ncclCommGetAsyncError", comm_, &status);
    if (status != 0 && pulse.error.empty()) {
      pulse.error = message(status);
    }
  }

  void abort() override {
    if (!aborted_.exchange(true)) {
      call("ncclCommAbort", comm_);
    }
  }

 private:
  template <typename... Arguments>
  int call(const char* name, Arguments... arguments) const {
    return library_.function<int(Arguments...)>(name)(arguments...);
  }

  std::string message(int status) const {
    return str("NCCL failed: ", library_.function<const char*(int)>("ncclGetErrorString")(status),
               ". ", library_.function<const char*(Comm)>("ncclGetLastError")(nullptr));
  }

  void check(int status) const {
    if (status != 0) {
      crew()->check_soon();
      fail(message(status));
    }
  }

  std::shared_ptr<Backend> backend_;
  std::unique_ptr<GpuGuest> guest_;
  Library library_;
  Post* send_;
  Post* receive_;
  int (*begin_group_)();
  int (*end_group_)();
  Comm comm_ = nullptr;
  std::atomic<bool> aborted_ = false;
};

}  // namespace

std::shared_ptr<Transport> connect_nccl(const std::shared_ptr<Crew>& crew,
                                        std::shared_ptr<Backend> backend,
                                        std::span<const std::string> libraries) {
  const Library library(libraries, "several GPUs need NCCL: pip install 'nybble[nccl]'");
  return std::make_shared<NcclTransport>(crew, std::move(backend), library);
}

}  // namespace nybble
