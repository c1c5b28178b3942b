-- Kernel families, the preferred first. A problem gets the first for its pass whose needs its target meets.
local warp_backward = require "templates/warp/backward"

return {
  require "templates/wgmma/forward",
  require "templates/warp/forward",
  require "templates/fma/forward",
  require "templates/wgmma/backward",
  warp_backward(require "templates/warp/forward"),
  warp_backward(require "templates/fma/forward"),
}
