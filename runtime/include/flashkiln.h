/* flashkiln: attention kernels for NVIDIA GPUs. docs/c.md is the guide.
 *
 * Create a runtime and give it kernels, called variants, from bundles (files of compiled kernels) or from the JIT.
 * Plan a problem once, then run the plan as often as you like. No function prints, exits or aborts.
 *
 * fk_problem, fk_args and fk_jit_options begin with their size, so that they can grow. Zero the struct and set
 * `size` to its sizeof; any field that your program does not know then stays off. */
#ifndef FLASHKILN_H
#define FLASHKILN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

#define FK_VERSION "0.1.0"

typedef enum fk_status {
  FK_OK = 0,
  FK_INVALID = 1,     /* a bad argument, spec or bundle */
  FK_UNSUPPORTED = 2, /* a valid request that no kernel serves */
  FK_UNAVAILABLE = 3, /* no driver, GPU or compiler */
  FK_COMPILE_FAILED = 4,
  FK_DRIVER_FAILED = 5,
  FK_IO_FAILED = 6,
  FK_OUT_OF_MEMORY = 7
} fk_status;

/* Returns the version of the library that is loaded, which may be later than FK_VERSION. */
const char* fk_version(void);

/* Returns where tensors must be stored: "cuda", or "cpu" when FLASHKILN_EMULATE runs kernels in the emulator. */
const char* fk_device_type(void);

/* Returns why this thread's latest call failed. The text is valid until the thread's next call. */
const char* fk_last_error(void);

/* ---- Problems */

typedef enum fk_pass {
  FK_PASS_FORWARD = 0, /* it leaves few queries to decode kernels, where they are loaded and quicker */
  FK_PASS_BACKWARD = 1,
  FK_PASS_DECODE = 2, /* the forward, computed by split-KV decode kernels alone */
  /* The rest are helper passes. Each reads only the fields that it needs, so it can be given the same fk_problem and
   * fk_args as the attention call. */
  FK_PASS_APPEND = 3,      /* writes new keys and values into a KV cache */
  FK_PASS_MERGE = 4,       /* combines the O and LSE of attention over two separate sets of keys */
  FK_PASS_PREPARE_MASK = 5 /* converts a boolean mask for args.mask; the result is the run's workspace */
} fk_pass;

typedef enum fk_dtype {
  FK_DTYPE_FP16 = 1,
  FK_DTYPE_BF16 = 2,
  FK_DTYPE_FP32 = 3,
  /* The rest are the narrow dtypes, of 8 bits or fewer, which have no backward; see docs/precision.md.
   * An element's value is code * scale * descale: the code is the stored number, a block of codes shares a scale,
   * and a head shares a descale. */
  FK_DTYPE_E4M3 = 4,
  FK_DTYPE_E5M2 = 5,
  FK_DTYPE_MXFP8 = 6, /* E4M3 codes, with a UE8M0 scale for every 32 */
  FK_DTYPE_NVFP4 = 7, /* E2M1 codes, the even one in a byte's low bits, with an E4M3 scale for every 16 */
  FK_DTYPE_INT8 = 8,  /* for Q and K only, with FP32 scales */
  FK_DTYPE_INT4 = 9   /* likewise, with the even code in a byte's low bits */
} fk_dtype;

typedef enum fk_mask {
  FK_MASK_NONE = 0,
  FK_MASK_CAUSAL = 1,
  FK_MASK_WINDOW = 2,       /* a sliding window */
  FK_MASK_CUSTOM = 3,       /* a boolean mask, passed in args.mask */
  FK_MASK_CUSTOM_CAUSAL = 4 /* a key is visible if both the custom and the causal mask show it */
} fk_mask;

/* Query i has the position p = i + causal_offset. FK_DIAGONAL_BOTTOM_RIGHT adds its sequence's kv_len - q_len.
 * Under a causal mask the query sees the keys up to and including p.
 * In a window it sees the keys from p - window_left to p + window_right. */
