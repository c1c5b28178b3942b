"""Of flash_attn's layers, only the rotary embedding."""
