-- A VariantSet collects the variants to generate for a request: those that it spells out, or else the defaults and the
-- tuning tables' winners. For a search it also collects the family's candidates. A spec and a search get an unproven
-- family's variants too, while a call compiles them only if it or a tuning row names them.
local targets = require "generator/lua/targets"
local util = require "generator/lua/util"
local variant = require "generator/lua/variant"

local MAX_VARIANTS = 5000

local VariantSet = {}
VariantSet.__index = VariantSet

-- `request.tuned` lists the tables' rows as { name, capability }, and `request.candidates` asks for a search.
function VariantSet.new(request)
  local set = setmetatable({ variants = {}, by_name = {}, winners = {}, searches = request.candidates }, VariantSet)
  for _, row in ipairs(request.tuned) do
    local problem_name, tags = row.name:match "^(.*)%.([^.]*)$"
    if problem_name then
      set.winners[problem_name] = set.winners[problem_name] or {}
      set.winners[problem_name][row.name .. " " .. row.capability] = { tags = tags, capability = row.capability }
    end
  end
  return set
end

function VariantSet:add(variants)
  for _, v in ipairs(variants or {}) do
    if not self.by_name[v.name] then
      self.by_name[v.name], self.variants[#self.variants + 1] = v, v
    end
  end
  if #self.variants > MAX_VARIANTS then
    error(("that makes more than %d variants; ask for them in parts"):format(MAX_VARIANTS), 0)
  end
end

-- Adds a tiling if it is possible, and agrees with the fields that were asked for.
function VariantSet:offer(problem, asked, tuning)
  for field, value in next, asked do
    if (tuning[field] or value) ~= value then
      return
    end
  end
  self:add((variant.resolve(problem, util.merge(tuning, asked))))
end

-- Adds a problem's variants. Returns nothing on success, or else the reason and the problem's name. A tiling that a
-- call forces may come from any family, while a spec's tilings are meant for one family, and those that it cannot have
-- are skipped.
function VariantSet:add_problem(problem, asked, is_call)
  local is_forced = is_call and next(asked) ~= nil
  local variants, refusal, name = variant.resolve(problem, asked, is_forced)
  if not variants then
    return refusal, name
  end
  self:add(variants)
  local first = variants[1]
  local machine = first.target.machine or first.target
  if self.searches then
    local family = not first.is_unproven and asked.family or nil
    self:add((variant.resolve(problem, { family = family }))) -- the defaults, which the search must beat
  end
  if variant.is_tiled(asked) or not first.dtype then
    return
  end
  for _, winner in util.sorted_pairs(self.winners[first.problem_name] or {}) do
    local tuning = variant.read_tags(winner.tags)
    if tuning and (winner.capability == 0 or targets.runs_on(machine, winner.capability)) then
      self:offer(problem, asked, tuning)
    end
  end
  for _, tuning in ipairs(self.searches and first.family.candidates(first) or {}) do
    self:offer(problem, asked, util.merge(tuning, { family = first.family.name }))
  end
  if first.rival and not (asked.family or asked.loader) and (self.searches or not is_call) then
    self:add_problem(problem, util.merge(asked, { family = first.rival }))
  end
end

-- Adds all the variants that a call of this kind may need at any length, which for a forward may include decode's.
-- Returns nothing on success, or else the reason.
function VariantSet:add_kind(problem, asked)
  local is_forced = next(asked) ~= nil
  local refusal = self:add_problem(problem, asked, true)
  if not (refusal or is_forced or self.searches) and problem.pass == "forward" then
    local forward = variant.resolve(problem, asked)[1]
    if (problem.cached or not problem.packed) and not forward.skips_blocks and forward.family.needs_decode(forward) then
      self:add_problem(util.merge(problem, { pass = "decode" }), asked) -- if decode refuses, the kind does without
    end
  end
  return refusal
end

return VariantSet
