-- Reads a launch descriptor into the pieces of C++ from which variant.cu.in writes its host code.
--
-- A statement is { text, comment, aside, at_run }: a line of C++, the descriptor's comments above and beside it, and
-- whether it depends on a run's arguments.
local expression = require "generator/standalone/expression"

-- A descriptor may give its values names that C++ or the generated code already uses. Those get an underscore.
local WORDS = [[
  add_launches args ceil_div check device estimate exact_sizes few_queries fields fields_of kernels launches max min
  problem require select set step values within auto bool break case catch char class compl const continue default
  delete do double else enum errno explicit export extern false float for friend goto if inline int linux long mutable
  namespace new not operator private protected public register requires return short signed sizeof static struct
  switch template this throw true try typedef typename union unix unsigned using virtual void volatile while xor]]
local RESERVED = {}
for word in WORDS:gmatch "%S+" do
  RESERVED[word] = true
end

-- This maps the names of values, such as bf16, to the constants of flashkiln.h.
local CONSTANTS = { same = "0" }
for constant, group, name in host.read_resource("runtime/include/flashkiln.h"):gmatch "(FK_(%u+)_([%u%d_]+)) = " do
  if group == "PASS" or group == "DTYPE" or group == "MASK" or group == "DIAGONAL" then
    CONSTANTS[name:lower()] = constant
  end
end

local function fact_constant(fact)
  return "FK_FACT_" .. fact:gsub("%.", "_")
end

local function string_literal(quoted)
  return (quoted:gsub("\\", "\\\\"):gsub("%?%?", "?\\?"))
end

local Reader = {}
Reader.__index = Reader

-- Takes an expression from the line, and notes in the statement whether it depends on the run.
function Reader:value(statement)
  return self.line:expression(function(name)
    local definition = self.names[name]
    if definition then
      statement.at_run = statement.at_run or definition.at_run
      return definition.name
    elseif CONSTANTS[name] then
      return CONSTANTS[name], true
    elseif name:find "^args%." then
      statement.at_run = true
    elseif not name:find "^device%." and name ~= "few_queries" and name ~= "exact_sizes" then
      self.named_facts[fact_constant(name)] = true
      return "problem." .. name
    end
    return name
  end)
end

function Reader:values(statement, count)
  local values = {}
  for i = 1, count do
    values[i] = self:value(statement)
  end
  return table.concat(values, ", ")
end

