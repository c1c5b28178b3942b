-- Runs a spec in a sandbox, and expands its `attention` blocks into variants.
local equality = require "generator/lua/equality"
local features = require "templates/features"
local formats = require "generator/lua/formats"
local passes = require "templates/passes"
local problem = require "generator/lua/problem"
local sandbox = require "generator/lua/sandbox"
local targets = require "generator/lua/targets"
local trace = require "generator/lua/trace"
local util = require "generator/lua/util"
local variant = require "generator/lua/variant"

local spec = {}

local MAX_COMBINATIONS = 5000

-- A reader turns one value of a field into fields of a variant, or returns nil and what is wrong.
local function one_of(field, known)
  return function(value)
    local name, refusal = util.find_name(field, value, known)
    return name and { [field] = name }, refusal
  end
end

local function count(field, shown)
  return function(value)
    local number, refusal = util.count(shown or field, value, 65536)
    return number and { [field] = number }, refusal
  end
end

local function of_type(field, wanted, described)
  return function(value)
    if type(value) ~= wanted then
      return nil, ("%s is a %s; it must be %s"):format(field, type(value), described or "a " .. wanted)
    end
    return { [field] = value }
  end
end

-- Keeps a target's name as text. The target is looked up after the spec has run, since `native` starts the driver.
local function read_target(name)
  return { target = type(name) == "table" and "{...}" or tostring(name) }
end

local read_mask_name = one_of("mask", problem.MASKS)

local function read_mask(value)
  if type(value) == "function" then
    return { mask = "none", mask_function = value }
  end
  return read_mask_name(value)
end

local function always()
  return true
end

-- A helper pass has no dtype or head size.
local function needs_kind(combination)
  return not passes.by_name[combination.pass].is_helper
end

