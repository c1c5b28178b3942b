// Causal mask: query i sees keys 0 to i + diagonal.
#pragma once

DEVICE int keys_seen(const Arguments& args, int query) {
  const i64 keys = i64{query} + args.diagonal + 1;
  return keys < 0 ? 0 : keys > args.kv_len ? args.kv_len : static_cast<int>(keys);
}
