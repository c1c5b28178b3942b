-- Traces a spec's mask and score functions to the text of a graph (runtime/graph.h).
--
-- A function is called on symbols, whose arithmetic makes nodes. Lua turns the result of a comparison into a boolean,
-- so a comparison is a "test" that returns an answer chosen here. The function runs once for each path through its
-- tests, and the tree of their results becomes selects.
--
-- Lua gives a symbol no say in `x == 0`, which equality.lua catches, nor in `list[x]` or `type(x)`. For those, the
-- function also runs on samples, once as plain numbers and once as symbols that hold those numbers, and is refused if
-- the two results differ.
local equality = require "generator/lua/equality"
local util = require "generator/lua/util"

local trace = {}

local MAX_PATHS, MAX_TESTS, MAX_NODES = 256, 48, 4096
local MAX_SAMPLES, SAMPLED_OPERATIONS = 200, 20000 -- a larger function gets fewer samples
local DTYPES = { "bool", "uint8", "int32", "int64", "fp16", "bf16", "fp32" }

-- What each operator does to plain numbers.
local PLAIN = {
  add = function(a, b) return a + b end,
  sub = function(a, b) return a - b end,
  mul = function(a, b) return a * b end,
  div = function(a, b) return a / b end,
  floor_div = function(a, b) return a // b end,
  mod = function(a, b) return a % b end,
  pow = function(a, b) return a ^ b end,
  ["and"] = function(a, b) return a & b end,
  ["or"] = function(a, b) return a | b end,
  xor = function(a, b) return a ~ b end,
  shift_left = function(a, b) return a << b end,
  shift_right = function(a, b) return a >> b end,
  lt = function(a, b) return a < b end,
  le = function(a, b) return a <= b end,
  eq = function(a, b) return a == b end,
  tanh = function(a) return 1 - 2 / (math.exp(2 * a) + 1) end,
  to_int = math.floor, floor = math.floor, min = math.min, max = math.max,
  abs = math.abs, exp = math.exp, log = math.log, sqrt = math.sqrt,
}

-- The function that is running: `answer` decides its tests while it is traced, and `draw` gives the value of an input
-- while it runs on a sample.
local run

-- A symbol is an empty table, so that a spec can neither read nor forge one. `meaning` says what each stands for: a
-- `node` while tracing, a `number` on a sample, or an `input` with the indices that it has been given so far.
local Symbol, meaning = {}, setmetatable({}, { __mode = "k" })

local function symbol(of)
  local made = setmetatable({}, Symbol)
  meaning[made] = of
  return made
end

-- Raises an error without a line number. `entry` wraps each function that a spec can call, and adds the caller's line.
local function refuse(message, ...)
  error({ refusal = message:format(...) })
end

local function entry(call)
  return function(...)
    local finished, result = pcall(call, ...)
    if not finished then
      local is_ours = type(result) == "table" and result.refusal
      error(is_ours or result, is_ours and 2 or 0)
    end
    return result
  end
end

-- Equal expressions share one node.
local function node_of(words, ...)
  local key = { words }
  for i, operand in ipairs { ... } do
    key[i + 1] = operand.serial
  end
  key = table.concat(key, " ")
  if not run.nodes[key] then
    run.node_count = run.node_count + 1
    if run.node_count > MAX_NODES then
      refuse("the function makes over %d operations", MAX_NODES)
    end
    run.nodes[key] = { words = words, serial = run.node_count, ... }
  end
  return run.nodes[key]
end

local function constant(value)
  if math.type(value) == "float" then
    return node_of("float " .. string.unpack("<I4", string.pack("<f", value)))
  elseif math.type(value) ~= "integer" then
    refuse("a number is needed here, not a %s", type(value))
  elseif value < -(1 << 31) or value >= 1 << 31 then
    refuse("%d does not fit the 32 bits of an integer in a function", value)
  end
  return node_of("int " .. value)
end

-- Returns the node of an operand, or on a sample its number.
local function operand_of(value)
  local meant = meaning[value]
  if not run then
    refuse "a tensor or a scalar has a value only inside a mask or score function"
  elseif meant and meant.input and not meant.input.is_scalar then
    refuse("the tensor '%s' needs %d indices", meant.input.name, meant.input.axes)
  elseif meant and meant.input then
    return run.draw and run.draw(meant) or node_of(("scalar %s %s"):format(meant.input.name, meant.input.dtype))
  elseif meant and meant.owner ~= run then
    refuse "this value was kept from an earlier call; a function must not change anything outside itself"
  end
  return meant and (meant.number or meant.node) or run.draw and value or constant(value)
end

local function result_of(value)
  return run.is_plain and value or symbol { owner = run, [run.draw and "number" or "node"] = value }
end

local function apply(op, a, b)
  local is_test = op == "lt" or op == "le" or op == "eq"
  if not (meaning[a] or meaning[b]) then
    return PLAIN[op](table.unpack { a, b })
  end
  local operands = { operand_of(a), b ~= nil and operand_of(b) or nil }
  if run.draw then
    local number = PLAIN[op](table.unpack(operands))
    return not is_test and result_of(number) or number
  end
  local node = node_of(op, table.unpack(operands))
  return not is_test and result_of(node) or run.answer(node)
