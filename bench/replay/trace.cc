#include "bench/replay/trace.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <map>
#include <nlohmann/json.hpp>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::bench {
namespace {

using nlohmann::json;

// Does not print an array or an object, which may be nested without limit.
std::string Describe(const json& value) {
  if (value.is_structured()) return fmt::format("an {}", value.type_name());
  return value.is_string() ? "the text " + Quote(value.get<std::string>()) : value.dump();
}

absl::StatusOr<const json*> Field(const json& request, const char* name,
                                  bool (json::*is_right)() const noexcept, const char* right) {
  const auto found = request.find(name);
  if (found == request.end()) return InvalidArgument("{} is missing", name);
  if (std::invoke(is_right, *found)) return &*found;
  return InvalidArgument("{} must be {}, not {}", name, right, Describe(*found));
}

absl::StatusOr<Request> ParseRequest(const std::string& line, uint32_t block_tokens) {
  const json request = json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!request.is_object()) {
    return InvalidArgument("expected one whole JSON object in UTF-8, not {}", Quote(line));
  }
  KVD_ASSIGN_OR_RETURN(const json* time, Field(request, "timestamp", &json::is_number, "a number"));
  KVD_ASSIGN_OR_RETURN(const json* length, Field(request, "input_length", &json::is_number_unsigned,
                                                 "a whole number of tokens"));
  KVD_ASSIGN_OR_RETURN(const json* ids, Field(request, "hash_ids", &json::is_array, "an array"));

  const auto tokens = length->get<uint64_t>();
  const uint64_t blocks = tokens / block_tokens;
  if (ids->size() < blocks || ids->size() > blocks + 1) {  // The last block may be partial.
    return InvalidArgument(
        "{} hash_ids do not fit an input_length of {} in blocks of {} tokens; give the trace's "
        "block size with --block-tokens",
        ids->size(), tokens, block_tokens);
  }
  Prompt prompt;
  for (const json& id : *ids) {
    if (!id.is_number_integer()) {
      return InvalidArgument("hash_ids must be integers of up to 64 bits, not {}", Describe(id));
    }
    if (prompt.size() < blocks) prompt.push_back(id.get<uint64_t>());
  }
  return Request{time->get<double>() / 1000, std::move(prompt)};
}

}  // namespace

absl::StatusOr<Trace> ReadTrace(std::istream& input, uint32_t block_tokens) {
  std::multimap<double, Prompt> by_time;  // Keeps the order of the lines among equals.
  size_t number = 0;
  for (std::string text; std::getline(input, text);) {
    // A lone carriage return ends a line too.
    for (absl::string_view line : absl::StrSplit(absl::StripSuffix(text, "\r"), '\r')) {
      ++number;
      line = absl::StripAsciiWhitespace(absl::StripPrefix(line, "\xEF\xBB\xBF"));
      if (line.empty()) continue;
      absl::StatusOr<Request> request = ParseRequest(std::string(line), block_tokens);
      if (!request.ok()) return Within(fmt::format("line {}", number), request.status());
      by_time.emplace(request->seconds, std::move(request->prompt));
    }
  }
  if (input.bad()) return SystemError("cannot read it");

  Trace trace;
  for (auto& [time, prompt] : by_time)
    trace.push_back({time - by_time.begin()->first, std::move(prompt)});
  if (CountBlocks(trace) > 0) return trace;
  return InvalidArgument("it has no request with a whole block of {} tokens", block_tokens);
}

uint64_t CountBlocks(const Trace& trace) {
  uint64_t blocks = 0;
  for (const auto& [seconds, prompt] : trace) blocks += prompt.size();
  return blocks;
}

uint64_t CountDistinctBlocks(const Trace& trace) {
  absl::flat_hash_set<uint64_t> ids;
  for (const auto& [seconds, prompt] : trace) ids.insert(prompt.begin(), prompt.end());
  return ids.size();
}

}  // namespace kvdepot::bench
