// Causal mask: query i sees keys 0 to i + diagonal.
#pragma once

DEVICE int keys_seen(const Arguments& args, int query) { return max(min(query + args.diagonal + 1, args.kv_len), 0); }