local FIELDS = {
  { name = "target", read = read_target, required = always },
  { name = "pass", read = one_of("pass", passes.NAMES), default = "forward" },
  { name = "dtype", read = one_of("dtype", formats.NAMES), required = needs_kind },
  { name = "out_dtype", read = one_of("out_dtype", { "fp16", "bf16", "fp32" }) },
  { name = "head_dim", read = count "head_dim", required = needs_kind },
  { name = "v_head_dim", read = count "v_head_dim" },
  { name = "mask", read = read_mask, default = "none" },
  { name = "within", read = one_of("within", problem.MASKS) },
  { name = "score", read = of_type("score", "function") },
  { name = "name", read = of_type("name", "string") },
  {
    name = "tile",
    parts = { { name = "q", read = count("tile_q", "tile.q") }, { name = "kv", read = count("tile_kv", "tile.kv") } },
  },
  { name = "stages", read = count "stages" },
  { name = "warps", read = count "warps" },
  { name = "family", read = one_of("family", passes.FAMILY_NAMES) },
  { name = "loader", read = one_of("loader", variant.LOADERS) },
  { name = "softmax", read = one_of("softmax", variant.SOFTMAXES) },
  { name = "dq", read = one_of("dq", variant.DQS) },
}
for _, option in ipairs(formats.OPTIONS) do
  FIELDS[#FIELDS + 1] = { name = option, read = one_of(option, formats.NAMES) }
end
for _, feature in ipairs(features.SWITCHES) do
  FIELDS[#FIELDS + 1] = { name = feature, read = of_type(feature, "boolean", "true or false") }
end

-- A Block is one `attention` block of the spec, with its line number.
local Block = {}
Block.__index = Block

-- Raises an error. The spec may catch it, so the first one is also kept, and raised again when the spec ends.
function Block:fail(field, message)
  self.failures[1] = self.failures[1] or { block = self, field = field, message = message }
  error(message, 0)
end

function Block:check_count(combinations)
  if combinations > MAX_COMBINATIONS then
    self:fail(nil, ("this spec has more than %d combinations"):format(MAX_COMBINATIONS))
  end
end

function Block:product(combinations, choices)
  self:check_count(#combinations * #choices)
  local product = {}
  for _, combination in ipairs(combinations) do
    for _, choice in ipairs(choices) do
      product[#product + 1] = util.merge(combination, choice)
    end
  end
  return product
end

-- Returns a field's values as a list: the items of a list, or else the single value.
function Block:items(field, value)
  if type(value) ~= "table" or field.parts and value[1] == nil then
    return { value }
  elseif #value == 0 or #util.sorted_keys(value) ~= #value then
    self:fail(field.name, ("%s must be a value or a list of values, with no gaps"):format(field.name))
  end
  return value
end

function Block:choices(field, value)
  local choices = {}
  for _, item in ipairs(self:items(field, value)) do
    if not field.parts then
      local choice, refusal = field.read(item)
      choices[#choices + 1] = choice or self:fail(field.name, refusal)
    elseif type(item) == "table" then
      local parts = self:combinations(field.parts, item, field.name .. " field")
      table.move(parts, 1, #parts, #choices + 1, choices)
    else
      self:fail(field.name, ("%s must be a table such as { q = 128, kv = 64 }, or a list of them"):format(field.name))
    end
    self:check_count(#choices)
  end
  return choices
end

-- Returns every combination of the given values; `replacements` override them.
function Block:combinations(fields, values, what, replacements)
  local names = {}
  for i, field in ipairs(fields) do
    names[i] = field.name
  end
  local given, refusal, key = util.known_fields(what, values, names)
  given = util.merge(given or self:fail(key, refusal), replacements)
  local combinations = { {} }
  for _, field in ipairs(fields) do
    local value = given[field.name]
    if value ~= nil or field.default then
      combinations = self:product(combinations, self:choices(field, value == nil and field.default or value))
    else
      for _, combination in ipairs(field.required and combinations or {}) do
        if field.required(combination) then
          self:fail(nil, ("the field '%s' is required"):format(field.name))
        end
      end
    end
  end
  return combinations
end

-- Replaces the functions of the block's combinations with the text of their graph.
function Block:trace_functions(pool)
  local traced = {}
  for _, each in ipairs(self.each) do
    local given = { mask = each.mask_function, score = each.score, name = each.name }
    if each.within and not given.mask then
      self:fail("within", "within needs a mask that is a function")
    elseif given.name and not (given.mask or given.score) then
      self:fail("name", "name needs a mask or a score that is a function")
    elseif given.mask or given.score then
      local key = ("%p %p %s"):format(given.mask, given.score, given.name)
      local text, refusal, field = traced[key], nil, nil
      if not text then
        text, refusal, field = trace.functions(given, pool)
      end
      traced[key] = text or self:fail(field, refusal)
      each.graph_text, each.mask = text, each.within or each.mask
    end
    each.mask_function, each.score, each.name, each.within = nil, nil, nil, nil
  end
end

local function split_tuning(combination)
  local tuning = {}
  for _, field in ipairs(variant.TUNING_FIELDS) do
    tuning[field], combination[field] = combination[field], nil
  end
  return combination, tuning
end

function Block:has_functions()
  for _, each in ipairs(self.each) do
    if each.mask_function or each.score or each.name or each.within then
      return true
    end
  end
  return false
end

-- Runs the spec, and returns its blocks with their combinations. A spec that turns out to have functions runs again,
-- rewritten for tracing, and with the `pool` of numbers that samples are drawn from.
local function read_blocks(text, file, place, replacements, pool)
  local blocks, failures, total, must_trace = {}, {}, 0, false
  local function attention(values)
    local block = setmetatable({ line = math.max(host.line_of_call(), 1), failures = failures }, Block)
    if type(values) ~= "table" then
      block:fail(nil, "attention takes a table of fields")
    end
    block.each = block:combinations(FIELDS, values, "field", replacements)
    total = total + #block.each
    block:check_count(total)
    if block:has_functions() and pool then
      block:trace_functions(pool)
    elseif block:has_functions() then
      must_trace = true
    end
    blocks[#blocks + 1] = block
  end

  local finished, raised = pcall(sandbox.run, text, file, util.merge(trace.LIBRARY, { attention = attention }))
  if failures[1] then
    error(("%s: %s"):format(place(failures[1].block.line, failures[1].field), failures[1].message), 0)
  elseif not finished then
    error(raised, 0)
  elseif total == 0 then
    error(("%s: the spec has no attention { ... } block"):format(file), 0)
  end
  return must_trace and read_blocks(equality.rewrite(text), file, place, replacements, trace.pool_of(text)) or blocks
end

-- Adds the spec's variants to a set, and returns a line for each combination that was skipped. `target` is a record
-- that replaces the spec's.
function spec.expand(text, file, target, set)
  local place = sandbox.places(text, file, "attention")
  local skipped, seen, found = {}, {}, {}
  local function find_target(spelling, block)
    local refusal
    if not found[spelling] then
      found[spelling], refusal = targets.find(spelling)
    end
    return found[spelling] or error(("%s: %s"):format(place(block.line, "target"), refusal), 0)
  end

  for _, block in ipairs(read_blocks(text, file, place, { target = target and target.name })) do
    for _, combination in ipairs(block.each) do
      combination.target = target or find_target(combination.target, block)
      local refusal, name = set:add_problem(split_tuning(combination))
      local line = refusal and ("%s: %s: %s"):format(place(block.line, refusal:match "^[%w_]+"), name, refusal)
      if line and not seen[line] then
        seen[line], skipped[#skipped + 1] = true, line
      end
      for _, companion in ipairs((refusal or set.searches) and {} or problem.companions(combination)) do
        set:add_problem(companion, {})
      end
    end
  end
  return skipped
end

return spec
