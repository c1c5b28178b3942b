-- Writes the CUDA statements of a graph (generator/host/lua_graph.h): a function's value, a score's derivative, and a
-- mask's bounds. Only numbers and the text of this file reach the code; an input is named by its index.
local util = require "generator/lua/util"

local code = {}

local MOST_SUMMARIES = 4

-- The expression of each operator, by the type that it computes in. $1, $2 and $3 are its operands, once converted.
-- Where a float depends on the score, a `fast` form spends fewer instructions on it, and is off by a few roundings.
-- `bounds` is the expression on intervals, or true if that is the same as `int`. For booleans, `bool_bounds` wins.
-- An operator that returns one of two operands has `takes_first`, the test that picks the first one's derivative.
-- `slopes` gives the derivative's term for each operand, where $d is that operand's derivative and $x the result.
local OPERATORS = {
  add = { bool = "$1 | $2", int = "add($1, $2)", float = "$1 + $2", bool_bounds = "most($1, $2)", bounds = true,
          slopes = { "$d", "$d" } },
  sub = { int = "sub($1, $2)", float = "$1 - $2", bounds = true, slopes = { "$d", "-$d" } },
  mul = { bool = "$1 & $2", int = "mul($1, $2)", float = "multiply_rounded($1, $2)", fast = "$1 * $2",
          bool_bounds = "least($1, $2)", bounds = true, slopes = { "$2 * $d", "$1 * $d" } },
  div = { float = "$1 / $2", fast = "$1 * fast_reciprocal($2)",
          slopes = { "fast_reciprocal($2) * $d", "chained(-$x * fast_reciprocal($2), $d)" } },
  floor_div = { int = "floor_div($1, $2)", float = "floorf($1 / $2)", bounds = true },
  mod = { int = "mod($1, $2)", float = "$1 - multiply_rounded(floorf($1 / $2), $2)", bounds = true,
          slopes = { "$d", "-floorf($1 / $2) * $d" } },
  pow = { float = "powf($1, $2)", slopes = { "chained($2 * powf($1, $2 - 1.f), $d)", "chained($x * logf($1), $d)" } },
  min = { bool = "$1 & $2", int = "least($1, $2)", float = "least($1, $2)", bounds = true, takes_first = "$1 < $2" },
  max = { bool = "$1 | $2", int = "most($1, $2)", float = "most($1, $2)", bounds = true, takes_first = "$1 > $2" },
  abs = { int = "magnitude($1)", float = "fabsf($1)", bounds = true,
          slopes = { "($1 > 0.f ? $d : $1 < 0.f ? -$d : 0.f)" } },
  floor = { int = "$1", float = "floorf($1)", bounds = true },
  ["and"] = { bool = "$1 & $2", int = "$1 & $2", bool_bounds = "least($1, $2)" },
  ["or"] = { bool = "$1 | $2", int = "$1 | $2", bool_bounds = "most($1, $2)" },
  xor = { bool = "$1 != $2", int = "$1 ^ $2" },
  ["not"] = { bool = "!$1", int = "~$1", bool_bounds = "negated($1)", bounds = "sub(-1, $1)" },
  shift_left = { int = "shift_left($1, $2)" },
  shift_right = { int = "shift_right($1, $2)", bounds = true },
  lt = { int = "is_less($1, $2)", float = "$1 < $2", bounds = true },
  le = { int = "is_at_most($1, $2)", float = "$1 <= $2", bounds = true },
  eq = { int = "is_equal($1, $2)", float = "$1 == $2", bounds = true },
  select = { bool = "$1 ? $2 : $3", int = "$1 ? $2 : $3", float = "$1 ? $2 : $3", bounds = "either($1, $2, $3)",
             takes_first = "$1" },
  exp = { float = "expf($1)", fast = "fast_exp2($1 * LOG2_E)", slopes = { "chained($x, $d)" } },
  log = { float = "logf($1)", fast = "fast_log2($1) * (1.f / LOG2_E)",
          slopes = { "chained(fast_reciprocal($1), $d)" } },
  tanh = { float = "tanhf($1)", fast = "fast_tanh($1)", slopes = { "fmaf(-$x, $x, 1.f) * $d" } },
  sqrt = { float = "sqrtf($1)", fast = "fast_sqrt($1)", slopes = { "chained(0.5f * fast_reciprocal($x), $d)" } },
  to_bool = { bool = "$1", int = "$1 != 0", float = "$1 != 0.f", bounds = "negated(is_equal($1, 0))" },
  to_int = { int = "$1", float = "truncated($1)", bounds = true },
  to_float = { float = "$1", slopes = { "$d" } },
}

