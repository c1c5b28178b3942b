// No mask: every query sees every key.
#pragma once

DEVICE int keys_seen(const Arguments& args, int /*query*/) { return args.kv_len; }
