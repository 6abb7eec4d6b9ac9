#include "accumulator/round.h"

#include <utility>
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

Tree fold_attachments(const Tree& left, const Tree& right) {
  auto total = from_tree<Attachment>(left);
  const auto next = from_tree<Attachment>(right);
  for (const auto& [name, rows] : next.sparse) {
    at::Tensor& sum = total.sparse[name];
    sum = sum.defined() ? sum.add(rows).coalesce() : rows;
  }
  total.buffers.add(next.buffers);
  total.metrics = total.metrics.merged(next.metrics);
  return to_tree(total);
}

}  // namespace

Round::Round(EpochHandle& epoch, const std::string& key, const Tree& dense, const Contribution& own,
             TensorsByName buffers, std::int64_t least)
    : buffers_(std::move(buffers)),
      least_(epoch.is_extended() ? least : 1),
      reduction_(Reduction::of(key, dense, ReduceOp::kSum)),
      future_(reduction_->promise) {
  if (epoch.is_extended()) {
    const BufferMeans means = BufferMeans::of(buffers_, own.gradients.samples());
    reduction_->input = capture(to_tree(Attachment{own.gradients.sparse(), means, own.metrics}));
    reduction_->fold = fold_attachments;
    reduction_->is_wanted = [least](const Tree& outline) {
      return GradientSum::samples_in(outline) >= least;
    };
  } else {
    reduction_->input = to_tree(Attachment{.metrics = own.metrics});
  }
  reduction_->deadline = rpc::after(rpc::Clock::now(), epoch.peer_context().options.timeout);
  epoch.reduce(reduction_);
}

std::optional<Round::Total> Round::total() const {
  Tree gradients = future_.result();
  if (GradientSum::samples_in(gradients) < least_) return std::nullopt;
  return Total{std::move(gradients), from_tree<Attachment>(reduction_->input)};
}

}  // namespace oxcart
