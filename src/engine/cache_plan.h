#pragma once

#include <cstdint>

#include "engine/options.h"
#include "models/model.h"

namespace nybble {

/// Small, because the samples of one prompt share only its whole pages.
constexpr int64_t kPageSize = 4;

/// The need of an engine that cannot know its requests.
constexpr int64_t kAnyNeed = 0;

/// The options, checked, with all that they leave to the model and the device filled in.
EngineOptions resolved(EngineOptions options, const Model& model);

KvFormat cache_format(const EngineOptions& options);

/// The KV cache's pages under resolved options. If they give no size, it is for `need` tokens.
int64_t plan_pages(const Model& model, const EngineOptions& options, int64_t need);

}  // namespace nybble
