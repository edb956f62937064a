#include "comm/connect.h"

#include <algorithm>
#include <cstdlib>

#include "backend/guest.h"
#include "comm/machine.h"
#include "comm/nccl.h"
#include "core/thread_pool.h"

namespace nybble {
namespace {

/// The ranks that have the same `trait` as this one.
struct Alike {
  Alike(Crew& crew, const std::string& trait) {
    const std::vector<std::string> traits = crew.all_gather(machine_identity() + trait);
    const auto own = traits.begin() + crew.rank();
    all = static_cast<int>(std::ranges::count(traits, *own));
    before = static_cast<int>(std::count(traits.begin(), own, *own));
  }

  int all = 0;
  int before = 0;
};

void require_one_kind_of_device(Crew& crew, const Backend& backend) {
  const std::vector<std::string> devices = crew.all_gather(backend.device());
  for (int rank = 1; rank < crew.size(); ++rank) {
    require(devices[rank] == devices[0], "rank 0 runs on ", devices[0], " and rank ", rank, " on ",
            devices[rank], ": give each a GPU, or choose --device cpu");
  }
}

}  // namespace

Communicator connect(const std::shared_ptr<Crew>& crew, const ConnectOptions& options) {
  DeviceOptions device = options.device;
  const std::vector<int> cores = usable_cores();
  const Alike neighbours(*crew, "");
  const Alike on_same_cores(*crew, str(cores.front(), " ", cores.size()));
  if (device.cpu.threads == 0) {
    device.cpu.threads = std::max(count_cores() / on_same_cores.all, 1);
  }
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const Alike on_same_gpus(*crew, visible != nullptr ? visible : "");
  if (device.device != "cpu") {
    device.cuda.index = on_same_gpus.before % std::max(gpu_count(), 1);
  }

  const std::shared_ptr<Backend> backend = open_backend(device);
  require_one_kind_of_device(*crew, *backend);
  std::shared_ptr<Transport> transport;
  if (backend->device() == "cpu") {
    const auto mpi = options.launched ? options.launched : Mpi::among(crew, options.mpi_libraries);
    transport = mpi->transport(crew);
    transport->set_sharers(neighbours.all);
  } else {
    transport = connect_nccl(crew, backend, options.nccl_libraries);
  }
  Communicator ranks(transport, backend);
  ranks.barrier();
  return ranks;
}

}  // namespace nybble
