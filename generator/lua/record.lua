-- Reads a target record, built in or a user's. Its text reaches compilers and generated code, so every field is
-- checked. A record's `features` are the instructions that the GPU has.
local dtypes = require "specs/dtypes"
local features = require "specs/features"
local sandbox = require "generator/lua/sandbox"
local util = require "generator/lua/util"

local record = {}

-- A reader returns the field's value, or nil and what is wrong.
local function text(pattern, longest, rule)
  return function(name, value)
    if type(value) == "string" and #value <= longest and value:match(pattern) then
      return value
    end
    return nil, ("%s must be %s, at most %d characters"):format(name, rule, longest)
  end
end

local function lower_case(read)
  return function(name, value)
    return read(name, type(value) == "string" and value:lower() or value)
  end
end

local function count(most)
  return function(name, value)
    return util.count(name, value, most)
  end
end

local function list(read, length)
  return function(name, values)
    if type(values) ~= "table" or #util.sorted_keys(values) ~= #values or length and #values ~= length then
      return nil, ("%s must be a list%s"):format(name, length and (" of %d"):format(length) or "")
    end
    local items = {}
    for i, value in ipairs(values) do
      local item, refusal = read(name, value)
      if not item then
        return nil, refusal
      end
      items[i] = item
    end
    return items
  end
end

local function feature(_, value)
  return util.find_name("feature", value, features)
end

local function columns(name, value)
  if value == 512 then
    return value
  end
  return nil, ("%s must be 512, as on every GPU that has tensor memory"):format(name)
end

local prose = text("^[%w ,.;:()/+'_-]*$", 120, "letters, digits and plain punctuation")

-- `own` fields are not taken from the base.
local FIELDS = {
  name = { read = lower_case(text("^%l[%l%d_]*$", 32, "a letter and then letters, digits and '_'")), own = true },
  base = { read = prose, own = true, optional = true },
  gpus = { read = prose, own = true, optional = true },
  aliases = { read = list(prose), own = true, optional = true },
  evidence = { read = prose, own = true, optional = true },
  notice = { read = prose, own = true, optional = true },
  capability = { read = count(999) },
  architecture = { read = lower_case(text("^%l+_%d+[af]?$", 16, "like sm_90a or compute_80")), optional = true },
  features = { read = list(feature) },
  toolkits = { read = list(count(99), 2) },
  shared_bytes = { read = count(1 << 24) },
  sm_shared_bytes = { read = count(1 << 24) },
  flops_per_cycle = { read = count(1 << 24) },
  geforce_flops_per_cycle = { read = count(1 << 24), optional = true },
  exponentials_per_cycle = { read = count(1 << 16), optional = true },
  tensor_columns = { read = columns, optional = true },
  sm_count = { read = count(1 << 16) },
  l2_bytes = { read = count(1 << 40) },
}
local NAMES = util.sorted_keys(FIELDS)

-- Returns the fields that a file gives. `fail(field, message)` among them raises an error at the field's line.
function record.read(source, file)
  local values, place = sandbox.run(source, file, {}), sandbox.places(source, file)
  local function fail(field, message)
    error(("%s: %s"):format(place(1, field), message), 0)
  end
  if type(values) ~= "table" then
    fail(nil, 'a target record returns a table, as in: return { name = "my_gpu", base = "sm_80" }')
  end
  local fields, refusal, key = util.known_fields("field", values, NAMES)
  for name, value in util.sorted_pairs(fields or fail(key, refusal)) do
    fields[name], refusal = FIELDS[name].read(name, value)
    if refusal then
      fail(name, refusal)
    end
  end
  fields.fail = fail
  return fields
end

-- "sm_90a" gives "sm", 90 and "a".
local function parts_of(architecture)
  local kind, number, suffix = architecture:match "^(%l+)_(%d+)([af]?)$"
  return kind, tonumber(number), suffix
end

