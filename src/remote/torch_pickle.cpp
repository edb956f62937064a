#include "remote/torch_pickle.h"

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <sstream>

#include "core/error.h"

namespace nybble {
namespace {

/// The instructions of Python's pickle machine, by the names that `pickletools` gives them.
enum class Op : uint8_t {
  proto = 0x80,
  stop = '.',
  mark = '(',
  none = 'N',
  newfalse = 0x89,
  binint = 'J',
  long1 = 0x8A,
  binunicode = 'X',
  binbytes8 = 0x8E,
  empty_tuple = ')',
  tuple = 't',
  tuple1 = 0x85,
  tuple2 = 0x86,
  empty_list = ']',
  append = 'a',
  empty_dict = '}',
  setitem = 's',
  global = 'c',
  reduce = 'R',
  binpersid = 'Q',
};

constexpr int kProtocol = 4;
constexpr int kStorageProtocol = 2;
constexpr std::string_view kStorageMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr int kStorageVersion = 1001;
constexpr std::string_view kStorageKey = "0";

class Pickler {
 public:
  explicit Pickler(std::ostream& out) : out_(&out) {}

  void put(std::initializer_list<Op> ops) {
    for (const Op op : ops) {
      out_->put(static_cast<char>(op));
    }
  }

  /// An instruction whose argument is a number of that many bytes.
  void put(Op op, uint64_t number, int bytes) {
    put({op});
    little_endian(number, bytes);
  }

  void little_endian(uint64_t number, int bytes) {
    for (int index = 0; index < bytes; ++index) {
      out_->put(static_cast<char>(number >> (8 * index)));
    }
  }

  void integer(int64_t value) { put(Op::binint, value, 4); }

  void text(std::string_view value) {
    put(Op::binunicode, value.size(), 4);
    *out_ << value;
  }

  void global(std::string_view module, std::string_view name) {
    put({Op::global});
    *out_ << module << '\n' << name << '\n';
  }

 private:
  std::ostream* out_;
};

/// What precedes a storage's values in the format of torch.save before it took to zip files: five
/// pickles, and the count.
std::string storage_header(int64_t count) {
  std::ostringstream out;
  Pickler pickler(out);
  const auto begin = [&] { pickler.put(Op::proto, kStorageProtocol, 1); };

  begin();
  pickler.put(Op::long1, kStorageMagic.size(), 1);
  out << kStorageMagic;
  pickler.put({Op::stop});

  begin();
  pickler.integer(kStorageVersion);
  pickler.put({Op::stop});

  begin();
  pickler.put({Op::empty_dict, Op::stop});  // facts of the writer's system, which nothing reads

  begin();
  pickler.put({Op::mark});
  pickler.text("storage");
  pickler.global("torch", "FloatStorage");
  pickler.text(kStorageKey);
  pickler.text("cpu");
  pickler.integer(count);
  pickler.put({Op::none, Op::tuple, Op::binpersid, Op::stop});

  begin();
  pickler.put({Op::empty_list});
  pickler.text(kStorageKey);
  pickler.put({Op::append, Op::stop});

  pickler.little_endian(count, 8);
  return out.str();
}

}  // namespace

TorchPickle::TorchPickle(std::ostream& out) : out_(&out) {
  Pickler pickler(out);
  pickler.put(Op::proto, kProtocol, 1);
  pickler.put({Op::empty_dict});
}

/// _rebuild_tensor_v2(_load_from_bytes(storage), offset, shape, strides, requires_grad, hooks)
void TorchPickle::add(std::string_view name, Shape shape, std::span<const float> values) {
  require(std::ssize(values) == shape.size() && shape.size() <= std::numeric_limits<int32_t>::max(),
          "cannot pickle ", values.size(), " values as ", name, ", which is ", shape);
  Pickler pickler(*out_);
  pickler.text(name);
  pickler.global("torch._utils", "_rebuild_tensor_v2");
  pickler.put({Op::mark});

  const std::string header = storage_header(shape.size());
  pickler.global("torch.storage", "_load_from_bytes");
  pickler.put(Op::binbytes8, header.size() + values.size_bytes(), 8);
  *out_ << header
        << std::string_view(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  pickler.put({Op::tuple1, Op::reduce});

  pickler.integer(0);
  pickler.integer(shape.rows);
  pickler.integer(shape.cols);
  pickler.put({Op::tuple2});
  pickler.integer(shape.cols);
  pickler.integer(1);
  pickler.put({Op::tuple2, Op::newfalse});
  pickler.global("collections", "OrderedDict");
  pickler.put({Op::empty_tuple, Op::reduce, Op::tuple, Op::reduce, Op::setitem});
}

void TorchPickle::finish() {
  Pickler(*out_).put({Op::stop});
}

}  // namespace nybble
