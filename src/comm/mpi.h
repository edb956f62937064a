#pragma once

#include <memory>
#include <span>
#include <string>

#include "comm/crew.h"
#include "comm/transport.h"

namespace nybble {

/// One MPI world, from a library that is loaded at run time and has MPICH's or Open MPI's ABI.
class Mpi {
 public:
  /// The world of the launcher that started this process.
  static std::shared_ptr<Mpi> launched(std::span<const std::string> libraries);
  /// A new world of the crew's ranks, with no launcher. That needs MPICH.
  static std::shared_ptr<Mpi> among(const std::shared_ptr<Crew>& crew,
                                    std::span<const std::string> libraries);

  Mpi() = default;
  Mpi(const Mpi&) = delete;
  Mpi& operator=(const Mpi&) = delete;
  virtual ~Mpi() = default;

  /// Rank 0's text, of up to 1,023 bytes.
  virtual std::string broadcast(const std::string& text) = 0;
  /// Moves host memory. Its waits sleep, and end if the crew has a fault.
  virtual std::shared_ptr<Transport> transport(const std::shared_ptr<Crew>& crew) = 0;
  /// A launcher takes a process that exits without this for one that has failed.
  virtual void finalize() = 0;
  /// Finalizes, and ends the process in a way that the launcher takes for a success.
  virtual void exit() = 0;
};

}  // namespace nybble
