#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "comm/communicator.h"
#include "comm/mpi.h"

namespace nybble {

struct ConnectOptions {
  /// The GPU's index is chosen here, and zero threads are this rank's share of its machine's cores.
  DeviceOptions device;
  std::vector<std::string> mpi_libraries = {"libmpi.so.12"};
  std::vector<std::string> nccl_libraries = {"libnccl.so.2"};
  std::shared_ptr<Mpi> launched;  ///< the launcher's world, if it has made one
};

/// Opens this rank's device, and joins it to the others': GPUs by NCCL, and CPUs by MPI. Every rank
/// of the crew calls it. The ranks that see the same GPUs take them in turn.
Communicator connect(const std::shared_ptr<Crew>& crew, const ConnectOptions& options);

}  // namespace nybble
