#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>

#include "comm/crew.h"

namespace nybble {

/// Does for MPICH what mpiexec would: it answers the PMI-1 protocol, by which ranks learn their
/// numbers and each other's addresses. So processes that anything has started can form a world.
class PmiServer {
 public:
  /// Every rank of the crew makes one at the same point.
  explicit PmiServer(std::shared_ptr<Crew> crew);
  PmiServer(const PmiServer&) = delete;
  PmiServer& operator=(const PmiServer&) = delete;
  ~PmiServer();

  /// For PMI_FD.
  int descriptor() const { return theirs_.number(); }

 private:
  using Words = std::map<std::string, std::string>;

  void serve();
  std::string answer(Words request);

  std::shared_ptr<Crew> crew_;
  std::string job_;
  Words published_;
  Words unpublished_;
  Descriptor ours_;
  Descriptor theirs_;
  std::thread thread_;
};

}  // namespace nybble