typedef enum fk_diagonal { FK_DIAGONAL_TOP_LEFT = 0, FK_DIAGONAL_BOTTOM_RIGHT = 1 } fk_diagonal;

/* A problem says what to compute and at what sizes. It holds no tensors; each run passes those in fk_args. */
typedef struct fk_problem {
  size_t size;
  const char* variant; /* a variant's name, or tags such as "q128-kv64", to force it; NULL lets the plan choose */
  int64_t device;      /* the CUDA device ordinal */
  int64_t pass;        /* an fk_pass */
  int64_t dtype;       /* the fk_dtype of Q, and by default of K and V */
  int64_t out_dtype;   /* the fk_dtype of O or the gradients; may be FP32. 0 means a 16-bit input's, or else BF16 */
  int64_t head_dim;
  int64_t v_head_dim; /* 0 means head_dim */
  int64_t heads;      /* the number of query heads */
  int64_t kv_heads;   /* must divide heads (fewer gives GQA); 0 means heads */
  int64_t batch;      /* batch, q_len and kv_len are upper bounds: a run may pass smaller ones */
  int64_t q_len;
  int64_t kv_len;
  int64_t mask;     /* an fk_mask */
  int64_t diagonal; /* an fk_diagonal */
  int64_t causal_offset;
  int64_t deterministic;   /* if nonzero, every run gives the same bits */
  int64_t batch_invariant; /* if nonzero, a token gets the same bits in any batch, prefill chunk or decode */
  int64_t spare_sms;       /* the number of SMs to leave free for other work */
  int64_t workspace_limit; /* the most workspace to use, in bytes; 0 means no limit */
  int64_t window_left;     /* INT64_MAX means unlimited; either side may be negative, but not their sum */
  int64_t window_right;
  /* Each feature below is on if its field is nonzero. Each run passes the feature's values in fk_args. */
  int64_t packed; /* varlen: sequences lie end to end; batch counts them, and q_len and kv_len all their tokens */
  int64_t soft_cap;
  int64_t alibi;
  int64_t sinks;
  int64_t dropout;
  int64_t accumulate; /* the backward adds to FP32 gradients instead of writing them */
  int64_t cached;     /* K and V are a KV cache, with lengths on the device; kv_len is a sequence's capacity */
  int64_t holes;      /* args.valid_keys marks the key slots that hold a token; the others are holes */
  int64_t positions;  /* a window and ALiBi measure distance by args.positions, not by key index */
  int64_t tree;       /* a mask over the new tokens' own keys, for tree speculative decoding */
  int64_t bias;       /* an additive bias on the scores */
  int64_t fp32_bias;  /* the bias is FP32 instead of 16-bit */
  int64_t mask_block; /* for FK_PASS_PREPARE_MASK: one source element covers this many queries and keys; 0 means 1 */
  /* These fields choose low precision. Each is an fk_dtype. */
  int64_t k_dtype;     /* K's dtype; 0 means dtype. 16-bit queries may have narrow keys */
  int64_t v_dtype;     /* V's dtype; 0 means K's, or BF16 if K has integers */
  int64_t precision;   /* what 16-bit Q and K are quantised to, in the workspace; 0 means no quantising */
  int64_t v_precision; /* what V is quantised to; dtype means none. 0 means precision, or none for integers */
  /* These features are for multi-head latent attention (MLA) and token-sparse attention; see docs/latent.md. */
  int64_t latent;      /* V is the first v_head_dim channels of K, so each key is loaded once */
  int64_t indices;     /* each query has a list of kv_len keys of a cache. batch counts the queries, and q_len is 1 */
  int64_t scaled_rows; /* a latent cache has FP8 rows with scales of their own, and may end them in 16 bits */
  /* The id of your own mask and score functions, from fk_find_functions or fk_define_functions. */
  int64_t functions;
  /* Block-sparse attention, in which args.layout says which blocks are kept; see docs/block-sparse.md. */
  int64_t block_sparse;
  int64_t block_queries; /* a block's queries: a multiple of 64; 0 means block_keys */
  int64_t block_keys;    /* a block's keys: a multiple of 64; 0 means 128 */
  int64_t layout_heads;  /* the layout's count of heads, which must divide heads; 0 means heads */
  int64_t list_length;   /* the entries in each of the layout's lists; 0 means that it has a flag for every block */
  /* If nonzero, the plan expects runs of exactly its own batch, q_len and kv_len. It then leaves out the workspace that
   * would only speed up smaller runs. */
  int64_t exact_sizes;
} fk_problem;

