#include "runtime/recipe.h"

#include <cstring>
#include <map>
#include <set>
#include <unordered_map>

#include "graph/arguments.h"
#include "graph/tape.h"
#include "runtime/evaluator.h"

namespace lazulite {
namespace {

constexpr int64_t kLarge = 4096;

// A widening cast fuses into each of its readers; merged, it would keep a wide copy alive. Small
// weights count too, since a product adds in another order when it widens them itself.
bool is_cheaper_to_repeat(const TapeEntry& entry) {
  const Array& result = entry.outputs[0];
  if (entry.op != Op::Cast) return false;
  const Dtype from = entry.inputs[0].dtype();
  const bool may_be_weights = from == Dtype::BFloat16 && result.shape().size() == 2;
  return (result.size() >= kLarge || may_be_weights) && size_of(result.dtype()) > size_of(from);
}

// The nodes of a constant that is cheaper to make on each call than to keep: a widening cast, or a
// large array of one value, which can then be donated.
std::vector<TapeEntry> nodes_not_to_fold(const Array& constant) {
  std::optional<TapeEntry> last = producer_of(constant);
  if (!last) return {};
  last->outputs = {constant};
  if (is_cheaper_to_repeat(*last)) return {*last};
  if (last->op != Op::Copy || constant.size() < kLarge) return {};
  std::optional<TapeEntry> broadcast = producer_of(last->inputs[0]);
  if (!broadcast || broadcast->op != Op::Broadcast) return {};
  broadcast->outputs = last->inputs;
  return {*broadcast, *last};
}

}  // namespace

class Recipe::Writer {
 public:
  explicit Writer(Recipe& recipe) : recipe_(recipe) {}

  void add_input(const Array& input) { numbers_.emplace(input.id(), recipe_.value_count_++); }

  void add(const TapeEntry& entry) {
    Line line{entry.op, entry.stream, entry.attributes, {}, 0};
    size_t hash = static_cast<size_t>(entry.op);
    for (const Array& input : entry.inputs) {
      line.operands.push_back(number_of(input));
      hash = hash * 1000003 + line.operands.back();
    }
    const Line* twin = is_cheaper_to_repeat(entry) ? nullptr : find_twin(line, hash);
    line.first_result = twin ? twin->first_result : recipe_.value_count_;
    for (size_t i = 0; i < entry.outputs.size(); ++i) {
      numbers_[entry.outputs[i].id()] = line.first_result + i;
    }
    if (twin) return;
    recipe_.value_count_ += entry.outputs.size();
    lines_by_hash_.emplace(hash, recipe_.lines_.size());
    recipe_.lines_.push_back(std::move(line));
  }

  size_t number_of(const Array& array) {
    if (!numbers_.contains(array.id())) {
      for (const TapeEntry& entry : nodes_not_to_fold(array)) add(entry);
    }
    const auto [known, is_new] = numbers_.try_emplace(array.id());
    if (is_new) known->second = add_constant(array);
    return known->second;
  }

  // Results that merging made one still get memory of their own, since an export may write to it.
  void add_outputs(const Arrays& outputs) {
    std::unordered_map<size_t, std::set<uint64_t>> ids_by_number;
    for (const Array& output : outputs) ids_by_number[number_of(output)].insert(output.id());
    for (const Array& output : outputs) {
      size_t number = number_of(output);
      if (ids_by_number[number].size() > 1) {
        recipe_.lines_.push_back({Op::Copy, current_stream(), {}, {number}, recipe_.value_count_});
        number = recipe_.value_count_++;
      }
      recipe_.outputs_.push_back(number);
    }
  }

 private:
  const Line* find_twin(const Line& line, size_t hash) const {
    const auto [first, last] = lines_by_hash_.equal_range(hash);
    for (auto candidate = first; candidate != last; ++candidate) {
      const Line& other = recipe_.lines_[candidate->second];
      if (other.op == line.op && other.stream == line.stream && other.operands == line.operands &&
          (!line.attributes || line.attributes->equals(*other.attributes))) {
        return &other;
      }
    }
    return nullptr;
  }

  // Each Python number is an array of its own, so equal scalars are merged by their bits.
  size_t add_constant(const Array& constant) {
    const Value& value = *constant.value();
    if (constant.rank() == 0 && value.is_ready() && !value.is_traced() && !value.is_tracked) {
      uint64_t bits = 0;
      std::memcpy(&bits, evaluated(constant).data, size_of(constant.dtype()));
      const auto [known, is_new] =
          scalars_.try_emplace({constant.dtype(), bits}, recipe_.value_count_);
      if (!is_new) return known->second;
    }
    recipe_.constants_.push_back(constant);
    recipe_.constant_numbers_.push_back(recipe_.value_count_);
    return recipe_.value_count_++;
  }

  Recipe& recipe_;
  std::unordered_map<uint64_t, size_t> numbers_;
  std::unordered_multimap<size_t, size_t> lines_by_hash_;
  std::map<std::pair<Dtype, uint64_t>, size_t> scalars_;
};

Recipe::Recipe(const Arrays& inputs, const Arrays& outputs) {
  Writer writer(*this);
  for (const Array& input : inputs) writer.add_input(input);
  for (const TapeEntry& entry : record_tape(outputs, inputs)) writer.add(entry);
  writer.add_outputs(outputs);
}

Arrays Recipe::returned_constants() const {
  std::vector<bool> is_returned(value_count_);
  for (size_t number : outputs_) is_returned[number] = true;
  for (auto line = lines_.rbegin(); line != lines_.rend(); ++line) {
    if (primitive(line->op).kind != Primitive::View && line->op != Op::Contiguous) continue;
    const size_t results = line->op == Op::Custom ? line->attributes->as<args::Custom>().count : 1;
    for (size_t i = 0; i < results; ++i) {
      if (is_returned[line->first_result + i]) is_returned[line->operands[i]] = true;
    }
  }
  Arrays returned;
  for (size_t i = 0; i < constants_.size(); ++i) {
    if (is_returned[constant_numbers_[i]]) returned.push_back(constants_[i]);
  }
  return returned;
}

Arrays Recipe::instantiate(const Arrays& inputs, bool for_transforms) const {
  std::vector<Array> values(value_count_);
  std::ranges::copy(inputs, values.begin());
  for (size_t i = 0; i < constants_.size(); ++i) values[constant_numbers_[i]] = constants_[i];
  const auto look_up = [&](const Numbers& numbers) {
    Arrays arrays;
    for (size_t number : numbers) arrays.push_back(values[number]);
    return arrays;
  };

  for (const Line& line : lines_) {
    Arrays arrays = look_up(line.operands);
    if (!for_transforms && line.op == Op::Custom) {
      arrays.resize(line.attributes->as<args::Custom>().count);
    } else if (for_transforms || (line.op != Op::Identity && line.op != Op::StopGradient)) {
      const StreamScope scope(line.stream);
      arrays = apply_multiple(line.op, std::move(arrays), line.attributes);
    }
    std::ranges::move(arrays, values.begin() + line.first_result);
  }
  return look_up(outputs_);
}

}  // namespace lazulite
