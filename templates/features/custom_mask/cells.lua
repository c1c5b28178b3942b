-- A prepared custom mask is divided into cells of 128 x 128 scores, and each tile and block must lie within one cell.
-- The units of a block-sparse layout set the same rule. This module checks and fits their sizes.
local cells = {}

local function has_cells(v)
  return v.is_custom or v.walks_lists
end

-- Returns why tiles or blocks of these sizes would cross a cell's edge, or nothing.
function cells.check(v, ...)
  local what = v.is_custom and "a custom mask" or "a layout"
  for _, size in ipairs(has_cells(v) and { ... } or {}) do
    if 128 % size ~= 0 then
      return ("tile has a side of %d; under %s each must divide 128"):format(size, what)
    end
  end
end

-- Returns `size`, or with cells the largest size up to it that divides a cell.
function cells.fit(v, size)
  while has_cells(v) and 128 % size ~= 0 do
    size = size - 16
  end
  return size
end

return cells
