#include "serving/batched_call.h"

#include <utility>
#include <vector>

namespace oxcart {

bool BatchedCall::is_over(Function& function, rpc::TimePoint now) {
  const Lock lock(mutex_);
  if (started_ && !request_->wanted(now)) {
    function.reject(*request_,
                    {rpc::ErrorKind::kTimeout, "the call timed out between two batches", true});
  }
  return function.drop_if_unwanted(*request_, now);
}

bool BatchedCall::is_awaited(rpc::TimePoint now) {
  const Lock lock(mutex_);
  return !request_->answered() && request_->wanted(now);
}

void BatchedCall::mark_started() {
  const Lock lock(mutex_);
  started_ = true;
}

bool BatchedCall::fail_if_dealt_one(Function& function, const Share& share) {
  const Failure* const failure = share.failure();
  if (failure == nullptr) return false;
  fail(function, rpc::Error::remote(failure->type_name, failure->message, failure->traceback));
  return true;
}

bool BatchedCall::deliver(Function& function, const Share& share, std::int64_t offset,
                          std::int64_t rows, Encoder& encoder, rpc::TimePoint now) {
  if (fail_if_dealt_one(function, share)) return false;
  const Lock lock(mutex_);
  if (request_->answered()) return true;
  if (rows == rows_) {
    turn_.before_answer(*request_, now);
    return function.reply(*request_, encoder.encode(share.tree), now);
  }
  reply_to_part(function, share, offset, rows, encoder);
  return true;
}

bool BatchedCall::deliver_item(Function& function, const Share& share, bool is_last,
                               Encoder& encoder, rpc::TimePoint now) {
  if (fail_if_dealt_one(function, share)) return false;
  const Lock lock(mutex_);
  const rpc::Payload item = encoder.encode(share.tree);
  function.meter().count_item();
  request_->send_item(item, now);
  if (is_last) function.reply(*request_, {}, now);
  return true;
}

void BatchedCall::spoil_session() {
  const Lock lock(mutex_);
  turn_.spoil();
}

void BatchedCall::reply_to_part(Function& function, const Share& share, std::int64_t offset,
                                std::int64_t rows, Encoder& encoder) {
  // A copy, since the handler may write its next result over this one.
  Share copy{{share.tree.structure, {}}, share.dealt};
  for (const Leaf& leaf : share.tree.leaves) copy.tree.leaves.push_back(clone(leaf));
  parts_.emplace(offset, std::move(copy));
  rows_delivered_ += rows;
  if (rows_delivered_ < rows_) return;

  std::vector<Share> in_order;
  in_order.reserve(parts_.size());
  for (auto& [start, part] : parts_) in_order.push_back(std::move(part));
  const Tree whole = rejoin(in_order, rows_);
  function.reply(*request_, encoder.encode(whole), rpc::Clock::now());
}

void BatchedCall::fail(Function& function, const rpc::Error& error) {
  const Lock lock(mutex_);
  turn_.before_answer(*request_, rpc::Clock::now());
  const bool understates = started_ && !error.may_have_run();
  function.reject(*request_, understates ? rpc::Error(error.kind(), error.what(), true) : error);
}

}  // namespace oxcart