-- Returns whether code for an architecture runs at a compute capability. With the suffix "a" it runs only at its own; a
-- plain cubin or one with "f" also runs on later GPUs of its major version, and PTX on any later GPU.
local function runs_at(architecture, capability)
  local kind, own, suffix = parts_of(architecture)
  if suffix == "a" then
    return own == capability
  end
  return own <= capability and (kind == "compute" and suffix == "" or own // 10 == capability // 10)
end

local function check(target, fail)
  local kind = parts_of(target.architecture)
  if kind ~= "sm" and kind ~= "compute" then
    fail("architecture", "architecture must be like sm_90a or compute_80")
  elseif not runs_at(target.architecture, target.capability) then
    fail("architecture", ("code for %s does not run at capability %d"):format(target.architecture, target.capability))
  elseif target.shared_bytes > target.sm_shared_bytes then
    local message = "shared_bytes is %d; it must be at most sm_shared_bytes, which is %d"
    fail("shared_bytes", message:format(target.shared_bytes, target.sm_shared_bytes))
  elseif target.shared_bytes < 1024 then
    fail("shared_bytes", ("shared_bytes is %d; it counts bytes, as in 48 * 1024"):format(target.shared_bytes))
  elseif target.flops_per_cycle < 2 then
    fail("flops_per_cycle", "flops_per_cycle must be at least 2")
  elseif target.toolkits[1] > target.toolkits[2] then
    fail("toolkits", "toolkits must be the first version of CUDA and then the last")
  end
end

local function multiplies_narrow_dtype(name)
  for _, dtype in next, dtypes do
    if dtype.instruction == name then
      return true
    end
  end
  return false
end

-- Keeps the instructions that the architecture has, and notes those that it only emulates. It is an error for a record
-- to claim one that the architecture lacks. But an inherited instruction is silently dropped if the architecture merely
-- follows from a new capability, or if only narrow dtypes need it.
local function settle_features(target, fields)
  local _, number, suffix = parts_of(target.architecture)
  local kept, lacking = {}, {}
  target.imitates = {}
  for _, name in ipairs(target.features) do
    local rule = features.architectures and features.architectures[name] or { first = 0 }
    if number >= rule.first and number <= (rule.last or number) and (suffix ~= "" or not rule.needs_suffix) then
      kept[#kept + 1], target.imitates[name] = name, util.contains(rule.imitate or {}, number)
    elseif fields.features or fields.architecture and not multiplies_narrow_dtype(name) then
      lacking[#lacking + 1] = name
    end
  end
  if lacking[1] then
    local message = "%s lacks %s; list in `features` only what it has, or choose another architecture"
    local field = fields.features and "features" or "architecture"
    fields.fail(field, message:format(target.architecture, table.concat(lacking, ", ")))
  end
  target.features = kept
end

-- Only the suffixed architectures from sm_100 to sm_110 have tensor memory. A record that names another may not claim
-- it, and does not inherit it.
local function settle_tensor_memory(target, fields)
  local _, number, suffix = parts_of(target.architecture)
  if number >= 100 and number <= 110 and suffix ~= "" then
    return
  elseif fields.tensor_columns then
    fields.fail("tensor_columns", ("%s has no tensor memory; sm_100a, for one, has"):format(target.architecture))
  end
  target.tensor_columns = nil
end

-- Returns the whole record: the given fields, over those of the base if there is one.
function record.complete(fields, base)
  local target = { gpus = "", aliases = {}, evidence = "not verified", exponentials_per_cycle = 16 }
  for _, name in ipairs(NAMES) do
    target[name] = fields[name] or base and not FIELDS[name].own and base[name] or target[name]
    if not target[name] and not FIELDS[name].optional then
      fields.fail(nil, ("the field '%s' is required"):format(name))
    end
  end
  if not fields.architecture and not (base and (base.portable or base.capability == target.capability)) then
    target.architecture = "sm_" .. target.capability
  end
  target.portable = target.architecture:match "^compute_%d+$" ~= nil -- PTX, which the driver compiles for its GPU
  if not fields.geforce_flops_per_cycle and (fields.flops_per_cycle or not base) then
    target.geforce_flops_per_cycle = target.flops_per_cycle
  end
  check(target, fields.fail)
  settle_features(target, fields)
  settle_tensor_memory(target, fields)
  return target
end

return record