end

local function operator(op)
  return entry(function(a, b, ...)
    if b == nil or select("#", ...) > 0 then
      refuse("%s takes two numbers", op)
    end
    return apply(op, a, b)
  end)
end

local function unary(op)
  return entry(function(a, ...)
    if a == nil or select("#", ...) > 0 then
      refuse("%s takes one number", op)
    end
    return apply(op, a)
  end)
end

for event, op in next, {
  add = "add", sub = "sub", mul = "mul", div = "div", idiv = "floor_div", mod = "mod", pow = "pow", lt = "lt",
  le = "le", band = "and", bxor = "xor", shl = "shift_left", shr = "shift_right",
} do
  Symbol["__" .. event] = operator(op)
end
Symbol.__bor = entry(function(a, b)
  if equality.is_mark(b) then
    return equality.step(a, b)
  end
  return apply("or", a, b)
end)
Symbol.__unm = entry(function(a)
  return apply("sub", 0, a)
end)
Symbol.__bnot = entry(function(a)
  return apply("xor", a, -1)
end)
Symbol.__name = "traced number"
Symbol.__len = entry(function()
  refuse "a function cannot ask for a length; pass it as a scalar"
end)
Symbol.__newindex = entry(function()
  refuse "a function cannot write to a tensor"
end)

