-- Kernel families, the preferred first. Each names the pass that it serves and the features that it needs.
return {
  require "templates/wgmma/forward",
}
