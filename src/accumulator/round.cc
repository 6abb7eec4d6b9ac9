#include "accumulator/round.h"

#include <map>
#include <utility>

namespace oxcart {
namespace {

// An `Attachment` as it travels. Each tree is one COO tensor.
struct TravellingAttachment {
  std::map<std::string, Tree> sparse{};
  BufferMeans buffers{};
  MetricMeans metrics{};
  OXCART_FIELDS(sparse, buffers, metrics)
};

Tree pack(Attachment attachment) {
  TravellingAttachment packed{{}, std::move(attachment.buffers), std::move(attachment.metrics)};
  for (auto& [name, sum] : attachment.sparse) packed.sparse.emplace(name, Tree{{}, {sum}});
  return to_tree(packed);
}

Attachment unpack(const Tree& tree) {
  auto packed = from_tree<TravellingAttachment>(tree);
  Attachment attachment{{}, std::move(packed.buffers), std::move(packed.metrics)};
  for (const auto& [name, sum] : packed.sparse) {
    if (sum.leaves.size() != 1 || !std::holds_alternative<Composite>(sum.leaves[0])) {
      throw_malformed("a member's sparse gradient is no sparse tensor");
    }
    attachment.sparse.emplace(name, std::get<Composite>(sum.leaves[0]));
  }
  return attachment;
}

Tree fold_attachments(const Tree& left, const Tree& right) {
  Attachment total = unpack(left);
  const Attachment next = unpack(right);
  for (const auto& [name, sum] : next.sparse) add_sparse(total.sparse, name, sum);
  total.buffers.add(next.buffers);
  total.metrics = total.metrics.merged(next.metrics);
  return pack(std::move(total));
}

}  // namespace

Round::Round(EpochHandle& epoch, const std::string& key, const Tree& dense, const Contribution& own,
             ArraysByName buffers, std::int64_t least, BufferPool& pool)
    : buffers_(std::move(buffers)),
      least_(epoch.is_extended() ? least : 1),
      reduction_(Reduction::of(key, dense, ReduceOp::kSum, &pool)),
      future_(reduction_->promise) {
  if (epoch.is_extended()) {
    // Nothing in it is ever changed in place, so it needs no copy.
    reduction_->input = pack(
        {own.gradients.sparse(), BufferMeans::of(buffers_, own.gradients.samples()), own.metrics});
    reduction_->fold = fold_attachments;
    reduction_->is_wanted = [least](const Tree& outline) {
      return GradientSum::samples_in(outline) >= least;
    };
  } else {
    reduction_->input = pack({.metrics = own.metrics});
  }
  reduction_->deadline = rpc::after(rpc::Clock::now(), epoch.peer_context().options.timeout);
  epoch.reduce(reduction_);
}

std::optional<Round::Total> Round::total() const {
  Tree gradients = future_.result();
  if (GradientSum::samples_in(gradients) < least_) return std::nullopt;
  return Total{std::move(gradients), unpack(reduction_->input)};
}

}  // namespace oxcart
