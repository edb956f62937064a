#include "compress/rewrite.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "core/error.h"

namespace nybble {
namespace {

/// A tensor as its file has it, and the one or more of the checkpoint's that make it up, in order.
struct WholeTensor {
  TensorHeader header;
  std::vector<const StoredTensor*> parts;
};

int64_t offset_of(const StoredTensor& tensor) {
  return tensor.data - tensor.file->data();
}

/// A checkpoint may split or rename its files' tensors, so they are matched by their places.
std::map<std::string, WholeTensor> whole_tensors(const Checkpoint& source) {
  std::map<std::filesystem::path, std::map<int64_t, const StoredTensor*>> places;
  for (const auto& [name, tensor] : source.tensors()) {
    auto& in_file = places[tensor.file->path()];
    if (tensor.bytes() > 0) {
      in_file[offset_of(tensor)] = &tensor;
    }
  }
  std::map<std::string, WholeTensor> tensors;
  for (const auto& [path, in_file] : places) {
    const SafetensorsFile file(path);
    for (const auto& [name, tensor] : file.tensors()) {
      WholeTensor& whole = tensors[name] = {{name, tensor.dtype, tensor.shape}};
      for (int64_t done = 0; done < tensor.bytes(); done += whole.parts.back()->bytes()) {
        const auto part = in_file.find(offset_of(tensor) + done);
        require(part != in_file.end(), path.string(), ": a part of ", name, " would be lost");
        whole.parts.push_back(part->second);
      }
    }
  }
  return tensors;
}

/// Makes one step of several.
WriteStep joined(const std::vector<WriteStep>& pieces) {
  WriteStep step;
  for (const WriteStep& piece : pieces) {
    step.outputs.insert(step.outputs.end(), piece.outputs.begin(), piece.outputs.end());
    step.inputs.insert(step.inputs.end(), piece.inputs.begin(), piece.inputs.end());
  }
  step.write = [pieces](ShardWriter& writer) {
    Figures all;
    for (const WriteStep& piece : pieces) {
      const Figures figures = piece.write(writer);
      all.insert(all.end(), figures.begin(), figures.end());
      std::ranges::for_each(piece.inputs, &StoredTensor::release);
    }
    return all;
  };
  return step;
}

class Planner {
 public:
  Planner(const Checkpoint& source, const std::vector<Edit>& edits)
      : tensors_(whole_tensors(source)) {
    for (const auto& [name, tensor] : tensors_) {
      for (const StoredTensor* part : tensor.parts) {
        wholes_[part] = &tensor;
      }
    }
    for (const Edit& edit : edits) {
      for (const StoredTensor* tensor : edit.tensors) {
        require(edits_.emplace(tensor, &edit).second, tensor->name, " would be written twice");
      }
    }
  }

  /// A layer's weight and scales go into one step, and so into one shard.
  std::vector<WriteStep> steps() const {
    std::map<std::string, std::vector<WriteStep>> layers;
    for (const auto& [name, tensor] : tensors_) {
      if (tensor.parts.size() != 1) {
        layers[name].push_back(stack_step(tensor));
      } else if (const Edit* edit = edit_of(tensor.parts[0]);
                 edit == nullptr || edit->tensors[0] == tensor.parts[0]) {
        layers[name.substr(0, name.rfind('.'))].push_back(part_step(tensor.parts[0]));
      }
    }
    std::vector<WriteStep> steps;
    steps.reserve(layers.size());
    for (const auto& [name, pieces] : layers) {
      steps.push_back(joined(pieces));
    }
    return steps;
  }

 private:
  const Edit* edit_of(const StoredTensor* tensor) const {
    const auto found = edits_.find(tensor);
    return found == edits_.end() ? nullptr : found->second;
  }

  WriteStep part_step(const StoredTensor* part) const {
    const Edit* edit = edit_of(part);
    WriteStep step =
        edit != nullptr ? WriteStep{edit->outputs, edit->tensors, edit->write} : copy_step(*part);
    if (edit == nullptr || edit->outputs.empty()) {
      step.outputs.clear();
      for (const StoredTensor* input : step.inputs) {
        step.outputs.push_back(wholes_.at(input)->header);
      }
    }
    return step;
  }

  WriteStep stack_step(const WholeTensor& stack) const {
    std::vector<WriteStep> pieces;
    for (const StoredTensor* part : stack.parts) {
      const Edit* edit = edit_of(part);
      require(edit == nullptr || (edit->tensors.size() == 1 && edit->outputs.empty()), part->name,
              " lies in ", stack.header.name, ", so its type and shape cannot change");
      pieces.push_back(part_step(part));
    }
    WriteStep step = joined(pieces);
    step.outputs = {stack.header};
    return step;
  }

  std::map<std::string, WholeTensor> tensors_;
  std::unordered_map<const StoredTensor*, const WholeTensor*> wholes_;
  std::unordered_map<const StoredTensor*, const Edit*> edits_;
};

}  // namespace

std::vector<WriteStep> rewrite_steps(const Checkpoint& source, const std::vector<Edit>& edits) {
  std::vector<WriteStep> steps = Planner(source, edits).steps();
  for (const Edit& edit : edits) {
    if (edit.tensors.empty()) {
      steps.push_back({.outputs = edit.outputs, .write = edit.write});
    }
  }
  return steps;
}

}  // namespace nybble
