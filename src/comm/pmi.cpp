#include "comm/pmi.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <random>
#include <sstream>
#include <utility>

#include "comm/machine.h"
#include "comm/wire.h"

namespace nybble {
namespace {

/// Which ranks can share memory, as blocks of (first machine, machines, ranks on each).
std::string process_mapping(const std::vector<std::string>& machines) {
  std::vector<std::string> distinct;
  std::string blocks;
  for (auto first = machines.begin(); first != machines.end();) {
    const auto end = std::find_if(first, machines.end(), [&](auto& own) { return own != *first; });
    if (std::ranges::count(distinct, *first) == 0) {
      distinct.push_back(*first);
    }
    blocks +=
        str(",(", std::ranges::find(distinct, *first) - distinct.begin(), ",1,", end - first, ")");
    first = end;
  }
  return str("(vector", blocks, ")");
}

std::map<std::string, std::string> words_of(const std::string& line) {
  std::map<std::string, std::string> words;
  std::istringstream text(line);
  for (std::string word; text >> word;) {
    const size_t equals = word.find('=');
    words[word.substr(0, equals)] = word.substr(equals + 1);
  }
  return words;
}

}  // namespace

PmiServer::PmiServer(std::shared_ptr<Crew> crew) : crew_(std::move(crew)) {
  // MPICH names its shared memory after the job.
  job_ = crew_->all_gather(str("nybble-", std::random_device()())).front();
  published_["PMI_process_mapping"] = process_mapping(crew_->all_gather(machine_identity()));
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("cannot make a socket for MPI: ", std::strerror(errno));
  }
  ours_ = Descriptor(ends[0]);
  theirs_ = Descriptor(ends[1]);
  thread_ = std::thread([this] { serve(); });
}

PmiServer::~PmiServer() {
  shutdown(ours_.number(), SHUT_RDWR);
  thread_.join();
}

void PmiServer::serve() {
  try {
    std::string line;
    for (char next = 0;;) {
      const ssize_t count = recv(ours_.number(), &next, 1, 0);
      if (count == 0 || (count < 0 && errno != EINTR)) {
        return;
      }
      line.append(std::max<ssize_t>(count, 0), next);
      if (line.ends_with('\n')) {
        const std::string reply = str("cmd=", answer(words_of(std::exchange(line, {}))), "\n");
        send(ours_.number(), reply.data(), reply.size(), MSG_NOSIGNAL);
      }
    }
  } catch (const std::exception& error) {
    crew_->fail_here(error.what());
    shutdown(ours_.number(), SHUT_RDWR);
  }
}

std::string PmiServer::answer(Words request) {
  const std::string& command = request["cmd"];
  if (command == "put") {
    unpublished_[request["key"]] = request["value"];
    return "put_result rc=0";
  }
  if (command == "get") {
    const auto found = published_.find(request["key"]);
    return found == published_.end() ? "get_result rc=1" : "get_result rc=0 value=" + found->second;
  }
  if (command == "barrier_in") {
    for (const std::string& own : crew_->all_gather(wire::pack(std::exchange(unpublished_, {})))) {
      for (auto& [key, value] : wire::unpack<Words>(own)) {
        published_[key] = std::move(value);
      }
    }
    return "barrier_out rc=0";
  }
  const Words fixed = {
      {"init", "response_to_init pmi_version=1 pmi_subversion=1 rc=0"},
      {"get_maxes", "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"},
      {"get_appnum", "appnum rc=0 appnum=0"},
      {"get_my_kvsname", "my_kvsname rc=0 kvsname=" + job_},
      {"get_universe_size", str("universe_size rc=0 size=", crew_->size())},
      {"finalize", "finalize_ack rc=0"},
  };
  require(fixed.contains(command), "MPI has asked its launcher for '", command, "'");
  return fixed.at(command);
}

}  // namespace nybble