/* ---- The runtime holds the loaded variants. Threads may share it. */

typedef struct fk_runtime fk_runtime;

typedef enum fk_log_level { FK_LOG_WARNING = 1, FK_LOG_INFO = 2 } fk_log_level;
typedef void (*fk_log_callback)(void* user, fk_log_level level, const char* message);

/* Creating a runtime needs no driver, and reads the tuning table that FLASHKILN_TUNING names. Destroy a runtime
 * after its plans, and only once their launches and CUDA graphs have finished. */
fk_status fk_runtime_create(fk_runtime** runtime);
void fk_runtime_destroy(fk_runtime* runtime);

/* Set the log before threads share the runtime. The callback may run on any thread, and must not call flashkiln. */
void fk_set_log(fk_runtime* runtime, fk_log_callback callback, void* user);

/* Each adds all of a bundle's variants and tuning rows, or on failure none. A new variant replaces a loaded one of
 * the same name. The bytes are copied, so the caller may free them. */
fk_status fk_load_bundle(fk_runtime* runtime, const char* path);
fk_status fk_load_bundle_memory(fk_runtime* runtime, const void* bytes, size_t size);

/* Adds the rows of a tuning table, as written by `flashkiln tune`. They affect only plans that are created later. */
fk_status fk_load_tuning(fk_runtime* runtime, const char* path);

/* Each gives the id for fk_problem.functions, which is the same in every process; see docs/functions.md.
 * fk_find_functions looks among the loaded variants for the functions that a spec gave this name, or for "" no name.
 * fk_define_functions takes functions as the text that docs/formats.md defines, and lets the JIT compile them. */
fk_status fk_find_functions(fk_runtime* runtime, const char* name, int64_t* functions);
fk_status fk_define_functions(fk_runtime* runtime, const char* text, int64_t* functions);

/* Returns FK_OK if a loaded variant fits the problem, or the JIT could build one. Compiles and loads nothing. */
fk_status fk_supports(fk_runtime* runtime, const fk_problem* problem);

/* Gives the most workspace that a plan can need for this problem, at its sizes or smaller ones. Compiles and loads
 * nothing. */
fk_status fk_workspace_bound(fk_runtime* runtime, const fk_problem* problem, size_t* bytes);

/* To plan a candidate, copy these two fields into the problem. */
typedef struct fk_candidate {
  char variant[160];
  int64_t pass; /* the problem's, or FK_PASS_DECODE for a forward that decode kernels can serve alone */
} fk_candidate;

/* Lists the variants that fit a problem, so that you can time them yourself: those that are loaded, and, where the JIT
 * is enabled and allowed, those that `flashkiln tune` would try. It writes the `capacity` most promising ones, in that
 * order, and gives the number of them all in `count`. Tags in problem->variant narrow the list. Compiles nothing. */
fk_status fk_list_candidates(fk_runtime* runtime, const fk_problem* problem, fk_candidate* candidates, size_t capacity,
                             size_t* count);

/* ---- Plans. A plan is immutable, and threads may share it. */

typedef struct fk_plan fk_plan;

/* Selects a variant, and may compile and load it. The plan serves every CUDA context on problem->device. */
fk_status fk_plan_create(fk_runtime* runtime, const fk_problem* problem, fk_plan** plan);
void fk_plan_destroy(fk_plan* plan);

const char* fk_plan_variant(const fk_plan* plan);
size_t fk_plan_workspace_bytes(const fk_plan* plan);
size_t fk_plan_state_bytes(const fk_plan* plan);