-- How each dtype of an input is declared, and how an element is widened.
local ITEMS = {
  bool = { "u8", "%s != 0" },
  uint8 = { "u8", "%s" },
  int32 = { "int", "%s" },
  int64 = { "i64", "saturated(%s)" },
  fp16 = { "u16", "float_from_half(%s)" },
  bf16 = { "u16", "float_from_bits(u32{%s} << 16)" },
  fp32 = { "float", "%s" },
}

local ARGUMENTS = { s = true, b = true, h = true, q = true, k = true }

local function constant(node)
  if node.op == "float" then
    local whole = math.tointeger((string.unpack("<f", string.pack("<I4", node.value))))
    local is_plain = whole and (whole ~= 0 or node.value == 0)
    return is_plain and ("%d.f"):format(whole) or ("float_from_bits(0x%08x)"):format(node.value)
  elseif node.op == "int" then
    return node.value == -(1 << 31) and "LEAST_INT" or ("%d"):format(node.value)
  end
  return node.op == "bool" and tostring(node.value == 1) or nil
end

-- Arguments, constants and scalars need no statement of their own.
local function leaf(node)
  return ARGUMENTS[node.op] and node.op or node.op == "scalar" and "args.input" .. node.input.index or constant(node)
end

local function name_of(node)
  return leaf(node) or "x" .. node.index
end

