#include "ops/rope.h"

namespace nybble {

Tensor rope_angles(const Context& ctx, const Tensor& positions, const Tensor& frequencies,
                   float magnitude) {
  Tensor angles = ctx.backend->empty(DType::f32, {positions.size(), 2 * frequencies.size()});
  ctx.backend->rope_angles(positions, frequencies, magnitude, angles);
  return angles;
}

Var rope(const Context& ctx, const Var& x, const Tensor& angles, const Rotation& rotation) {
  require(angles.rows() == x.rows() && x.cols() % rotation.head_dim == 0 &&
              rotation.offset + angles.cols() <= rotation.head_dim,
          "rope: angles of ", angles.shape(), " do not fit heads of ", rotation.head_dim, " in ",
          x.value.shape());
  const Tensor y = ctx.backend->empty_like(x.value);
  ctx.backend->rope(x.value, angles, rotation, y);
  Rotation back = rotation;
  back.inverse = !rotation.inverse;
  auto rule = [gradient = x.gradient, angles, back](const Context& ctx, const Tensor& dy) {
    const Tensor dx = ctx.backend->empty_like(dy);
    ctx.backend->rope(dy, angles, back, dx);
    gradient.add(*ctx.backend, dx);
  };
  return ctx.result(y, bool{x.gradient}, std::move(rule));
}

}  // namespace nybble
