#include "oxcart/replay.h"

#include <limits>
#include <utility>

#include "oxcart/batching/staging.h"
#include "replay/replay_file.h"
#include "replay/replay_table.h"

namespace oxcart {

Replay::Replay(const ReplayOptions& options)
    : Replay(std::make_shared<ReplayTable>(options), options.device) {}

Replay::Replay(std::shared_ptr<ReplayTable> table, ArrayDevice device)
    : table_(std::move(table)),
      uploader_(device.is_cpu() ? nullptr : std::make_shared<Uploader>(device)),
      buffers_(uploader_ ? std::shared_ptr<BufferPool>(uploader_, &uploader_->buffers())
                         : std::make_shared<BufferPool>()) {}

Replay Replay::load(const std::string& path, ArrayDevice device, Interrupt interrupt) {
  return {ReplayFile::load(path, interrupt), device};
}

void Replay::save(const std::string& path, Interrupt interrupt) const {
  ReplayFile::save(*table_, path, interrupt);
}

void Replay::add(const Tree& rows, const Tree& priority, Deadline deadline) {
  check_leaves(rows);
  check_leaves(priority);
  const ReplayTable::Insertion insertion = table_->check_add({rows}, {priority});
  while (!table_->try_add(insertion)) table_->wait(ReplayTable::kAdd, deadline);
}

Sample<> Replay::sample_tree(std::int64_t n, double beta, Deadline deadline) {
  ReplayTable::check_sample(n, beta);
  const auto allocate = [this](ArrayKind kind, const DType& dtype, ShapeView sizes) {
    return buffers_->allocate(kind, dtype, sizes);
  };
  constexpr auto kAnySize = std::numeric_limits<std::uint64_t>::max();
  std::optional<Sample<>> sample = table_->try_sample(n, beta, allocate, kAnySize);
  while (!sample) {
    table_->wait(ReplayTable::kSample, deadline);
    sample = table_->try_sample(n, beta, allocate, kAnySize);
  }
  if (uploader_) {
    const Tree both = to_tree(std::tie(sample->data, sample->weights));
    std::tie(sample->data, sample->weights) =
        from_tree<std::pair<Tree, Array>>(uploader_->receive(uploader_->start(both)));
    sample->ids.kind = ArrayKind::kTensor;
  }
  return std::move(*sample);
}

std::int64_t Replay::update(const Tree& ids, const Tree& priorities) {
  check_leaves(ids);
  check_leaves(priorities);
  return table_->update({ids}, {priorities});
}

ReplayStats Replay::stats() const { return table_->stats(); }

}  // namespace oxcart
