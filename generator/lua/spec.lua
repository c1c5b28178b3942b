-- Runs a spec in a sandbox, and expands its `attention` blocks into variants.
local targets = require "generator/lua/targets"
local util = require "generator/lua/util"
local variant = require "generator/lua/variant"

local spec = {}

local MAX_COMBINATIONS = 10000

-- A reader turns one value of a field into fields of a variant, or returns nil and what is wrong.
local function one_of(field, known)
  return function(value)
    if not util.contains(known, value) then
      return nil, util.unknown(field, type(value) == "table" and "{...}" or value, known)
    end
    return { [field] = value }
  end
end

local function count(field, shown)
  return function(value)
    local number = type(value) == "number" and math.tointeger(value)
    if not number or number < 1 or number > 65536 then
      local spelt = type(value) == "number" and tostring(value) or "a " .. type(value)
      return nil, ("%s is %s; it must be a whole number from 1 to 65536"):format(shown or field, spelt)
    end
    return { [field] = number }
  end
end

local function read_target(name)
  local target, refusal = targets.find(type(name) == "table" and "{...}" or name)
  return target and { target = target }, refusal
end

local FIELDS = {
  { name = "target", read = read_target, required = true },
  { name = "pass", read = one_of("pass", { "forward", "backward", "decode" }), default = "forward" },
  {
    name = "dtype",
    read = one_of("dtype", { "fp16", "bf16", "e4m3", "e5m2", "mxfp8", "nvfp4", "int8" }),
    required = true,
  },
  { name = "head_dim", read = count "head_dim", required = true },
  { name = "v_head_dim", read = count "v_head_dim" },
  { name = "mask", read = one_of("mask", { "none", "causal", "window", "custom" }), default = "none" },
  {
    name = "tile",
    parts = { { name = "q", read = count("tile_q", "tile.q") }, { name = "kv", read = count("tile_kv", "tile.kv") } },
  },
  { name = "stages", read = count "stages" },
  { name = "warps", read = count "warps" },
  { name = "family", read = one_of("family", { "wgmma", "warp", "fma" }) },
  { name = "loader", read = one_of("loader", variant.LOADERS) },
  { name = "softmax", read = one_of("softmax", { "lazy", "classic" }) },
}

-- One `attention` block: its place in the file, for messages.
local Block = {}
Block.__index = Block

-- "file:line", at the field where the block spells it out, and else at the block.
function Block:place(field)
  if type(field) == "string" and field:match "^[%w_]+$" then
    for number = self.line, #self.lines do
      local code = self.lines[number]:gsub("%-%-.*", "")
      if number > self.line and code:find "%f[%w_]attention%f[^%w_]" then
        break
      elseif code:find("%f[%w_]" .. field .. "%s*=") then
        return ("%s:%d"):format(self.file, number)
      end
    end
  end
  return ("%s:%d"):format(self.file, self.line)
end

function Block:fail(field, message)
  error(("%s: %s"):format(self:place(field), message), 0)
end

function Block:product(combinations, choices)
  if #combinations * #choices > MAX_COMBINATIONS then
    self:fail(nil, ("this block has more than %d combinations"):format(MAX_COMBINATIONS))
  end
  local product = {}
  for _, combination in ipairs(combinations) do
    for _, choice in ipairs(choices) do
      product[#product + 1] = util.merge(combination, choice)
    end
  end
  return product
end

-- A list means each of its items.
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
  end
  return choices
end

-- Every combination of the given values.
function Block:combinations(fields, values, what)
  local names = {}
  for i, field in ipairs(fields) do
    names[i] = field.name
  end
  for key in util.sorted_pairs(values) do
    if not util.contains(names, key) then
      self:fail(key, util.unknown(what, key, names))
    end
  end
  local combinations = { {} }
  for _, field in ipairs(fields) do
    local value = values[field.name]
    if value ~= nil or field.default then
      combinations = self:product(combinations, self:choices(field, value == nil and field.default or value))
    elseif field.required then
      self:fail(nil, ("the field '%s' is required"):format(field.name))
    end
  end
  return combinations
end

local function split_tuning(combination)
  local tuning = {}
  for _, field in ipairs { "tile_q", "tile_kv", "stages", "warps", "family", "loader", "softmax" } do
    tuning[field], combination[field] = combination[field], nil
  end
  return combination, tuning
end

local function sandbox(attention)
  local math_without_random = util.merge(math)
  math_without_random.random, math_without_random.randomseed = nil, nil
  local globals = {
    attention = attention,
    assert = assert,
    error = error,
    ipairs = ipairs,
    pairs = util.sorted_pairs,
    select = select,
    tonumber = tonumber,
    tostring = tostring,
    type = type,
    math = math_without_random,
    string = util.merge(string),
    table = util.merge(table),
  }
  -- Reading an undefined name would give nil, and silently drop a field such as `mask = causal`.
  return setmetatable({}, {
    __index = function(_, name)
      return globals[name] or error(("'%s' is not defined; text needs quotes"):format(name), 2)
    end,
  })
end

-- Returns the spec's variants, and a line for each combination that was skipped. `target` replaces the spec's.
function spec.expand(text, file, target)
  local lines, variants, skipped, seen, total = {}, {}, {}, {}, 0
  text = text:gsub("^\239\187\191", "")
  for line in (text .. "\n"):gmatch "(.-)\n" do
    lines[#lines + 1] = line
  end

  local function keep(list, key, item)
    if not seen[key] then
      seen[key], list[#list + 1] = true, item
    end
  end

  local function attention(values)
    local block = setmetatable({ file = file, lines = lines, line = math.max(host.line_of_call(), 1) }, Block)
    if type(values) ~= "table" then
      block:fail(nil, "attention takes a table of fields")
    end
    local combinations = block:combinations(FIELDS, util.merge(values, { target = target }), "field")
    total = total + #combinations
    if total > MAX_COMBINATIONS then
      block:fail(nil, ("this spec has more than %d combinations"):format(MAX_COMBINATIONS))
    end
    for _, combination in ipairs(combinations) do
      local found, refusal, name = variant.resolve(split_tuning(combination))
      for _, v in ipairs(found or {}) do
        keep(variants, v.name, v)
      end
      if not found then
        local line = ("%s: %s: %s"):format(block:place(refusal:match "^[%w_]+"), name, refusal)
        keep(skipped, line, line)
      end
    end
  end

  -- Lua shortens a long file name in its messages, so the chunk has a short one that is replaced afterwards.
  local chunk, failure = load(text, "=<spec>", "t", sandbox(attention))
  if chunk then
    local finished, raised = pcall(chunk)
    failure = not finished and tostring(raised)
  end
  if failure then
    local place = failure:match "^<spec>(.*)" or failure:sub(1, #file) == file and failure:sub(#file + 1)
    error(file .. (place or ": " .. failure), 0)
  end
  if total == 0 then
    error(("%s: the spec has no attention { ... } block"):format(file), 0)
  end
  return variants, skipped
end

return spec
