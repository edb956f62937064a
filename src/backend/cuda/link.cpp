// Each direction has a stream, and so has each thread that reads files. Events order them with the
// kernels' stream, so the host never waits for a copy from pinned memory.

#include "backend/cuda/link.h"

#include <array>

#include "backend/cuda/pinned.h"
#include "backend/cuda/weight.h"

namespace nybble::cuda {
namespace {

using Mark = std::shared_ptr<Event::element_type>;

/// The end of what `lane` has been given so far.
Mark mark(const Device& lane) {
  Mark event = make_event();
  check(cudaEventRecord(event.get(), lane.stream()), "record an event");
  return event;
}

void follow(const Device& lane, const Mark& event) {
  check(cudaStreamWaitEvent(lane.stream(), event.get()), "order its streams");
}

class CudaLink final : public Link {
 public:
  explicit CudaLink(Device& device)
      : device_(device),
        host_arena_(pinned_allocator(device.index())),
        inbound_(new_lane()),
        outbound_(new_lane()) {}

  bool shares_memory() const override { return device_.integrated(); }
  const Arena& host_arena() const override { return host_arena_; }

  Transfer fetch(std::vector<Copy> copies) override { return carry(*inbound_, std::move(copies)); }
  Transfer stow(std::vector<Copy> copies) override { return carry(*outbound_, std::move(copies)); }

  int64_t matrix_bytes(Encoding encoding, Shape shape) const override {
    return device_bytes({.encoding = encoding, .shape = shape});
  }

  std::shared_ptr<Weight> lodge(std::span<const Encoding> encodings, Shape shape,
                                const Tensor& room) override {
    device_.make_current();
    return std::make_shared<DeviceWeight>(device_, encodings, shape, room);
  }

  Image make_image(const Weight& lodged, const HostMatrix& matrix, const Tensor& row) override {
    device_.make_current();
    const Tensor placed = device_.arena().temporary(row.dtype(), row.shape());
    const float scale = DeviceWeight::from(lodged).lay_out(device_, matrix, placed);
    device_.copy(placed.data(), row.data(), device_bytes(matrix));
    return {row, scale};
  }

  Transfer bring(Weight& lodged, std::vector<Move> moves) override {
    auto& weight = dynamic_cast<DeviceWeight&>(lodged);
    device_.make_current();
    const Mark earlier_work = mark(device_);
    follow(*inbound_, earlier_work);
    bool reads = false;
    for (const Move& move : moves) {
      if (const Tensor& row = move.image.row) {
        inbound_->copy(row.data(), weight.room().row_range(move.place, 1).data(), row.bytes());
        weight.move(move.matrix, move.place, move.image.global_scale);
      } else {
        reads = true;
      }
    }
    if (reads) {
      return read_files(weight, std::move(moves), earlier_work);
    }
    weight.send_table(*inbound_);
    return arrival(*inbound_, std::move(moves));
  }

 private:
  std::unique_ptr<Device> new_lane() const {
    return std::make_unique<Device>(device_.index(), !device_.hopper(), false);
  }

  /// Ends with what `lane` has been given so far, and keeps `held` until then.
  template <typename Held>
  Transfer arrival(const Device& lane, Held held) const {
    return Transfer([&device = device_, arrived = mark(lane), held = std::move(held)] {
      device.make_current();
      follow(device, arrived);
    });
  }

  Transfer carry(const Device& lane, std::vector<Copy> copies) const {
    if (copies.empty()) {
      return {};
    }
    device_.make_current();
    follow(lane, mark(device_));
    for (const auto& [from, to] : copies) {
      lane.copy(from.data(), to.data(), from.bytes());
    }
    return arrival(lane, std::move(copies));
  }

  /// The table is sent last, since a matrix's scale is known only once it has been read.
  Transfer read_files(DeviceWeight& weight, std::vector<Move> moves, const Mark& earlier_work) {
    for (std::unique_ptr<Device>& lane : file_lanes_) {
      if (!lane) {
        lane = new_lane();
      }
    }
    const auto place = [this, &weight, earlier_work](size_t reader, const Move& move,
                                                     const HostMatrix& matrix) {
      Device& lane = *file_lanes_.at(reader);
      lane.make_current();
      follow(lane, earlier_work);
      const Tensor row = weight.room().row_range(move.place, 1);
      weight.move(move.matrix, move.place, weight.lay_out(lane, matrix, row));
    };
    const auto reading = std::make_shared<Transfer>(start_readers(moves, place));
    const auto copying = std::make_shared<Transfer>(arrival(*inbound_, std::move(moves)));
    return Transfer([this, &weight, reading, copying] {
      copying->wait();
      reading->wait();
      for (const std::unique_ptr<Device>& lane : file_lanes_) {
        follow(device_, mark(*lane));
      }
      weight.send_table(device_);
    });
  }

  Device& device_;
  Arena host_arena_;
  std::unique_ptr<Device> inbound_;
  std::unique_ptr<Device> outbound_;
  std::array<std::unique_ptr<Device>, kReaders> file_lanes_;
};

}  // namespace

std::unique_ptr<Link> make_link(Device& device) {
  return std::make_unique<CudaLink>(device);
}

}  // namespace nybble::cuda
