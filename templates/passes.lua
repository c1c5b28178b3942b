-- The passes and the families that serve them. This is the only list of either.
--
-- A pass of attention has a tag for its variants' names, its largest head sizes, and its families, with the preferred
-- one first. A family may have several schedules, each of which `covers` some problems. A helper
-- pass has one kernel for all problems.
local util = require "generator/lua/util"

-- A family's module is loaded only when a problem needs it, since a cached JIT's time is mostly Lua's. With `forward`,
-- the module is a function that builds this pass from that forward's tensor-core instruction.
local function family(name, module, forward)
  local built
  local function load()
    if not built then
      local loaded = require("templates/families/" .. module)
      built = forward and loaded(require("templates/families/" .. forward)) or loaded
      built.name = name
    end
    return built
  end
  return { name = name, load = load }
end

-- Marks a family that has run on no real GPU. It is never a problem's first choice: its variants are built beside the
-- proven family's, on the targets whose records have this field, and only a tuning row or its own name selects one.
local function unproven(entry, target_field)
  return util.merge(entry, { is_unproven = true, target_field = target_field })
end

local passes = {
  {
    name = "forward",
    tag = "fwd",
    widest = { head_dim = 576, v_head_dim = 512 },
    families = {
      family("wgmma", "wgmma/forward"),
      family("wgmma", "wide/forward"),
      family("warp", "warp/forward"),
      family("warp", "latent/forward", "warp/forward"),
      family("fma", "fma/forward"),
      family("fma", "latent/forward", "fma/forward"),
      unproven(family("tcgen05", "tcgen05/forward"), "tensor_columns"),
    },
  },
  {
    name = "backward",
    tag = "bwd",
    widest = { head_dim = 256, v_head_dim = 256 },
    families = {
      family("wgmma", "wgmma/backward"),
      family("warp", "warp/backward", "warp/forward"),
      family("fma", "warp/backward", "fma/forward"),
    },
  },
  {
    name = "decode",
    tag = "dec",
    widest = { head_dim = 576, v_head_dim = 512 },
    families = { family("warp", "decode/decode", "warp/forward"), family("fma", "decode/decode", "fma/forward") },
  },
  { name = "append", is_helper = true },
  { name = "merge", is_helper = true },
  { name = "prepare_mask", is_helper = true },
}

local by_name, names, family_names = {}, {}, {}
for i, pass in ipairs(passes) do
  by_name[pass.name], names[i] = pass, pass.name
  for _, entry in ipairs(pass.families or {}) do
    family_names[#family_names + 1] = not util.contains(family_names, entry.name) and entry.name or nil
  end
end

return { by_name = by_name, NAMES = names, FAMILY_NAMES = family_names }
