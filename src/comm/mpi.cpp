#include "comm/mpi.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <utility>

#include "comm/library.h"
#include "comm/pmi.h"
#include "core/error.h"

namespace nybble {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// MPICH's handles are 32-bit constants, Open MPI's are pointers, and those of MPI 5's standard ABI
/// are constants as wide as pointers. Each fits a register, and the low end of a word.
using Handle = uintptr_t;

constexpr const char* kAdvice = "several CPU ranks need MPI: pip install 'nybble[mpi]'";
constexpr int64_t kLargestMessage = int64_t{1} << 30;  // counts are ints

/// The values in which the three ABIs differ.
struct Constants {
  Handle world;
  Handle byte;
  Handle errors_return;
  Handle no_status;
  int thread_serialized;
};

constexpr Constants kMpich = {0x44000000, 0x4C00010D, 0x54000001, 1, 2};
constexpr Constants kStandardAbi = {0x101, 0x247, 0x143, 0, 2048};

bool is_open_mpi(const Library& library) {
  return library.find("ompi_mpi_comm_world") != nullptr;
}

Constants constants_of(const Library& library) {
  if (library.find("MPI_Abi_get_version") != nullptr) {
    int major = -1;
    int minor = -1;
    library.function<int(int*, int*)>("MPI_Abi_get_version")(&major, &minor);
    if (major > 0) {
      return kStandardAbi;
    }
  }
  if (!is_open_mpi(library)) {
    return kMpich;
  }
  const auto object = [&](const char* name) {
    return reinterpret_cast<Handle>(library.need(name));
  };
  return {object("ompi_mpi_comm_world"), object("ompi_mpi_byte"), object("ompi_mpi_errors_return"),
          0, 2};
}

struct Api : Constants {
  using Post = int(void* data, int count, Handle type, int peer, int tag, Handle group,
                   Handle* request);

  explicit Api(const Library& from)
      : Constants(constants_of(from)),
        library(from),
        open_mpi(is_open_mpi(from)),
        send(from.function<Post>("MPI_Isend")),
        receive(from.function<Post>("MPI_Irecv")),
        test(from.function<int(Handle*, int*, Handle)>("MPI_Test")) {}

  void check(int status) const {
    if (status != 0) {
      std::array<char, 1024> text{};
      int length = 0;
      library.function<int(int, char*, int*)>("MPI_Error_string")(status, text.data(), &length);
      fail("MPI failed: ", text.data());
    }
  }

  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    check(library.function<int(Arguments...)>(name)(arguments...));
  }

  int ask(const char* name, auto... arguments) const {
    int answer = 0;
    call(name, arguments..., &answer);
    return answer;
  }

  void initialize() const {
    if (ask("MPI_Initialized") == 0) {
      ask("MPI_Init_thread", nullptr, nullptr, thread_serialized);
    }
    call("MPI_Comm_set_errhandler", world, errors_return);
  }

  Library library;
  bool open_mpi;
  Post* send;
  Post* receive;
  int (*test)(Handle* request, int* done, Handle status);
};

Library load(std::span<const std::string> libraries) {
  // UCX, which MPI may use, would otherwise take over signals as it loads.
  setenv("UCX_ERROR_SIGNALS", "", 0);
  setenv("UCX_DEBUG_SIGNO", "0", 0);
  setenv("UCX_WARN_UNUSED_ENV_VARS", "n", 0);
  return {libraries, kAdvice};
}