/* Strides count elements, not bytes. The channels of one token and head must be adjacent in memory. */
typedef struct fk_tensor {
  void* data;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
} fk_tensor;

enum { FK_INPUT_AXES = 4 };

/* A tensor or a scalar that your functions read, with the dtype and the axes that they declare. A negative index counts
 * from the end of its axis, and an index that is still out of range reads the nearest element. */
typedef struct fk_input {
  const char* name;
  double value;     /* a scalar's value */
  const void* data; /* a tensor's elements, in device memory */
  int64_t sizes[FK_INPUT_AXES];
  int64_t strides[FK_INPUT_AXES]; /* in elements */
  float* gradient; /* of a learned tensor, in the backward: FP32 and contiguous. The backward adds to it atomically */
} fk_input;

/* A kernel sets these bits in *args.errors when it reads a length, page or position that is out of range. It never
 * touches the memory in question: a bad length is clamped, the keys of a bad page read as zeros, and a new token is
 * not appended, or for a bad position not rotated. A bad entry of args.indices is no key, and sets FK_BAD_PAGE. */
typedef enum fk_range_error { FK_BAD_LENGTH = 1, FK_BAD_PAGE = 2, FK_BAD_POSITION = 4 } fk_range_error;

/* The arguments of one run. Start from fk_default_args. */
typedef struct fk_args {
  size_t size;
  void* stream; /* a CUstream or cudaStream_t */
  /* The workspace is fk_plan_workspace_bytes of device memory, aligned to 16 bytes, that no concurrent run uses. */
  void* workspace;
  size_t workspace_bytes;
  /* The state is optional: fk_plan_state_bytes of device memory, aligned to 16 bytes, that you zero once and no
   * concurrent run uses. It saves a memset on each run, and the workspace may then be smaller by its size. */
  void* state;
  size_t state_bytes;
  int64_t batch;
  int64_t q_len;
  int64_t kv_len;
  double scale; /* the softmax scale: any finite FP32 value; 0 is taken literally */
  fk_tensor q, k, v, o;
  fk_tensor lse; /* the log-sum-exp: FP32, natural log, one for each row of O; optional in the forward */

  /* A feature's fields are required if the plan has it on, and must otherwise be zero. Pointers are to device
   * memory. */
  const int32_t* q_starts; /* varlen's cu_seqlens: batch + 1 rising token indices; batch strides are unused */
  const int32_t* kv_starts;
  double soft_cap;              /* a score s becomes soft_cap * tanh(s / soft_cap) */
  fk_tensor slopes;             /* FP32 [batch, head], for ALiBi: a score loses slope * |position - key| */
  const float* sinks;           /* [head]: an extra softmax logit in each row, which adds nothing to O */
  double dropout;               /* the probability that a weight is dropped, from 0 to below 1 */
  const uint64_t* dropout_seed; /* read when the kernel runs; the backward needs the forward's value */

  /* The backward reads q, k, v, the forward's o and lse, and d_o; both o and d_o are in the problem's dtype. */
  fk_tensor d_o;
  fk_tensor d_lse; /* FP32; optional */
  fk_tensor d_q, d_k, d_v;
  float* d_sinks; /* [head]; optional */

  /* In a KV cache, k and v are [page, token, head, channel]. Sequence b has the keys from left_pads[b] up to but not
   * including kv_lengths[b] + kv_added, which counts the queries' own keys. Either array may be NULL, which means
   * zeros. */
  const int32_t* kv_lengths;
  int64_t kv_added;
  const int32_t* left_pads;
  const int32_t* page_table; /* [batch, kv_len / page_size]; with NULL, page b holds all of sequence b */
  int64_t page_table_stride;
  int64_t page_size; /* tokens in a page: any number from 1 */
  int64_t pages;     /* pages in the cache; this and page_size are read with page_table, slots or indices */
  uint32_t* errors;  /* optional; kernels OR the bits of fk_range_error into it */

  /* In these arrays, keys are numbered from the start of their batch entry, or of their sequence's first page. Each
   * stride is that of the batch axis. */
  const uint32_t* valid_keys; /* [batch, key / 32], the lowest bit first; a key whose bit is 0 is never read */
  int64_t valid_keys_stride;
  const int32_t* positions; /* [batch, key]; a query has the position of the key on its diagonal */
  int64_t positions_stride;
  const uint64_t* tree; /* [batch, query]; bit j makes query j's key visible. Sequences of over 64 queries ignore it */
  int64_t tree_stride;

  fk_tensor bias;   /* [batch, query, head, key], added to the scores; a stride of 0 broadcasts */
  fk_tensor d_bias; /* FP32, shaped like bias; optional. The backward adds to it atomically */

  const void* mask; /* the result of FK_PASS_PREPARE_MASK for this q_len and kv_len */
  size_t mask_bytes;
  int64_t mask_batch; /* the batch size that the mask was prepared with: 1, or batch */
  int64_t mask_heads; /* the head count that it was prepared with, which must divide heads */

  /* FK_PASS_PREPARE_MASK reads these bytes, as [batch, query, head, key], with queries and keys counted in units of
   * mask_block. A byte of 0 hides its scores. */
  fk_tensor mask_source;

  /* FK_PASS_APPEND takes a new key and value for each query, and writes them as the last keys of their sequence. */
  fk_tensor new_k, new_v;
  fk_tensor rotated_q;          /* optional: q after RoPE. It may be q itself. With it, new_k may be NULL */
  const int32_t* slots;         /* optional, [batch * query]: each token's page * page_size + token; -1 skips it */
  const int32_t* new_positions; /* optional, [batch * query]: positions for RoPE; by default the key's index */
  const void* rotary_cos;       /* optional, contiguous [rotary_len, rotary_dim / 2] */
  const void* rotary_sin;
  int64_t rotary_dtype; /* an fk_dtype */
  int64_t rotary_len;
  int64_t rotary_dim;         /* how many channels are rotated; the rest are copied */
  int64_t rotary_interleaved; /* if nonzero, pairs are (2i, 2i + 1) instead of (i, i + rotary_dim / 2) */

  /* FK_PASS_MERGE merges this partial result into o and lse, in place. other_o has the problem's dtype and o its
   * out_dtype; either may be FP32. */
  fk_tensor other_o, other_lse;

  /* A narrow tensor may have a descale, FP32 [batch, KV head], which multiplies its values. FK_PASS_APPEND divides
   * the new keys and values by theirs. */
  fk_tensor q_descale, k_descale, v_descale;
  /* The scales of MXFP8 and NVFP4 are bytes:
   * [batch, token, head, channel / block] for Q and K, and [batch, token / block, head, channel] for V.
   * The scales of INT8 and INT4 are FP32:
   * [batch, token, head] for Q, and [batch, token / 64 * 4 + token % 8 / 2, head] for K. */
  fk_tensor q_scales, k_scales, v_scales;
  /* If tiled_scales is nonzero, each head's scale bytes are stored in tiles of 128 rows by 4 blocks, and
   * token_stride is the distance from one row of tiles to the next. */
  int64_t tiled_scales;

  /* A latent problem does not read v, unless its queries and keys come in two parts. Then q_v and v have the first
   * v_head_dim channels of each query and key, and q and k have the rest. Scaled rows are always whole. */
  fk_tensor q_v;

  /* [batch, kv_len]: each entry is page * page_size + token, or -1 for no key. It needs `pages` and `page_size`, and no
   * page table. Without kv_lengths, each list has kv_len entries. */
  const int32_t* indices;
  int64_t indices_stride;

  /* Under scaled_rows, k has the codes of all but a key's last tail_dim channels, and k_tail has those in the queries'
   * dtype. k_scales has a scale for every scale_block codes. The three may be views of one buffer. */
  fk_tensor k_tail;
  int64_t tail_dim;    /* 0, 16, 32, 48 or 64 */
  int64_t scale_block; /* a power of 2, from 16 */
  int64_t scale_bytes; /* 4 for FP32 scales, or 1 for UE8M0 */

  /* An array in host memory, in any order. It must have each input that the functions read, and may have others. */
  const fk_input* inputs;
  int64_t input_count;

  /* Under block_sparse, the layout is [batch, block of queries, head of the layout, item], and a stride of 0
   * broadcasts. An item is a byte for each block of keys, where 0 drops the block. With a list_length it is instead the
   * int32 number of a kept block; the order is free, and a number that repeats or is out of range, such as -1, adds
   * nothing. */
  fk_tensor layout;
  fk_tensor layout_counts; /* optional, int32 [batch, block of queries, head]: the entries of each list that count */
  /* Optional, [batch, block of keys]: each block's true length. The keys past it are hidden, and may hold NaN. */
  const int32_t* block_lengths;
  int64_t block_lengths_stride;
} fk_args;

