-- Writes a standalone folder from generated source: one .cu for each variant, and three files that they share.
local descriptor = require "generator/standalone/descriptor"
local excerpt = require "generator/standalone/excerpt"
local kernels = require "generator/standalone/kernels"
local util = require "generator/lua/util"

local function render(template, values)
  local shared = { excerpt = excerpt, kernels = kernels, sorted_keys = util.sorted_keys }
  local scope = setmetatable(util.merge(shared, values), { __index = _G })
  return (host.render("generator/standalone/" .. template, scope):gsub("\n\n\n+", "\n\n"))
end

-- Returns the C++ for the facts of a tuning row that are not 0.
local function row_text(row)
  local facts = {}
  for fact, value in util.sorted_pairs(row) do
    value = descriptor.CONSTANTS[value] or value
    if fact ~= "variant" and value ~= 0 and value ~= "0" then
      facts[#facts + 1] = ("{%s, %s}"):format(descriptor.fact_constant(fact), value)
    end
  end
  return table.concat(facts, ", ")
end

-- Returns the ids of the variants' mask and score functions, by the suffixes of their macros. A suffix is the name, and
-- where several functions share a name or have none, also the id as a variant's name spells it.
local function function_ids(variants)
  local by_name, ids = {}, {}
  for _, d in ipairs(variants) do
    if d.graph then
      by_name[d.graph.name] = util.merge(by_name[d.graph.name] or {}, { [d.graph.id] = true })
    end
  end
  for name, set in next, by_name do
    local namesakes = util.sorted_keys(set)
    for _, id in ipairs(namesakes) do
      ids[(name == "" and "" or "_" .. name) .. (namesakes[2] and ("_fn%015x"):format(id) or "")] = id
    end
  end
  return ids
end

-- Returns the facts about all the variants that the shared files need.
local function summarise(variants)
  local whole = { flags = {}, functions = function_ids(variants), most_steps = 1, most_regions = 1, most_inputs = 1 }
  for _, d in ipairs(variants) do
    whole.flags[kernels.target_flag(d.target)] = true
    whole.has_tensor_maps = whole.has_tensor_maps or d.has.tensor_maps
    whole.most_steps = math.max(whole.most_steps, #d.steps)
    whole.most_regions = math.max(whole.most_regions, #d.regions)
    whole.most_inputs = math.max(whole.most_inputs, d.input_count)
  end
  return whole
end

-- `files` holds what `generate` would write, by path, and `rows` the tuning rows that name its variants. `name` begins
-- the names of the shared files, and of everything that the folder gives the linker.
return function(name, files, rows)
  local variants, by_name, folder = {}, {}, {}
  for path, text in util.sorted_pairs(files) do
    if path:find "%.launch$" then
      local d = descriptor.read(text, path)
      d.source, d.rows = path:gsub("launch$", "cu"), {}
      variants[#variants + 1], by_name[d.variant] = d, d
    end
  end
  for order, row in ipairs(rows) do
    table.insert((by_name[row.variant] or { rows = {} }).rows, { order = order, facts = row_text(row) })
  end

  local whole = util.merge(summarise(variants), { name = name, variants = variants })
  folder[name .. ".h"] = render("interface.h.in", whole)
  folder[name .. "_host.cuh"] = render("host.cuh.in", whole)
  folder[name .. ".cu"] = render("dispatch.cu.in", whole)
  for _, d in ipairs(variants) do
    folder[d.source] = render("variant.cu.in", { name = name, d = d, files = files })
  end
  return folder, {}
end
