#include "typed/runner.h"

#include <fmt/format.h>

#include <utility>

#include "oxcart/base/scope_exit.h"
#include "oxcart/tree/detail/framework.h"
#include "serving/worker_pool.h"

namespace oxcart {

// Generators share threads, so each keeps its own modes, as coroutines do.
class Runner::RunningGenerator {
 public:
  explicit RunningGenerator(detail::ItemSource source) : source_(std::move(source)) {}
  RunningGenerator(const RunningGenerator&) = delete;
  RunningGenerator& operator=(const RunningGenerator&) = delete;
  ~RunningGenerator() { close(); }

  std::optional<Tree> next() {
    swap_modes();
    const ScopeExit restore([this] { swap_modes(); });
    return source_();
  }

  void close() {
    if (!source_) return;
    swap_modes();
    source_ = nullptr;
    swap_modes();
  }

 private:
  void swap_modes() const {
    if (modes_) modes_->swap_with_thread();
  }

  detail::ItemSource source_;
  const std::unique_ptr<ThreadModes> modes_ = Framework::current().copy_modes();
};

void Runner::start(std::unique_ptr<Invocation> invocation, StartLock start_lock) const {
  if (const std::string warning = invocation->take_warning(); !warning.empty()) {
    dispatcher_->warn(warning);
  }
  dispatch(std::move(invocation), std::move(start_lock),
           [this](std::unique_ptr<Invocation> started) {
             detail::TypedCall call(std::move(started), names_);
             call.run(body_);
             if (auto [stream, source] = call.take_stream(); stream) {
               step(std::move(stream), std::make_shared<RunningGenerator>(std::move(source)));
             }
           });
}

// The worker waits for the executor, so that `workers` still bounds the runs, and a batch fills
// while the last one runs.
void Runner::dispatch(std::unique_ptr<Invocation> invocation, StartLock start_lock,
                      Work work) const {
  if (start_lock) start_lock.unlock();
  const auto run = [&] {
    const Coroutines::Scope scope(&dispatcher_->coroutines());
    work(std::move(invocation));
  };
  if (!dispatcher_->has_executor()) return run();

  std::string why = "the peer was closed first, or its executor dropped the task";
  const auto task = [&, pool = WorkerPool::current()] {
    const WorkerPool::WorkerScope worker(pool);
    // A stream that has begun must get to its generator, which ends there.
    if (!invocation->wanted() && invocation->items() == nullptr) {
      return invocation->fail({ErrorKind::kTimeout, "the call timed out before it could start"});
    }
    const GradientsOff no_gradients;
    run();
  };
  try {
    if (dispatcher_->run_on_executor(task)) return;
  } catch (...) {
    why = fmt::format("its executor threw: {}", current_error(false).what());
  }
  invocation->fail({ErrorKind::kOther, fmt::format("'{}' did not run: {}", names_.function, why)});
}

void Runner::step(std::unique_ptr<Invocation> invocation,
                  std::shared_ptr<RunningGenerator> generator) const {
  const auto end_with = [&](const rpc::Error& error) {
    generator->close();
    invocation->fail(error);
  };
  if (!invocation->wanted())
    return end_with({ErrorKind::kCancelled, "the stream was closed", true});
  std::optional<Tree> item;
  try {
    item = generator->next();
  } catch (...) {
    return end_with(detail::error_of(std::current_exception()));
  }
  if (!item) {
    generator->close();
    return invocation->reply(Tree{{}, {Value()}});
  }
  ItemSender& sender = *invocation->items();
  try {
    sender.send_item(*item);
  } catch (...) {
    return end_with(current_error(true));
  }
  sender.suspend(std::move(invocation),
                 [self = shared_from_this(), generator = std::move(generator)](
                     std::unique_ptr<Invocation> resumed, StartLock start_lock) {
                   self->dispatch(std::move(resumed), std::move(start_lock),
                                  [&](std::unique_ptr<Invocation> running) {
                                    self->step(std::move(running), generator);
                                  });
                 });
}

}  // namespace oxcart
