"""The package of FlashAttention 3, whose one module is also found by itself, as `flash_attn_interface`."""