-- Returns the nodes that a result depends on, in the graph's order. The walk does not pass a node that `stops` it.
local function needed_by(graph, result, stops)
  local is_needed, needed = { [result] = true }, {}
  for i = result.index + 1, 1, -1 do
    local node = graph.nodes[i]
    for _, operand in ipairs(is_needed[node] and not (stops and stops(node)) and node or {}) do
      is_needed[operand] = true
    end
  end
  for _, node in ipairs(graph.nodes) do
    needed[#needed + 1] = is_needed[node] and not leaf(node) and node or nil
  end
  return needed
end

code.needed_by = needed_by

local function converted(name, from, to)
  return from ~= to and ("static_cast<%s>(%s)"):format(to, name) or name
end

local function operands_of(node, name)
  local operands = {}
  for i, operand in ipairs(node) do
    local is_condition = node.op == "select" and i == 1
    operands[tostring(i)] = converted(name(operand), operand.type, is_condition and "bool" or node.working_type)
  end
  return operands
end

local function filled(form, values)
  return (form:gsub("%$(%w)", values))
end

-- Returns a form with fewer instructions than the operator's own, for operands that allow one.
local function shortcut(node, name)
  if node.op == "sub" and node[1].op .. node[2].op == "qk" then
    return "lead"
  elseif node.op == "sub" and node[1].op .. node[2].op == "kq" then
    return "sub(0, lead)"
  end
  local divisor = node.working_type == "int" and node[2] and node[2].op == "int" and node[2].value or 0
  if divisor > 0 and divisor & (divisor - 1) == 0 and (node.op == "floor_div" or node.op == "mod") then
    return node.op == "mod" and "$1 & " .. divisor - 1 or ("$1 >> %.0f"):format(math.log(divisor, 2))
  elseif node.uses:find "s" and node.type == "float" and (node.op == "add" or node.op == "sub") then
    local product = node[2].op == "mul" and node[2].type == "float" and operands_of(node[2], name)
    return product and ("fmaf(%s, %s%s, $1)"):format(product["1"], node.op == "sub" and "-1.f * " or "", product["2"])
  end
end

local function exact(node, name)
  local operands = operands_of(node, name)
  if node.op ~= "load" then
    local operator = OPERATORS[node.op]
    local fast = node.uses:find "s" and node.type == "float" and operator.fast
    return filled(shortcut(node, name) or fast or operator[node.working_type], operands)
  end
  local input, terms = "args.input" .. node.input.index, {}
  for axis = 0, #node - 1 do
    local index = operands[tostring(axis + 1)]
    terms[axis + 1] = ("index_within(%s, %s_size%d) * %s_stride%d"):format(index, input, axis, input, axis)
  end
  return ITEMS[node.input.dtype][2]:format(("%s[%s]"):format(input, terms[1] and table.concat(terms, " + ") or "0"))
end

local function statement(node)
  return ("const %s x%d = %s;"):format(node.type, node.index, exact(node, name_of))
end

local function statements(graph, result)
  local lines = {}
  for i, node in ipairs(needed_by(graph, result)) do
    lines[i] = statement(node)
  end
  return lines
end

function code.mask(graph)
  local lines = statements(graph, graph.mask)
  lines[#lines + 1] = ("return %s;"):format(name_of(graph.mask))
  return lines
end

-- ---- Derivatives

-- Returns the expression of a node's derivative, or nil if that is 0. `derivatives` has the names of earlier nodes'.
local function derivative_of(node, derivatives)
  local operator, values, terms = OPERATORS[node.op], operands_of(node, name_of), {}
  if node.type ~= "float" or not operator then
    return nil
  elseif operator.takes_first then
    local first, second = derivatives[node[#node - 1]], derivatives[node[#node]]
    local test = filled(operator.takes_first, values)
    return (first or second) and ("%s ? %s : %s"):format(test, first or "0.f", second or "0.f")
  end
  for i, slope in ipairs(operator.slopes or {}) do
    values.x, values.d = name_of(node), derivatives[node[i]]
    terms[#terms + 1] = values.d and filled(slope, values) or nil
  end
  return terms[1] and table.concat(terms, " + ")
end

-- Adds the statements for the score's derivative by the nodes that `derivatives` starts with, and returns its name.
local function differentiate(graph, derivatives, lines, indent)
  for _, node in ipairs(needed_by(graph, graph.score)) do
    local derivative = derivative_of(node, derivatives)
    if derivative then
      derivatives[node] = "d" .. node.index
      lines[#lines + 1] = ("%sconst float d%d = %s;"):format(indent, node.index, derivative)
    end
  end
  return derivatives[graph.score] or "0.f"
end

function code.score(graph)
  local lines, derivatives = statements(graph, graph.score), {}
  for _, node in ipairs(graph.nodes) do
    derivatives[node] = node.op == "s" and "1.f" or nil
  end
  local derivative = differentiate(graph, derivatives, lines, "")
  lines[#lines + 1] = ("derivative *= %s;"):format(derivative)
  lines[#lines + 1] = ("return %s;"):format(converted(name_of(graph.score), graph.score.type, "float"))
  return lines
end

function code.learned_loads(graph)
  local loads = {}
  for _, node in ipairs(graph.score and needed_by(graph, graph.score) or {}) do
    loads[#loads + 1] = node.op == "load" and node.input.is_learned and node or nil
  end
  return loads
end

-- An input's gradient is contiguous, whatever the input's strides are.
function code.learn(graph)
  local lines = statements(graph, graph.score)
  for i, load in ipairs(code.learned_loads(graph)) do
    local input, offset = "args.input" .. load.input.index, "0"
    for axis, operand in ipairs(load) do
      local size = ("%s_size%d"):format(input, axis - 1)
      local index = ("index_within(%s, %s)"):format(converted(name_of(operand), operand.type, "int"), size)
      offset = axis == 1 and index or ("(%s) * %s + %s"):format(offset, size, index)
    end
    lines[#lines + 1] = "{"
    local derivative = differentiate(graph, { [load] = "1.f" }, lines, "  ")
    local element = ("&%s_gradient[%s]"):format(input, offset)
    lines[#lines + 1] = ("  sums[%d].add(%s, chained(%s, d_score));"):format(i - 1, element, derivative)
    lines[#lines + 1] = "}"
  end
  return lines
end

-- ---- Bounds

local function varies(node)
  return node.uses:find "[hqk]" ~= nil
end

-- Floats have no bounds, so nothing is known of what a varying one decides.
local function is_unknown(node)
  return varies(node) and node.working_type == "float"
end

-- A summary bounds a stretch of memory, which says little unless only the last axis follows q or k.
local function gains_by_summary(node)
  for axis, index in ipairs(node) do
    if (index.uses:find "[qk]" ~= nil) ~= (axis == #node) then
      return false
    end
  end
  return node.op == "load" and node[1] and node.type ~= "float"
end

-- Returns the inputs that need a summary (summary.cuh). Only a variant that skips blocks has any.
function code.summarised(v)
  local inputs = {}
  for _, node in ipairs(v.skips_blocks and needed_by(v.graph, v.graph.mask, is_unknown) or {}) do
    if #inputs < MOST_SUMMARIES and gains_by_summary(node) and not util.contains(inputs, node.input) then
      inputs[#inputs + 1] = node.input
    end
  end
  return inputs
end

local function summary_lookup(load)
  local input, offsets = "args.input" .. load.input.index, nil
  for axis, index in ipairs(load) do
    local term = ("offsets_of(%s, %s_size%d, %s_stride%d)"):format(name_of(index), input, axis - 1, input, axis - 1)
    offsets = offsets and ("add(%s, %s)"):format(offsets, term) or term
  end
  return ("Summary{%s_summary, %s_leaf_log2}.over(%s)"):format(input, input, offsets)
end

local function bounds_of(node, summarised)
  local anything = node.type == "bool" and "any_bool()" or "any_int()"
  if is_unknown(node) then
    return anything
  end
  local operator = OPERATORS[node.op] or {}
  local form = node.working_type == "bool" and operator.bool_bounds or operator.bounds
  local operands, are_points = {}, {}
  for i, operand in ipairs(node) do
    operands[tostring(i)] = name_of(operand)
    are_points[#are_points + 1] = varies(operand) and name_of(operand) .. ".is_point()" or nil
  end
  if form then
    return filled(form == true and operator.int or form, operands)
  end
  if gains_by_summary(node) and util.contains(summarised, node.input) then
    anything = summary_lookup(node)
  end
  local at_points = exact(node, function(operand)
    return name_of(operand) .. (varies(operand) and ".low" or "")
  end)
  return ("%s ? Bounds(%s) : %s"):format(table.concat(are_points, " && "), at_points, anything)
end

function code.mask_bounds(graph, summarised)
  local lines = {}
  for i, node in ipairs(needed_by(graph, graph.mask, is_unknown)) do
    local bounds = varies(node) and bounds_of(node, summarised)
    lines[i] = bounds and ("const Bounds x%d = %s;"):format(node.index, bounds) or statement(node)
  end
  lines[#lines + 1] = ("return %s;"):format(name_of(graph.mask))
  return lines
end

-- ---- The descriptor

function code.item_type(input)
  return ITEMS[input.dtype][1]
end

-- Returns the names of an input's values, in the order of its slots, and the type of each.
local function fields_of(input)
  local name = "input" .. input.index
  local names, types = { name }, { code.item_type(input) .. (input.is_scalar and "" or "*") }
  for axis = 0, input.axes - 1 do
    for _, field in ipairs { "size", "stride" } do
      names[#names + 1], types[#types + 1] = ("%s_%s%d"):format(name, field, axis), "int"
    end
  end
  if input.is_learned then
    names[#names + 1], types[#types + 1] = name .. "_gradient", "float*"
  end
  return names, types
end

function code.input_line(input)
  return "input " .. table.concat((fields_of(input)), ", ")
end

function code.argument_lines(v)
  local lines = {}
  for _, input in ipairs(code.summarised(v)) do
    lines[#lines + 1] = ("int* input%d_summary = input%d_summary"):format(input.index, input.index)
    lines[#lines + 1] = ("int input%d_leaf_log2 = input%d_leaf_log2"):format(input.index, input.index)
  end
  for _, input in ipairs(v.graph.inputs) do
    local names, types = fields_of(input)
    for i, name in ipairs(names) do
      lines[#lines + 1] = ("%s %s = %s"):format(types[i], name, name)
    end
  end
  return lines
end

return code
