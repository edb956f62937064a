#include "remote/torch_pickle.h"

#include <cstdint>
#include <fstream>
#include <initializer_list>
#include <string_view>

#include "core/error.h"
#include "format/safetensors.h"

namespace nybble {
namespace {

/// The instructions of Python's pickle machine, by the names that `pickletools` gives them.
enum class Op : uint8_t {
  proto = 0x80,
  stop = '.',
  mark = '(',
  none = 'N',
  binint = 'J',
  binunicode = 'X',
  bytearray8 = 0x96,
  empty_tuple = ')',
  tuple = 't',
  tuple1 = 0x85,
  tuple2 = 0x86,
  empty_dict = '}',
  setitem = 's',
  global = 'c',
  reduce = 'R',
  build = 'b',
};

constexpr int kProtocol = 5;

class Pickler {
 public:
  explicit Pickler(std::ostream& out) : out_(&out) {}

  void put(std::initializer_list<Op> ops) {
    for (const Op op : ops) {
      out_->put(static_cast<char>(op));
    }
  }

  /// An instruction whose argument is a little-endian number.
  void put(Op op, uint64_t number, int bytes) {
    put({op});
    for (int index = 0; index < bytes; ++index) {
      out_->put(static_cast<char>(number >> (8 * index)));
    }
  }

  void text(std::string_view value) {
    put(Op::binunicode, value.size(), 4);
    *out_ << value;
  }

  void global(std::string_view module, std::string_view name) {
    put({Op::global});
    *out_ << module << '\n' << name << '\n';
  }

  /// torch.reshape(partial(torch.frombuffer, dtype=torch.float32)(bytes), shape)
  void tensor(const StoredTensor& stored) {
    global("torch", "reshape");
    float_reader();
    put(Op::bytearray8, stored.bytes(), 8);
    out_->write(reinterpret_cast<const char*>(stored.data), stored.bytes());
    put({Op::tuple1, Op::reduce, Op::mark});
    for (const int64_t size : stored.shape) {
      put(Op::binint, size, 4);
    }
    put({Op::tuple, Op::tuple2, Op::reduce});
  }

 private:
  /// A pickle passes no keywords, so the type comes as a partial's state.
  void float_reader() {
    global("functools", "partial");
    global("torch", "frombuffer");
    put({Op::tuple1, Op::reduce, Op::mark});
    global("torch", "frombuffer");
    put({Op::empty_tuple, Op::empty_dict});
    text("dtype");
    global("torch", "float32");
    put({Op::setitem, Op::none, Op::tuple, Op::build});
  }

  std::ostream* out_;
};

}  // namespace

void write_torch_pickle(const std::filesystem::path& safetensors,
                        const std::filesystem::path& out) {
  const SafetensorsFile file(safetensors);
  std::ofstream stream(out, std::ios::binary);
  Pickler pickler(stream);
  pickler.put(Op::proto, kProtocol, 1);
  pickler.put({Op::empty_dict});
  for (const auto& [name, tensor] : file.tensors()) {
    require(tensor.dtype == "F32", name, " is ", tensor.description(), ", and must be F32");
    pickler.text(name);
    pickler.tensor(tensor);
    pickler.put({Op::setitem});
    tensor.release();
  }
  pickler.put({Op::stop});
  stream.close();
  require(stream.good(), "cannot write ", out.string());
}

}  // namespace nybble
