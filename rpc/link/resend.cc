#include "link/resend.h"

#include <fmt/format.h>

#include <new>
#include <utility>

#include "link/directory.h"
#include "os/memory.h"

namespace oxcart::rpc {

Resend::Resend(std::weak_ptr<Directory> directory, std::string_view to,
               const Destination::Submission& submission, std::uint32_t retries)
    : directory_(std::move(directory)),
      to_(to),
      function_(submission.terms.function),
      terms_(submission.terms),
      deadline_(terms_.mode == CallMode::kStream ? kNever : terms_.deadline),
      retries_(retries),
      payload_(submission.payload) {
  const bool may_be_changed = retries > 0 && !payload_->gifts.empty();  // By a handler that ran.
  if (submission.blocks == Blocks::kCopied || may_be_changed) copy_payload();
}

// Blocks in shared memory would not do, since a handler may have changed them.
void Resend::copy_payload() {
  if (payload_ == &copy_) return;
  schema_and_body_.reserve(payload_->schema.size() + payload_->body.size());
  const std::string_view kept = schema_and_body_.append(payload_->schema).append(payload_->body);
  for (const std::string_view bytes : payload_->blocks) {
    const char* const data = block_owners_.emplace_back(copy_to_block(bytes).data).get();
    blocks_.emplace_back(data, bytes.size());
  }
  const std::size_t split = payload_->schema.size();
  copy_ = {kept.substr(0, split), kept.substr(split), blocks_, nullptr, block_owners_};
  payload_ = &copy_;
}

bool Resend::send_again(const std::shared_ptr<CallState>& call, const Error& error,
                        const Destination& from) {
  using enum ErrorKind;
  const bool is_refusal = error.kind() == kOverloaded && !error.may_have_run();
  if (!is_refusal && error.kind() != kPeerLost && error.kind() != kMoved) return false;
  if (error.may_have_run() && retries_ == 0) return false;
  const std::shared_ptr<Directory> directory = directory_.lock();
  OutgoingCalls::Unsent unsent{call, function_, terms_};
  unsent.terms.deadline = deadline_;
  if (!directory || Clock::now() >= unsent.terms.deadline) return false;
  try {
    copy_payload();
    unsent.message = prepare_message(copy_, nullptr, Blocks::kCopied);
  } catch (const std::bad_alloc&) {
    return false;
  }

  // The next attempt may end on another thread before `reroute` returns, so this is all done first.
  if (error.may_have_run()) --retries_;
  const std::optional<Error> before = earlier_;
  if (!is_refusal && (error.may_have_run() || !before || !before->may_have_run())) earlier_ = error;
  if (is_refusal) refused_by_.push_back(&from);
  const std::vector<const Destination*> avoided = is_refusal ? refused_by_ : std::vector{&from};
  if (directory->reroute(to_, unsent, avoided, /*may_wait=*/!is_refusal)) return true;
  earlier_ = before;
  return false;
}

Error Resend::conclude(const Error& error) const {
  using enum ErrorKind;
  ErrorKind kind = error.kind();
  if (kind == kMoved) kind = Clock::now() >= deadline_.load() ? kTimeout : kCancelled;
  if (kind == kRemote) return error;
  if (!earlier_) return {kind, error.what(), error.may_have_run()};
  return {kind, fmt::format("{}. Before that, {}", error.what(), earlier_->what()),
          error.may_have_run() || earlier_->may_have_run()};
}

}  // namespace oxcart::rpc
