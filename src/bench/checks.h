#pragma once

#include "engine/request.h"
#include "models/model.h"

namespace nybble::bench {

/// Whether the scorer gives the completion's log-probabilities, bit for bit.
bool scores_alike(const Model& model, const Adapter* adapter, const Request& request,
                  const Completion& completion);

}  // namespace nybble::bench
