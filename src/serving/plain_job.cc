#include "serving/plain_job.h"

#include <optional>
#include <utility>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "serving/session_table.h"
#include "serving/worker_pool.h"

namespace oxcart {

PlainJob::~PlainJob() {
  if (request_->answered()) return;
  reject({rpc::ErrorKind::kOther, "the server dropped the call without an answer", true});
}

void PlainJob::begin_trace(rpc::TimePoint queued_at) {
  if (Recorder& recorder = function_->recorder(); recorder.is_on()) {
    trace_ = {recorder, function_->name(), {}, {JobTrace::call_of(*request_, queued_at, 1)}};
  }
}

bool PlainJob::prepare(WorkerStages& stages) {
  try {
    begin_trace(request_->arrival());
    // The message goes now, so that its blocks are free again once the handler lets go of them.
    const rpc::Message message = std::move(request_->message());
    arguments_.tree = decode_arguments(message, function_->rules(), SmallArrays::kCopied);
    stage_ = stages.find(function_->options());
    if (stage_) arguments_ = stage_->uploader().start(std::move(arguments_.tree));
    run_ = {function_->meter(), start_, start_ - request_->arrival()};
    trace_.enter(Phase::kHandler);
    return true;
  } catch (...) {
    reject(current_error(false));
    return false;
  }
}

Tree PlainJob::take_arguments() {
  if (std::exchange(are_arguments_taken_, true)) throw std::bad_optional_access();
  Tree arguments = stage_ ? stage_->receive(std::move(arguments_)) : std::move(arguments_.tree);
  if (!turn_) return arguments;
  StateRows* const rows = &turn_.rows();
  return with_state(function_->sessions()->store().gather({&rows, 1}, 1, device_of(stage_)),
                    &arguments);
}

Context PlainJob::context() const {
  return {{request_->caller()}, {1}, turn_ ? turn_.rows().slots : std::vector<std::int64_t>()};
}

void PlainJob::reply(const Tree& result) {
  const rpc::TimePoint now = rpc::Clock::now();
  run_.finish(now);
  function_->pool().on_answering(this);
  trace_.enter(Phase::kReply);
  try {
    if (turn_) {
      reply_with_state(result, now);
    } else {
      Encoder encoder(function_->max_message_bytes());
      function_->reply(*request_, encoder.encode(result, request_->caller()), now);
    }
    trace_.end();
  } catch (...) {
    reject(current_error(true));
  }
}

void PlainJob::reply_with_state(const Tree& result, rpc::TimePoint now) {
  if (request_->answered()) return;
  StateStore& store = function_->sessions()->store();
  StateRows* const rows = &turn_.rows();
  std::vector<Tree> parts = unpack(result, 2, "(state, result)");
  const StateStore::Update update = store.check(std::move(parts[0]), {&rows, 1}, 1);
  Encoder encoder(function_->max_message_bytes());
  const rpc::Payload payload = encoder.encode(parts[1], request_->caller());
  turn_.before_answer(*request_, now);
  if (!function_->reply(*request_, payload, now)) return;
  try {
    store.scatter(update, {&rows, 1}, {true});
  } catch (const std::exception&) {
    turn_.spoil();
  }
}

void PlainJob::fail(const rpc::Error& error) {
  run_.finish();
  reject(error);
}

void PlainJob::reject(const rpc::Error& error) {
  run_ = {};
  function_->pool().on_answering(this);
  trace_.enter(Phase::kReply, &error);
  turn_.before_answer(*request_, rpc::Clock::now());
  function_->reject(*request_, error);
  trace_.end();
}

}  // namespace oxcart