-- Adds a statement to a list. The descriptor's comments since the last statement go with it.
function Reader:add(list)
  local statement = { comment = self.comment, aside = self.aside, at_run = false }
  list[#list + 1], self.comment = statement, {}
  return statement
end

-- Defines a name. `source` is the C++ for a value that the run supplies; without it, the line gives the value.
function Reader:define(name, source)
  local statement = self:add(self.definitions)
  statement.name = (RESERVED[name] and name .. "_" or name):gsub("%.", "_")
  statement.at_run = source ~= nil
  statement.text = ("const Int %s = %s;"):format(statement.name, source or self:value(statement))
  self.names[name] = statement
end

function Reader:estimate(name)
  local statement = self:add(self.estimates)
  statement.text = ("values.%s = %s;"):format(name, self:value(statement))
end

-- ---- The statements about the variant

local STATEMENTS = {}

-- These say nothing of how to select or launch the variant.
for _, keyword in ipairs { "format", "toolkits", "advice", "report", "spill_allowance" } do
  STATEMENTS[keyword] = function() end
end

for _, keyword in ipairs { "variant", "target", "tags" } do
  STATEMENTS[keyword] = function(d)
    d[keyword] = table.concat(d.line, "", 2)
  end
end

for _, keyword in ipairs { "cost", "overlaps", "spare", "leaves" } do
  STATEMENTS[keyword] = function(d)
    d.has[keyword] = true
    d:estimate(keyword)
  end
end

for _, keyword in ipairs { "notice", "unproven" } do
  STATEMENTS[keyword] = function(d)
    d[keyword] = string_literal(d.line:take())
  end
end

function STATEMENTS.accept(d)
  d.named_facts[fact_constant(d.line:take())] = true
end

local function add_match(d, fact, value)
  d.named_facts[fact_constant(fact)] = true
  d.matches[#d.matches + 1] = ("{%s, %s}"):format(fact_constant(fact), value)
end

function STATEMENTS.match(d)
  local fact = d.line:take()
  d.line:skip "="
  add_match(d, fact, d:value {})
end

function STATEMENTS.functions(d)
  d.graph = host.read_graph(d.line:take():sub(2, -2))
  add_match(d, "functions", d.graph.id)
end

function STATEMENTS.input(d)
  d.first_inputs[#d.first_inputs + 1] = d.input_count
  repeat
    d:define(d.line:take(), ("values.inputs[%d]"):format(d.input_count))
    d.input_count = d.input_count + 1
  until not d.line:skip ","
end

function STATEMENTS.let(d)
  local name = d.line:take()
  d.line:skip "="
  d:define(name)
end

function STATEMENTS.require(d)
  local statement, subject = d:add(d.requirements), d.line:peek():match "^[%w_.]*"
  local values = d:values(statement, 2)
  statement.text = ('FK_TRY(require("%s", %s, %s));'):format(subject, values, string_literal(d.line:take()))
end

function STATEMENTS.region(d)
  local name, region = d.line:take(), ("regions[%d]"):format(#d.regions)
  d.regions[#d.regions + 1] = { name = name, is_zeroed = d.line:take() == "zeroed" }
  d.line:skip "="
  d:estimate(region .. ".bytes")
  d:define(name, ("values.%s.address"):format(region))
end

-- ---- The statements about a step. All of a step's lines count as one statement.

function STATEMENTS.step(d)
  d.step = d:add(d.steps)
  d.step.kernel, d.step.fields = d.line:take(), {}
  d.step.when, d.step.grid, d.step.threads, d.step.shared, d.step.cluster = "1", "1", "1", "0", "1"
end

for _, keyword in ipairs { "when", "grid", "threads", "shared", "cluster" } do
  STATEMENTS[keyword] = function(d)
    d.step[keyword] = d:value(d.step)
  end
end

-- As in the kernel's struct, a pointer and the three strides after it are one field.
local function add_scalar(d)
  d.line:skip "*"
  local fields, name = d.step.fields, d.line:take()
  local stride = name:match "_(%l+_stride)$"
  if stride == "batch_stride" then
    d.tensor, fields[#fields].name = fields[#fields].name, fields[#fields].name .. ".data"
  end
  d.line:skip "="
  fields[#fields + 1] = { name = stride and d.tensor .. "." .. stride or name, value = d:value(d.step) }
end

for _, keyword in ipairs { "u8", "u16", "int", "u32", "float", "i64", "u64" } do
  STATEMENTS[keyword] = add_scalar
end

function STATEMENTS.TensorMap(d)
  local name = d.line:take()
  d.line:skip "="
  d.axes, d.has.tensor_maps = {}, true
  d.step.fields[#d.step.fields + 1] = { name = name, value = d:values(d.step, 3), axes = d.axes }
end

function STATEMENTS.axis(d)
  d.axes[#d.axes + 1] = d:values(d.step, 3)
end

-- ---- The whole descriptor

local descriptor = { CONSTANTS = CONSTANTS, fact_constant = fact_constant }

function descriptor.read(text, path)
  local d = setmetatable({ tags = "", has = {}, names = {}, named_facts = {}, comment = {} }, Reader)
  d.matches, d.definitions, d.estimates, d.requirements, d.regions, d.steps = {}, {}, {}, {}, {}, {}
  d.input_count, d.first_inputs = 0, {}
  for line in (text .. "\n"):gmatch "(.-)\r?\n" do
    d.line = expression.line(line)
    local keyword, comment = d.line:take(), d.line.comment and "//" .. d.line.comment:gsub("[%s\\]+$", "")
    d.aside = keyword and comment
    if keyword then
      assert(STATEMENTS[keyword], ("%s: standalone host code has no '%s'"):format(path, keyword))(d)
    end
    if keyword or not comment then
      d.comment = {}
    else
      table.insert(d.comment, comment)
    end
  end
  d.symbol = d.variant:gsub("%W", "_")
  return d
end

return descriptor
