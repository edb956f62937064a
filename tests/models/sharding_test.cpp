// How layouts cut the tensors of models of any size.

#include <algorithm>
#include <set>
#include <sstream>

#include "drawn_model.h"
#include "format/codecs.h"
#include "format/scratch.h"
#include "models/family.h"
#include "nn/held_tensors.h"

namespace nybble {
namespace {

/// The distinct intervals lie end to end, from zero to `size`. Returns how many there are.
size_t expect_tiling(const std::vector<Piece>& pieces, Interval Piece::* side, int64_t size) {
  std::set<std::pair<int64_t, int64_t>> distinct;
  for (const Piece& piece : pieces) {
    distinct.emplace((piece.*side).begin, (piece.*side).end());
  }
  int64_t reached = 0;
  for (const auto& [begin, end] : distinct) {
    EXPECT_EQ(begin, reached);
    EXPECT_GT(end, begin);
    reached = end;
  }
  EXPECT_EQ(reached, size);
  return distinct.size();
}

/// Each group of ranks that works together holds all of the tensor, in equally many copies.
void expect_cover(const TensorSpec& tensor, const Layout& layout, int ranks) {
  SCOPED_TRACE(tensor.name);
  const bool routed = tensor.role == Role::routed_expert;
  const int group = routed ? layout.ep * layout.etp : layout.tp;
  std::vector<Piece> pieces;
  for (int rank = 0; rank < ranks; ++rank) {
    pieces.push_back(piece_of(tensor, layout, rank));
    EXPECT_TRUE(pieces[rank] == pieces[rank % group]);
  }
  pieces.resize(group);
  const size_t distinct = expect_tiling(pieces, &Piece::matrices, tensor.count) *
                          expect_tiling(pieces, &Piece::rows, tensor.shape.rows) *
                          expect_tiling(pieces, &Piece::cols, tensor.shape.cols);
  EXPECT_TRUE(!routed || std::cmp_equal(distinct, group)) << "an expert is held twice";
  for (const Piece& piece : pieces) {
    EXPECT_EQ(std::ranges::count(pieces, piece) * distinct, group);
    EXPECT_EQ(piece.cols.begin % kNvfp4Block, 0);
    const int64_t extra = piece.matrices.count - (routed ? tensor.count / layout.ep : 1);
    EXPECT_TRUE(extra == 0 || extra == 1) << "the experts are shared unevenly";
  }
}

/// What one product makes on a rank is what the next one takes there.
void expect_agreement(const ModelConfig& config, const BlockSpec& block, const Layout& layout,
                      int rank) {
  const auto piece = [&](const std::string& name) {
    return piece_of(*std::ranges::find(block.tensors, name, &TensorSpec::name), layout, rank);
  };
  for (const TensorSpec& tensor : block.tensors) {
    if (tensor.name.ends_with("up_proj")) {
      const std::string mlp = tensor.name.substr(0, tensor.name.rfind("up_proj"));
      const Piece up = piece(tensor.name);
      EXPECT_TRUE(piece(mlp + "gate_proj") == up) << mlp;
      EXPECT_TRUE(piece(mlp + "down_proj") == (Piece{up.matrices, up.cols, up.rows})) << mlp;
    } else if (tensor.name.ends_with("_proj.bias")) {
      const std::string matrix = tensor.name.substr(0, tensor.name.rfind('.'));
      EXPECT_TRUE(piece(tensor.name).cols == piece(matrix).rows) << tensor.name;
    }
  }
  if (config.grouped && !block.prefix.empty()) {
    const int64_t size = config.grouped->head_dim;
    const int64_t sharing = config.heads / config.grouped->key_heads;
    const Interval queries = piece("self_attn.q_proj").rows;
    const Interval keys = piece("self_attn.k_proj").rows;
    EXPECT_EQ(keys.begin / size, queries.begin / size / sharing);
    EXPECT_EQ(keys.end() / size - 1, (queries.end() / size - 1) / sharing);
    EXPECT_EQ(keys.count / size, held_config(config, layout).grouped->key_heads);
    EXPECT_TRUE(piece("self_attn.o_proj").cols == queries);
  }
}

TEST(Sharding, EveryLayoutCoversEachTensorInPiecesThatFitTogether) {
  const scratch::Folder folder;
  int64_t uneven = 0;
  for_seeds(40, [&](Random& random) {
    SCOPED_TRACE(draw_config(random, folder, 24));
    const ModelConfig config = read_model_config(folder);
    const TensorTable table = tensor_table(config);
    const int ranks = pick(random, {2, 3, 4, 6, 8, 12});
    for (const Layout& layout : working_layouts(config, ranks)) {
      SCOPED_TRACE(str(layout, " on ", ranks, " ranks"));
      uneven += config.mixture.experts % layout.ep == 0 ? 0 : 1;
      for (const BlockSpec& block : table.blocks) {
        for (const TensorSpec& tensor : block.tensors) {
          expect_cover(tensor, layout, ranks);
        }
        expect_agreement(config, block, layout, random.between(0, ranks - 1));
      }
    }
  });
  EXPECT_GT(uneven, 50);
}

TEST(Sharding, AnyLayoutIsFittedOrRefusedWithOneThatWorks) {
  const scratch::Folder folder;
  for_seeds(200, [&](Random& random) {
    SCOPED_TRACE(draw_config(random, folder, 4));
    const ModelConfig config = read_model_config(folder);
    const int ranks = pick(random, {1, 2, 4, 6, 7, 8, 16, 24});
    const Layout wanted{pick(random, {1, 2, 3, 4, 8}), pick(random, {0, 0, 1, 2, 3, 8}),
                        pick(random, {0, 0, 1, 2, 4})};
    Layout layout;
    try {
      layout = fit_layout(config, wanted, ranks);
      EXPECT_EQ(layout.tp, wanted.tp);
      EXPECT_TRUE(wanted.ep == 0 || layout.ep == wanted.ep);
      EXPECT_TRUE(wanted.etp == 0 || layout.etp == wanted.etp);
    } catch (const Error& error) {
      const std::string message = error.what();
      std::string flag;
      std::istringstream(message.substr(message.rfind("--tp"))) >> flag >> layout.tp >> flag >>
          layout.ep >> flag >> layout.etp;
    }
    EXPECT_EQ(std::ranges::count(working_layouts(config, ranks), layout), 1) << layout;
  });
}

}  // namespace
}  // namespace nybble
