#include "engine/relay.h"

#include <algorithm>
#include <utility>

#include "comm/crew.h"
#include "comm/joint_work.h"
#include "comm/transport.h"
#include "comm/wire.h"
#include "engine/cache_plan.h"
#include "engine/request_fields.h"

namespace nybble {
namespace {

constexpr int64_t kBaseModel = -1;  ///< in place of an adapter's number

std::shared_ptr<Crew> crew_of(const Communicator& ranks) {
  if (ranks.size() == 1) {
    return nullptr;
  }
  std::shared_ptr<Crew> crew = ranks.transport()->crew();
  require(crew != nullptr, "a service's ranks must be processes");
  return crew;
}

}  // namespace

Relay::Relay(const Model& model, const EngineOptions& options)
    : model_(&model), replicas_(model, options, kAnyNeed), crew_(crew_of(model.ranks())) {}

template <typename... Arguments>
void Relay::perform(const std::function<void()>& part, Order order, const Arguments&... arguments) {
  if (!crew_) {
    part();
    return;
  }
  try {
    crew_->send(Crew::Channel::engine, wire::pack(std::tie(order, arguments...)));
    part();
  } catch (const std::exception& error) {
    crew_->fail_here(error.what());
  }
}

void Relay::follow() {
  try {
    while (const std::optional<std::string> bytes = crew_->receive(Crew::Channel::engine)) {
      std::string_view arguments = *bytes;
      Order order{};
      wire::take(arguments, order);
      if (order == Order::end) {
        crew_->send(Crew::Channel::engine, "");
        return;
      }
      const Crew::Wait busy(*crew_, Pulse::State::obeying);
      obey(order, arguments);
    }
  } catch (const std::exception& error) {
    crew_->fail_here(error.what());
  }
}

void Relay::obey(Order order, std::string_view arguments) {
  Runner& runner = replicas_.runner();
  switch (order) {
    case Order::load:
      try {
        kept_.push_back(load_together(wire::unpack<std::string>(arguments)));
      } catch (const Error&) {
        crew_->check();  // otherwise rank 0 has the same error, and reports it
      }
      break;
    case Order::keep: {
      const auto numbers = wire::unpack<std::vector<int64_t>>(arguments);
      std::erase_if(kept_, [&](const SharedAdapter& adapter) {
        return std::ranges::count(numbers, adapter->number) == 0;
      });
      runner.drop_unused_adapters();
      break;
    }
    case Order::add: {
      auto [id, request, number] = wire::unpack<std::tuple<int64_t, Request, int64_t>>(arguments);
      const auto found = std::ranges::find(kept_, number, &ServedAdapter::number);
      require(number == kBaseModel || found != kept_.end(), "it lacks a request's adapter");
      replicas_.add(id, std::move(request), number == kBaseModel ? nullptr : *found);
      break;
    }
    case Order::allow: {
      auto [id, mask] = wire::unpack<std::tuple<int64_t, std::vector<int32_t>>>(arguments);
      runner.allow(id, std::move(mask));
      break;
    }
    case Order::abort:
      runner.abort(wire::unpack<int64_t>(arguments));
      break;
    case Order::abort_all:
      runner.abort_all();
      break;
    case Order::flush:
      runner.flush_cache();
      break;
    case Order::settle:
      runner.settle();
      break;
    case Order::step:
      runner.step();
      break;
    default:
      replicas_.take_events();
  }
}

void Relay::dismiss() {
  if (crew_) {  // their back ends must be free before the next call
    perform([&] { crew_->collect(Crew::Channel::engine); }, Order::end);
  }
}

SharedAdapter Relay::load_adapter(const std::filesystem::path& folder,
                                  const std::function<void()>& between) {
  if (crew_) {
    const std::string path = std::filesystem::absolute(folder).string();
    crew_->send(Crew::Channel::engine, wire::pack(std::pair(Order::load, path)));
    return load_together(path);
  }
  const auto adapter = std::make_shared<const Adapter>(
      Adapter::load(model_->adapter_base(), folder, false, between));
  return replicas_.runner().share(adapter, content_digest(*adapter, between));
}

SharedAdapter Relay::load_together(const std::filesystem::path& folder) {
  std::shared_ptr<const Adapter> adapter;
  JointWork work(model_->ranks());
  work.attempt([&] {
    adapter = std::make_shared<const Adapter>(Adapter::load(model_->adapter_base(), folder, false));
  });
  work.finish();
  std::string identity;  // a digest covers only one rank's pieces
  for (const std::string& part :
       model_->ranks().all_gather_bytes(content_digest(*adapter, [] {}))) {
    identity += part + " ";
  }
  return replicas_.runner().share(adapter, identity);
}

void Relay::drop_unused_adapters() {
  Runner& runner = replicas_.runner();
  const size_t before = runner.adapters().size();
  runner.drop_unused_adapters();
  if (runner.adapters().size() < before) {
    std::vector<int64_t> numbers;
    numbers.reserve(runner.adapters().size());
    for (const SharedAdapter& adapter : runner.adapters()) {
      numbers.push_back(adapter->number);
    }
    perform([] {}, Order::keep, numbers);
  }
}

void Relay::add(int64_t id, Request request, SharedAdapter adapter) {
  if (crew_) {
    open_.insert(id);
  }
  const int64_t number = adapter ? adapter->number : kBaseModel;
  perform([&] { replicas_.add(id, std::move(request), std::move(adapter)); }, Order::add, id,
          request, number);
}

void Relay::allow(int64_t id, std::vector<int32_t> mask) {
  perform([&] { replicas_.runner().allow(id, std::move(mask)); }, Order::allow, id, mask);
}

void Relay::abort(int64_t id) {
  perform([&] { replicas_.runner().abort(id); }, Order::abort, id);
}

void Relay::abort_all() {
  perform([&] { replicas_.runner().abort_all(); }, Order::abort_all);
}

void Relay::flush_cache() {
  perform([&] { replicas_.runner().flush_cache(); }, Order::flush);
}

void Relay::settle() {
  perform([&] { replicas_.runner().settle(); }, Order::settle);
}

bool Relay::step() {
  bool busy = false;
  perform([&] { busy = replicas_.runner().step(); }, Order::step);
  return busy;
}

std::vector<Event> Relay::take_events() {
  std::vector<Event> events;
  perform([&] { events = replicas_.take_events(); }, Order::events);
  if (!crew_) {
    return events;
  }
  if (const std::optional<std::string> ending = crew_->ending()) {
    events.clear();  // an exchange that was cut short leaves any values
    for (const int64_t id : open_) {
      events.push_back({.id = id, .finish = Finish::error, .error = *ending});
    }
  }
  for (const Event& event : events) {
    if (event.finish != Finish::none) {
      open_.erase(event.id);
    }
  }
  return events;
}

}  // namespace nybble
