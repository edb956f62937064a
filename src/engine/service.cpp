#include "engine/service.h"

#include <algorithm>
#include <future>
#include <utility>

#include "engine/sampler.h"

namespace nybble {

Service::Service(const Model& model, const EngineOptions& options)
    : model_(&model),
      relay_(model, options),
      context_length_(relay_.context_length()),
      stats_(relay_.stats()),
      thread_([this] { relay_.leads() ? loop() : relay_.follow(); }) {}

Service::~Service() {
  close(false);
}

void Service::check(const Request& request, const std::optional<std::string>& adapter) const {
  request.check(*model_, context_length_);
  const std::scoped_lock lock(mutex_);
  require(!closing_, "the engine is shutting down");
  require(!adapter || adapters_.contains(*adapter), "no adapter named '", adapter.value_or(""),
          "' is loaded");
}

int64_t Service::submit(Request request, const std::optional<std::string>& adapter) {
  request.check(*model_, context_length_);
  const std::scoped_lock lock(mutex_);
  require(!closing_, "the engine is shutting down");
  commands_.emplace_back([this, id = submitted_, request = std::move(request),
                          shared = find_adapter(adapter)]() mutable {
    relay_.add(id, std::move(request), std::move(shared));
  });
  wake_.notify_one();
  return submitted_++;
}

void Service::abort(int64_t id) {
  post([this, id] { relay_.abort(id); });
}

void Service::allow(int64_t id, std::span<const int32_t> mask) {
  post([this, id, words = whole_mask(mask, model_->config().vocabulary)]() mutable {
    relay_.allow(id, std::move(words));
  });
}

std::vector<Event> Service::take_events() {
  std::vector<Event> events;
  const std::scoped_lock lock(mutex_);
  events.reserve(events_.size());
  for (auto& [id, event] : events_) {
    events.push_back(std::move(event));
  }
  events_.clear();
  doorbell_.clear();
  return events;
}

ServiceStats Service::stats() const {
  const std::scoped_lock lock(mutex_);
  ServiceStats stats{stats_, paused_};
  stats.waiting += submitted_ - stats.requests;
  stats.requests = submitted_;
  if (step_start_) {
    stats.step_seconds = std::chrono::duration<double>(Clock::now() - *step_start_).count();
  }
  return stats;
}

std::vector<std::string> Service::adapters() const {
  std::vector<std::string> names;
  const std::scoped_lock lock(mutex_);
  names.reserve(adapters_.size());
  for (const auto& [name, adapter] : adapters_) {
    names.push_back(name);
  }
  return names;
}

bool Service::closed() const {
  const std::scoped_lock lock(mutex_);
  return ended_;
}

void Service::load_adapter(const std::string& name, const std::filesystem::path& folder) {
  require(!name.empty(), "an adapter needs a name");
  const std::scoped_lock loading(loading_);
  call([&] {
    Turn turn;
    SharedAdapter shared = relay_.load_adapter(folder, [&] { give_way(turn); });
    const std::scoped_lock lock(mutex_);
    adapters_[name] = std::move(shared);
  });
}

void Service::unload_adapter(const std::string& name) {
  call([&] {
    const std::scoped_lock lock(mutex_);
    require(adapters_.erase(name) > 0, "no adapter named '", name, "' is loaded");
  });
}

void Service::pause() {
  call([this] {
    relay_.settle();
    const std::scoped_lock lock(mutex_);
    paused_ = !closing_;
  });
}

void Service::resume() {
  call([this] {
    const std::scoped_lock lock(mutex_);
    paused_ = false;
  });
}

void Service::flush_cache() {
  call([this] { relay_.flush_cache(); });
}

void Service::check_cache() {
  call([this] { relay_.check_cache(); });
}

void Service::close(bool drain) {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
    paused_ = false;
  }
  post([this, drain] {
    if (!drain) {
      relay_.abort_all();
    }
  });
  std::call_once(joined_, [this] { thread_.join(); });
}

void Service::loop() {
  // A mask that comes within a small part of a step is worth waiting for, or it misses the next.
  constexpr int kStepsPerWait = 4;
  constexpr Clock::duration kLongestWait = std::chrono::milliseconds(5);
  Clock::time_point masks_deadline;
  for (bool busy = false; await(busy);) {
    do {
      run_commands();
    } while (relay_.awaits_masks() && await_command(masks_deadline));

    const Clock::time_point start = Clock::now();
    busy = step();
    const Clock::time_point end = Clock::now();
    masks_deadline = end + std::min((end - start) / kStepsPerWait, kLongestWait);
  }
  relay_.dismiss();
}

bool Service::await(bool busy) {
  std::unique_lock lock(mutex_);
  const auto has_work = [&] { return busy || !commands_.empty(); };
  wake_.wait(lock, [&] { return has_work() || (closing_ && relay_.idle()); });
  ended_ = !has_work();
  return !ended_;
}

bool Service::await_command(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return Clock::now() < deadline &&
         wake_.wait_until(lock, deadline, [this] { return !commands_.empty(); });
}

void Service::run_commands() {
  // One at a time, since a command that gives way runs those after it.
  std::unique_lock lock(mutex_);
  for (size_t left = commands_.size(); left > 0 && !commands_.empty(); --left) {
    Command command = std::move(commands_.front());
    commands_.pop_front();
    lock.unlock();
    std::exchange(command, nullptr)();
    lock.lock();
  }
  lock.unlock();
  relay_.drop_unused_adapters();
}

bool Service::step() {
  std::unique_lock lock(mutex_);
  const bool paused = paused_;
  step_start_ = Clock::now();
  lock.unlock();
  const bool busy = !paused && relay_.step();
  publish();
  return busy;
}

void Service::give_way(Turn& turn) {
  const Clock::time_point now = Clock::now();
  const Clock::duration taken = now - turn.start;
  if (taken < turn.length) {
    return;
  }
  // Half, since the last step runs over, and turns would otherwise grow without end.
  const Clock::time_point end = now + taken / 2;
  do {
    run_commands();
  } while (step() && Clock::now() < end);
  turn = {.length = std::max(Clock::now() - now, Turn::kShortest)};
}

void Service::publish() {
  std::vector<Event> events = relay_.take_events();
  const std::scoped_lock lock(mutex_);
  step_start_.reset();
  stats_ = relay_.stats();
  for (Event& event : events) {
    events_.try_emplace(event.id, Event{.id = event.id}).first->second.merge(std::move(event));
  }
  if (!events_.empty()) {
    doorbell_.ring();
  }
}

void Service::post(Command command) {
  const std::scoped_lock lock(mutex_);
  if (!ended_) {
    commands_.push_back(std::move(command));
    wake_.notify_one();
  }
}

void Service::call(const Command& command) {
  // What the command did shows in the events and the statistics by the time that this returns.
  const auto task = std::make_shared<std::packaged_task<void()>>([this, &command] {
    command();
    relay_.drop_unused_adapters();
    publish();
  });
  std::future<void> done = task->get_future();
  {
    const std::scoped_lock lock(mutex_);
    require(!ended_, "the engine has shut down");
    commands_.emplace_back([task] { (*task)(); });
    wake_.notify_one();
  }
  done.get();
}

SharedAdapter Service::find_adapter(const std::optional<std::string>& name) const {
  if (!name) {
    return nullptr;
  }
  const auto found = adapters_.find(*name);
  require(found != adapters_.end(), "no adapter named '", *name, "' is loaded");
  return found->second;
}

}  // namespace nybble
