#include "protocol/function_list.h"

#include <algorithm>
#include <utility>

namespace oxcart::rpc {
namespace {

// It bounds a caller's memory. Further functions count as missing, which only loses them
// preference.
constexpr std::size_t kMaxListed = 1 << 16;

// Extends the last of `changes` if it can.
void append_change(std::vector<FunctionList::Change>& changes, std::string_view function,
                   FunctionList::Entry entry) {
  if (changes.empty() || changes.back().entry != entry ||
      changes.back().names.size() + 1 + function.size() > kMaxContentBytes) {
    changes.push_back({entry});
  }
  changes.back().names.append(1, static_cast<char>(function.size())).append(function);
}

}  // namespace

FunctionList::Change FunctionList::Change::decode(const Frame& frame) {
  return {{frame.header.call, frame.header.load}, std::string(frame.message.body)};
}

FrameHeader FunctionList::Change::header() const {
  return {.kind = FrameKind::kFunctions,
          .body_bytes = names.size(),
          .call = entry.queue,
          .load = entry.min_calls};
}

std::vector<FunctionList::Change> FunctionList::add(std::span<const ListedFunction> functions) {
  const QueueId queue = functions.size() > 1 ? ++last_queue_ : kOwnQueue;
  const auto entry_of = [queue](const ListedFunction& function) {
    return Entry{queue, std::max(function.min_calls, 1U), function.workers};
  };
  std::vector<Change> changes;
  // A caller that knew the queue of only some would let their calls pass those to the rest. So the
  // first change has them all, and later ones correct the counts.
  for (const ListedFunction& function : functions) {
    append_change(changes, function.name, entry_of(functions.front()));
  }
  for (const ListedFunction& function : functions) {
    const Entry entry = entry_of(function);
    if (entry != changes.front().entry) append_change(changes, function.name, entry);
  }
  for (const Change& change : changes) apply(change);
  return changes;
}

std::vector<FunctionList::Change> FunctionList::remove(std::string_view function) {
  std::vector<Change> changes;
  append_change(changes, function, {});
  apply(changes.front());
  return changes;
}

std::vector<FunctionList::Change> FunctionList::all() const {
  std::vector<Change> changes;
  for (const auto& [function, entry] : entries_) append_change(changes, function, entry);
  if (changes.empty()) changes.emplace_back();
  return changes;
}

void FunctionList::apply(const Change& change) {
  for (RecordReader in(change.names); in.left() > 0;) {
    std::string function = in.take_text<std::uint8_t>();
    entries_.erase(function);
    if (change.entry.min_calls > 0 && entries_.size() < kMaxListed) {
      entries_.emplace(std::move(function), change.entry);
    }
  }
}

FunctionList::Entry FunctionList::find(std::string_view function) const {
  const auto found = entries_.find(function);
  return found != entries_.end() ? found->second : Entry{kUnknownQueue};
}

}  // namespace oxcart::rpc