/// An environment variable that is set for as long as it lasts.
class Setting {
 public:
  Setting(const char* name, int value) : name_(name) {
    if (const char* before = std::getenv(name)) {
      before_ = before;
    }
    setenv(name, str(value).c_str(), 1);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

/// MPICH removes its shared memory's names only as it finalizes, which a job with a dead rank
/// cannot do. The memory itself lasts while it is mapped.
void unlink_shared_memory() {
  std::ifstream maps("/proc/self/maps");
  for (std::string word; maps >> word;) {
    if (word.starts_with("/dev/shm/mpich_")) {
      unlink(word.c_str());
    }
  }
}

class MpiTransport final : public Transport {
 public:
  MpiTransport(std::shared_ptr<const Mpi> world, const Api& api, const std::shared_ptr<Crew>& crew)
      : Transport(crew->rank(), crew->size(), crew), world_(std::move(world)), api_(api) {}

  std::string description() const override { return api_.open_mpi ? "Open MPI" : "MPICH"; }

  Finish start(const Exchange& exchange) override {
    crew()->check();
    std::vector<Handle> requests;
    for (const Message& message : exchange.receives) {
      post(*api_.receive, message, requests);
    }
    for (const Message& message : exchange.sends) {
      post(*api_.send, message, requests);
    }
    return [this, requests] { await(requests); };
  }

 private:
  void post(Api::Post& operation, const Message& message, std::vector<Handle>& requests) const {
    const int64_t bytes = message.tensor.bytes();
    for (int64_t done = 0; done < bytes; done += kLargestMessage) {
      const auto count = static_cast<int>(std::min(bytes - done, kLargestMessage));
      check(operation(message.tensor.data<std::byte>() + done, count, api_.byte, message.peer, 0,
                      api_.world, &requests.emplace_back()));
    }
  }

  /// MPI's own waits spin. This one yields at first, and then sleeps a part of the time so far.
  void await(std::vector<Handle> requests) const {
    const Crew::Wait wait(*crew(), Pulse::State::exchanging);
    const Clock::time_point start = Clock::now();
    while (!requests.empty()) {
      int done = 0;
      check(api_.test(&requests.back(), &done, api_.no_status));
      if (done != 0) {
        requests.pop_back();
      } else if (const Clock::duration waited = Clock::now() - start; waited < 100us) {
        std::this_thread::yield();
      } else {
        crew()->check();
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 2ms));
      }
    }
  }

  void check(int status) const {
    if (status != 0) {
      crew()->check_soon();
      api_.check(status);
    }
  }

  std::shared_ptr<const Mpi> world_;
  const Api& api_;
};

class World final : public Mpi, public std::enable_shared_from_this<World> {
 public:
  World(const Library& library, std::unique_ptr<PmiServer> server)
      : api_(library), server_(std::move(server)) {
    api_.initialize();
  }

  std::string broadcast(const std::string& text) override {
    std::array<char, 1024> bytes{};
    text.copy(bytes.data(), bytes.size() - 1);
    api_.call("MPI_Bcast", bytes.data(), static_cast<int>(bytes.size()), api_.byte, 0, api_.world);
    return bytes.data();
  }

  std::shared_ptr<Transport> transport(const std::shared_ptr<Crew>& crew) override {
    const int rank = api_.ask("MPI_Comm_rank", api_.world);
    const int size = api_.ask("MPI_Comm_size", api_.world);
    require(rank == crew->rank() && size == crew->size(), "MPI takes rank ", crew->rank(), " of ",
            crew->size(), " for rank ", rank, " of ", size,
            ": its library does not belong to this launcher; set NYBBLE_MPI_LIBRARY");
    return std::make_shared<MpiTransport>(shared_from_this(), api_, crew);
  }

  void finalize() override { api_.call("MPI_Finalize"); }

  void exit() override {
    finalize();
    if (api_.open_mpi) {
      std::_Exit(0);
    }
    // MPICH takes its leave in an exit handler. Without that, mpiexec kills the other ranks.
    std::exit(0);
  }

 private:
  Api api_;
  std::unique_ptr<PmiServer> server_;
};

}  // namespace

std::shared_ptr<Mpi> Mpi::launched(std::span<const std::string> libraries) {
  return std::make_shared<World>(load(libraries), nullptr);
}

std::shared_ptr<Mpi> Mpi::among(const std::shared_ptr<Crew>& crew,
                                std::span<const std::string> libraries) {
  Library library = load(libraries);
  const Api api(library);
  require(!api.open_mpi, "Open MPI's ranks must be started by its mpiexec; or else ", kAdvice);
  if (api.ask("MPI_Initialized") != 0) {
    library = library.fresh_copy();  // a library has one world, for good
  }
  auto server = std::make_unique<PmiServer>(crew);
  const Setting descriptor("PMI_FD", server->descriptor());
  const Setting rank("PMI_RANK", crew->rank());
  const Setting size("PMI_SIZE", crew->size());
  const Crew::Wait wait(*crew, Pulse::State::exchanging);
  auto world = std::make_shared<World>(library, std::move(server));
  crew->all_gather("");
  unlink_shared_memory();
  return world;
}

}  // namespace nybble