/* Fills args, whose `size` must already be set, with the plan's lengths, the scale 1 / sqrt(head_dim), and the
 * strides of contiguous [batch, token, head, channel] tensors, [batch, head, token] LSEs, [head] ALiBi slopes, and
 * [batch, head, block of queries, item] layouts with their counts. All pointers become NULL, and the other features'
 * strides 0, including those of scales and descales. */
fk_status fk_default_args(const fk_plan* plan, fk_args* args);

/* Launches the plan's kernels on args->stream, and never allocates, compiles or waits. If it refuses the arguments,
 * nothing was launched.
 *
 * It uses the thread's current context if that is on the plan's device. Otherwise it uses the context in which the
 * plan was created, or the primary context if the plan was created in a green context or in none. */
fk_status fk_run(const fk_plan* plan, const fk_args* args);

/* ---- Device memory, for programs that use no other CUDA interface */

fk_status fk_device_alloc(int64_t device, size_t bytes, void** pointer);
fk_status fk_device_free(int64_t device, void* pointer);

/* Copies between host and device in any direction, after the default stream's work, and waits for the copy. */
fk_status fk_device_copy(int64_t device, void* to, const void* from, size_t bytes);

/* ---- The JIT. These functions need libflashkiln_jit, which also contains everything above. */

typedef struct fk_jit_options {
  size_t size;
  const char* cache_dir; /* NULL means FLASHKILN_CACHE_DIR or the user's cache folder; "" means no cache */
  const char* overrides; /* a folder whose templates/ and specs/ files replace the built-in ones */
  const char* nvrtc_dir; /* folders, separated by ':', to search for NVRTC first; FLASHKILN_NVRTC overrides them */
  int64_t cache_limit;   /* in bytes; 0 means FLASHKILN_CACHE_LIMIT, or 1 GiB */
} fk_jit_options;

/* Lets plans compile a variant when no loaded one fits, and loads the shipped and the user's tuning tables.
 * `options` may be NULL. Call it before threads share the runtime, and before the functions below. */
fk_status fk_jit_enable(fk_runtime* runtime, const fk_jit_options* options);

/* Compiles in parallel, and loads, the best variants for an array of problems, whatever bundles are loaded. Later
 * plans of the same kinds (pass, dtypes, head sizes, mask and features) then compile nothing, at any length. */
fk_status fk_jit_precompile(fk_runtime* runtime, const fk_problem* problems, size_t count);

/* If `allowed` is 0, a call that would compile or read the disk cache fails instead, as under FLASHKILN_JIT=0. */
fk_status fk_jit_allow(fk_runtime* runtime, int allowed);

/* Compiles the variants of a spec, given as Lua text, or takes them from the disk cache, and loads them. Error
 * messages call the spec `name`. `target` replaces the spec's target, and may be "native" or the path of a target
 * record. `name` and `target` may each be NULL. */
fk_status fk_jit_load_spec(fk_runtime* runtime, const char* text, const char* name, const char* target);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif

#endif
