-- Kernel families, the preferred first. A problem gets the first whose needs its target meets.
return {
  require "templates/wgmma/forward",
  require "templates/warp/forward",
  require "templates/fma/forward",
}
