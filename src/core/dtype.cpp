#include "core/dtype.h"

#include <ostream>

namespace nybble {

std::ostream& operator<<(std::ostream& out, DType dtype) {
  switch (dtype) {
    case DType::f32:
      return out << "f32";
    case DType::bf16:
      return out << "bf16";
    case DType::i32:
      return out << "i32";
  }
  return out;
}

}  // namespace nybble