Symbol.__index = entry(function(self, index)
  local part = util.merge(meaning[self])
  if not part.input or part.input.is_scalar then
    refuse "only a tensor can be indexed"
  end
  part[#part + 1] = operand_of(index)
  if #part < part.input.axes then
    return symbol(part)
  end
  local is_bool = part.input.dtype == "bool"
  if run.draw then
    return not is_bool and result_of(run.draw(part)) or run.draw(part) % 2 == 0
  end
  local node = node_of(("load %s %s"):format(part.input.name, part.input.dtype), table.unpack(part))
  node.input = part.input
  return not is_bool and result_of(node) or run.answer(node)
end)

local function check_name(name)
  if type(name) ~= "string" or #name > 31 or not string.find(name, "^[A-Za-z0-9_]+$") then
    refuse "a name must be text of 1 to 31 letters, digits or underscores"
  end
  return name
end

local function declare(name, dtype, known, input)
  local found, refusal = util.find_name("dtype", dtype, known)
  input.name, input.dtype = check_name(name), found or refuse("%s", refusal)
  return symbol { input = input }
end

-- These are globals of a spec. All but the first two take plain numbers too.
trace.LIBRARY = {
  tensor = entry(function(name, dtype, axes, role)
    if role ~= nil and role ~= "learned" then
      refuse 'the fourth argument of tensor can only be "learned"'
    end
    local count, refusal = util.count("the count of axes", axes, 4)
    return declare(name, dtype, DTYPES, { axes = count or refuse("%s", refusal), is_learned = role ~= nil })
  end),
  scalar = entry(function(name, dtype)
    return declare(name, dtype, { "int32", "fp32" }, { is_scalar = true })
  end),
  floor = entry(function(x)
    return apply("to_int", apply("floor", x))
  end),
  clamp = entry(function(x, least, most)
    return apply("min", apply("max", x, least), most or refuse "clamp takes a number, its least and its most")
  end),
  eq = operator "eq",
  min = operator "min",
  max = operator "max",
}

local function are_equal(a, b)
  local is_traced = meaning[a] or meaning[b]
  local has_number = type(a) == "number" or type(b) == "number"
  if is_traced and has_number and not (run and run.draw) then
    refuse "`==` and `~=` cannot compare a traced value with a number; write eq(x, 0) for x == 0"
  elseif run and is_traced and (has_number or meaning[a] and meaning[b]) then
    return apply("eq", a, b)
  end
  return a == b
end

trace.LIBRARY = util.merge(trace.LIBRARY, equality.globals(are_equal, entry))
for _, op in ipairs { "abs", "exp", "log", "tanh", "sqrt" } do
  trace.LIBRARY[op] = unary(op)
end

-- ---- Paths

local function either(test, yes, no)
  local is_true, is_false = node_of "bool 1", node_of "bool 0"
  if yes == no then
    return yes
  elseif yes == is_true then
    return no == is_false and test or node_of("or", test, no)
  elseif no == is_false then
    return node_of("and", test, yes)
  end
  return yes == is_false and no == is_true and node_of("not", test) or node_of("select", test, yes, no)
end

local function leaf_of(role, result)
  if role == "score" then
    return operand_of(result)
  elseif result ~= nil and type(result) ~= "boolean" then
    refuse("it must return true or false, not a %s", meaning[result] and "number" or type(result))
  end
  return node_of(result and "bool 1" or "bool 0")
end

-- Returns the node of a function's result, given the answers to its first tests. Later tests are answered with true,
-- and then each in turn with false.
local function explore(role, call, arguments, given)
  local tests, answers = {}, {}
  function run.answer(test)
    if answers[test] == nil then
      tests[#tests + 1] = #tests < MAX_TESTS and test
        or refuse("over %d comparisons in a row; a loop cannot end on a value that is traced", MAX_TESTS)
      answers[test] = given[test] ~= false
    end
    return answers[test]
  end
  run.paths = run.paths + 1
  if run.paths > MAX_PATHS then
    refuse("its comparisons make over %d paths; use min, max and arithmetic in place of some", MAX_PATHS)
  end
  local node = leaf_of(role, (call(table.unpack(arguments))))
  for i = #tests, 1, -1 do
    local test = tests[i]
    if given[test] ~= nil then
      break
    end
    answers[test] = false
    node = either(test, node, explore(role, call, arguments, util.merge(answers)))
    answers[test] = nil
  end
  return node
end

-- ---- Samples

-- Calls the function on one sample, as plain numbers or as symbols.
local function on_sample(call, numbers, draw, is_plain)
  run = { draw = draw, is_plain = is_plain }
  local arguments = {}
  for i, number in ipairs(numbers) do
    arguments[i] = result_of(number)
  end
  local finished, result = pcall(call, table.unpack(arguments))
  host.check_limits()
  return finished, finished and (meaning[result] and operand_of(result) or result or false)
end

-- Samples lie at small numbers and at those that the spec spells, and differ by such numbers.
local function compare_on_samples(role, call, pool, count)
  local state = 1
  local function pick(list)
    state = state * 6364136223846793005 + 1442695040888963407
    return list[(state >> 33) % #list + 1]
  end
  for _ = 1, count do
    local k, drawn = pick(pool), {}
    local q = pick { pick(pool), k + pick(pool), math.abs(k - pick(pool)) }
    local numbers = { pick(pool), pick(pool), q, k }
    local function draw(part)
      local key = part.input.name .. " " .. table.concat(part, " ")
      drawn[key] = drawn[key] or pick(pool)
      return drawn[key]
    end
    if role == "score" then
      table.insert(numbers, 1, pick(pool) * pick { 1.0, -0.5 })
    end
    local finished, plain = on_sample(call, numbers, draw, true)
    local _, traced = on_sample(call, numbers, draw, false)
    if finished and plain ~= traced and plain == plain then
      local advice = "a traced value cannot index a Lua table, so declare a tensor"
      refuse("it gives another result when traced, as at q = %d and k = %d; %s", q, k, advice)
    end
  end
end

-- Returns the numbers that samples are drawn from.
function trace.pool_of(spec_text)
  local pool, seen = { 0, 0, 0, 1, 1, 2, 3 }, {}
  for digits in string.gmatch(spec_text, "%f[%w_]%d%d?%d?%d?%d?%d?%d?%d?%d?%f[^%w_]") do
    pool[#pool + 1], seen[digits] = not seen[digits] and tonumber(digits) or nil, true
  end
  return pool
end

-- ---- Text

-- Adds a node's statement after those of its operands, and returns its number.
local function write(node, statements, numbers, learned)
  if not numbers[node] then
    local words = { node.words }
    for i, operand in ipairs(node) do
      words[i + 1] = write(operand, statements, numbers, learned)
    end
    statements[#statements + 1] = table.concat(words, " ")
    numbers[node] = #statements - 1
    if node.input and node.input.is_learned then
      learned[node.input.name] = true
    end
  end
  return numbers[node]
end

local function graph_text(given, pool, failing)
  local tracing, statements, numbers, learned, results = { nodes = {}, node_count = 0 }, {}, {}, {}, {}
  for _, role in ipairs { "mask", "score" } do
    if given[role] then
      failing.field, run, tracing.paths = role, tracing, 0
      local arguments = {}
      for letter in string.gmatch(role == "score" and "sbhqk" or "bhqk", ".") do
        arguments[#arguments + 1] = result_of(node_of(letter))
      end
      local result = explore(role, given[role], arguments, {})
      results[#results + 1] = ("%s %d"):format(role, write(result, statements, numbers, learned))
      compare_on_samples(role, given[role], pool, math.min(SAMPLED_OPERATIONS // tracing.node_count, MAX_SAMPLES))
    end
  end
  for name in util.sorted_pairs(learned) do
    results[#results + 1] = "learn " .. name
  end
  failing.field = given.name and "name" or failing.field
  results[#results + 1] = given.name and "name " .. check_name(given.name)
  return table.concat(statements, "; ") .. "; " .. table.concat(results, "; ")
end

-- `given` has a mask or a score function or both, and may have a name. Returns the text of their graph; or nil, why
-- they cannot be traced, and the field that is at fault. An error in the spec's own code is raised as it is.
function trace.functions(given, pool)
  local failing = {}
  local finished, result = host.confine(function()
    return graph_text(given, pool, failing)
  end)
  run = nil
  if not finished and not (type(result) == "table" and result.refusal) then
    error(result, 0)
  end
  local graph, refusal = nil, not finished and ("%s: %s"):format(failing.field, result.refusal)
  if finished then
    graph, refusal = host.read_graph(result)
  end
  return graph and result, refusal, not finished and failing.field or given.mask and "mask" or "score"
end

return trace
