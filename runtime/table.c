// Parses, compares and prints the rows of tab-separated tables.
#include "table.h"

#include <inttypes.h>
#include <stdlib.h>

#include "file.h"
#include "names.h"

enum { NO_COLUMN = -1, USERS_COLUMN = -2 };

// A column is a fact, the variant or a note. The device's facts come first, and then the problem's in their order.
enum {
  DEVICE_COLUMNS = 2,
  FACT_COLUMNS = DEVICE_COLUMNS + FK_FACT_device_capability,
  VARIANT_COLUMN = FACT_COLUMNS,
  FIRST_NOTE_COLUMN,
  COLUMN_COUNT = FIRST_NOTE_COLUMN + FK_NOTE_COUNT,
};

_Static_assert(COLUMN_COUNT <= 64, "sets of columns are 64-bit masks");

// clang-format off
static const char* const column_names[COLUMN_COUNT] = {
  "capability", "sm_count",
#define X(field, kind, names) #field,
  FK_PROBLEM_FACTS(X)
#undef X
  "variant",
#define X(name) #name,
  FK_NOTES(X)
#undef X
};
// clang-format on

#define COLUMN(field) (UINT64_C(1) << (DEVICE_COLUMNS + FK_FACT_##field))

const uint64_t FK_PLAIN_COLUMNS = (UINT64_C(1) << FIRST_NOTE_COLUMN) - 1;
static const uint64_t REQUIRED_COLUMNS =
    COLUMN(dtype) | COLUMN(head_dim) | COLUMN(heads) | COLUMN(batch) | COLUMN(q_len) | COLUMN(kv_len);

static int fact_of(int column) {
  return column == 0 ? FK_FACT_device_capability : column == 1 ? FK_FACT_device_sm_count : column - DEVICE_COLUMNS;
}

fk_table_row fk_row_of(const fk_facts* facts, const char* variant) {
  fk_table_row row = {.facts.options = facts->options, .authority = FK_USERS_OWN};
  for (int column = 0; column < FACT_COLUMNS; column++)
    row.facts.value[fact_of(column)] = facts->value[fact_of(column)];
  snprintf(row.variant, sizeof row.variant, "%s", variant);
  return row;
}

int fk_row_compare(const fk_table_row* a, const fk_table_row* b) {
  static const int leading[] = {FK_FACT_device_capability,
                                FK_FACT_device_sm_count,
                                FK_FACT_pass,
                                FK_FACT_dtype,
                                FK_FACT_head_dim,
                                FK_FACT_v_head_dim,
                                FK_FACT_mask,
                                FK_FACT_q_len,
                                FK_FACT_kv_len,
                                FK_FACT_batch};
  for (int i = 0; i < (int)FK_COUNT(leading) + FACT_COLUMNS; i++) {
    const int fact = i < (int)FK_COUNT(leading) ? leading[i] : fact_of(i - (int)FK_COUNT(leading));
    if (a->facts.value[fact] != b->facts.value[fact]) return a->facts.value[fact] < b->facts.value[fact] ? -1 : 1;
  }
  return 0;
}

fk_status fk_table_add(fk_table* table, const fk_table_row* row) {
  fk_table_row* added = FK_PUSH(table->rows, table->count);
  if (!added) return FK_NO_MEMORY();
  *added = *row;
  added->order = table->count;
  return FK_OK;
}

fk_status fk_table_join(fk_table* table, const fk_table* other) {
  const size_t count = table->count;
  fk_status status = FK_OK;
  for (size_t i = 0; !status && i < other->count; i++) status = fk_table_add(table, &other->rows[i]);
  if (status) table->count = count;
  if (!status && !*table->warning) memcpy(table->warning, other->warning, sizeof table->warning);
  return status;
}

void fk_table_free(fk_table* table) {
  free(table->rows);
  *table = (fk_table){0};
}

// ---- Reading

static const fk_names known_columns = {"column", column_names, COLUMN_COUNT, 0};

static void warn(fk_table_reader* r) {
  if (*r->table.warning) return;
  snprintf(r->table.warning, FK_WARNING_BYTES, "%.300s:%d: %.180s", r->origin, r->line_number, fk_last_error());
}

// A spreadsheet may put a cell in quotes.
static fk_text next_cell(fk_text* line) {
  const fk_text cell = fk_text_trim(fk_text_until(line, '\t'));
  const bool quoted = fk_text_length(cell) >= 2 && *cell.at == '"' && cell.end[-1] == '"';
  return quoted ? fk_text_trim((fk_text){cell.at + 1, cell.end - 1}) : cell;
}

static fk_status parse_comment(fk_text comment) {
  int64_t format = 0;
  fk_text_take(&comment, "#");
  if (!fk_text_take(&comment, FK_TABLE_TITLE) || !fk_text_integer(fk_text_word(&comment), &format)) return FK_OK;
  if (format == FK_TABLE_FORMAT) return FK_OK;
  return FK_FAIL(FK_INVALID, "the table's format is version %" PRId64 "; flashkiln " FK_VERSION " reads %d", format,
                 FK_TABLE_FORMAT);
}

static fk_status check_separator(fk_text line) {
  static const char* const others[][2] = {{",", "commas"}, {";", "semicolons"}, {"|", "bars"}, {" ", "spaces"}};
  const size_t length = (size_t)fk_text_length(line);
  for (size_t i = 0; i < FK_COUNT(others) && !memchr(line.at, '\t', length); i++) {
    if (!memchr(line.at, *others[i][0], length)) continue;
    return FK_FAIL(FK_INVALID,
                   "this line is separated by %s; a table has tabs between its cells, and '#' before a comment",
                   others[i][1]);
  }
  return FK_OK;
}

// A column name that is nearly one of ours is refused as a typing mistake, since ignoring the column would change what
// the rows mean. The layout's columns do not count, because stored tables may have their own "block" or "layout".
static bool is_misspelt(fk_text name) {
  const fk_names before = {"column", column_names, DEVICE_COLUMNS + FK_FACT_block_sparse, 0};
  const fk_names after = {"column", column_names + VARIANT_COLUMN, COLUMN_COUNT - VARIANT_COLUMN, 0};
  return fk_name_is_near(&before, name) || fk_name_is_near(&after, name);
}

static fk_status parse_header(fk_table_reader* r, fk_text line) {
  fk_table_header* header = &r->header;
  uint64_t present = 0;
  *header = (fk_table_header){0};
  for (int i = 0; i < FK_MAX_TABLE_CELLS && line.at < line.end; header->cell_count = ++i) {
    const fk_text name = next_cell(&line);
    size_t column = 0;
    header->columns[i] = NO_COLUMN;
    if (!fk_text_length(name)) continue;
    if (!fk_name_is_known(&known_columns, name, &column) && !is_misspelt(name)) {
      header->columns[i] = USERS_COLUMN, header->users_names[i] = name;
      fk_set_error("the column '%.*s' is not one of flashkiln's, and is ignored", FK_TEXT_ARGUMENTS(name));
      warn(r);
      continue;
    }
    FK_TRY(fk_name_find(&known_columns, name, &column));
    if (present >> column & 1) return FK_FAIL(FK_INVALID, "the column '%s' is there twice", column_names[column]);
    present |= UINT64_C(1) << column;
    header->columns[i] = (int)column;
  }
  header->is_records = header->cell_count == FIRST_NOTE_COLUMN;
  for (int i = 0; i < header->cell_count; i++) header->is_records &= header->columns[i] == i;
  const uint64_t missing = REQUIRED_COLUMNS & ~present;
  return missing ? FK_FAIL(FK_INVALID, "the column '%s' is missing", column_names[__builtin_ctzll(missing)]) : FK_OK;
}

static fk_status parse_variant(fk_text cell, char variant[FK_NAME_BYTES]) {
  bool valid = fk_text_length(cell) < FK_NAME_BYTES;
  for (int i = 0; valid && i < fk_text_length(cell); i++) {
    variant[i] = fk_lower_case(cell.at[i]);
    valid = strchr("abcdefghijklmnopqrstuvwxyz0123456789._-", variant[i]);
  }
  return valid ? FK_OK : FK_FAIL(FK_INVALID, "'%.*s' is not a variant's name", FK_TEXT_ARGUMENTS(cell));
}

static fk_status parse_cell(fk_text cell, int column, fk_table_row* row) {
  if (column == VARIANT_COLUMN) return parse_variant(cell, row->variant);
  if (column < FACT_COLUMNS) return fk_value_read(fact_of(column), cell, &row->facts.value[fact_of(column)]);
  snprintf(row->notes[column - FIRST_NOTE_COLUMN], FK_NOTE_BYTES, "%.*s", FK_TEXT_ARGUMENTS(cell));
  return FK_OK;
}

static fk_status parse_row(const fk_table_header* header, fk_text line, fk_table_row* row) {
  uint64_t missing = REQUIRED_COLUMNS;
  for (int i = 0; line.at < line.end; i++) {
    const fk_text cell = next_cell(&line);
    const int column = i < header->cell_count ? header->columns[i] : NO_COLUMN;
    if (!fk_text_length(cell) || column == USERS_COLUMN) continue;
    if (column < 0) return FK_FAIL(FK_INVALID, "'%.*s' stands under no column", FK_TEXT_ARGUMENTS(cell));
    FK_TRY(parse_cell(cell, column, row));
    missing &= ~(UINT64_C(1) << column);
  }
  if (missing) return FK_FAIL(FK_INVALID, "%s is empty", column_names[__builtin_ctzll(missing)]);

  const fk_problem given = fk_problem_of(&row->facts);
  const fk_device device = {.capability = row->facts.value[FK_FACT_device_capability],
                            .sm_count = row->facts.value[FK_FACT_device_sm_count]};
  fk_problem problem;
  FK_TRY(fk_problem_read(&given, &problem));
  row->facts = fk_facts_of(&problem, &device);
  return FK_OK;
}

static fk_text first_cell(fk_text line) {
  fk_text first = {line.end, line.end};
  while (line.at < line.end && !fk_text_length(first)) first = next_cell(&line);
  return first;
}

fk_text fk_table_comment(fk_text line) {
  const fk_text first = first_cell(line);
  if (!fk_text_length(first) || *first.at != '#') return (fk_text){line.end, line.end};
  const bool is_quoted = first.at > line.at && first.at[-1] == '"';
  return is_quoted ? first : fk_text_trim(line);
}

// A header may come again, so that tables can be joined end to end. A user's cell in a row may spell a column's name
// too, so one such name does not make a header.
static bool is_header(fk_text line) {
  int names = 0, numbers = 0;
  while (line.at < line.end && names < 2 && numbers < 2) {
    const fk_text cell = next_cell(&line);
    size_t column = 0;
    int64_t number = 0;
    if (fk_text_integer(cell, &number)) {
      numbers++;
    } else {
      names += fk_name_is_known(&known_columns, cell, &column);
    }
  }
  return names == 2;
}

// `is_open` says that the text ends within this line, as it does if a crash or a full disk cut a write short.
static fk_status parse_line(fk_table_reader* r, fk_text line, bool is_open) {
  if (!fk_text_length(first_cell(line))) return FK_OK;
  if (fk_text_length(fk_table_comment(line))) return parse_comment(fk_table_comment(line));
  const bool may_be_torn = is_open && r->header.is_records;
  if (!may_be_torn) FK_TRY(check_separator(fk_text_trim(line)));
  if (!may_be_torn && (!r->header.cell_count || is_header(line))) return parse_header(r, line);

  fk_table_row row = {.authority = r->authority, .is_recorded = r->header.is_records};
  const fk_status status = parse_row(&r->header, line, &row);
  r->is_torn = may_be_torn && (status || !*row.variant);
  if (r->is_torn) return fk_set_error("this row is cut short, and is ignored"), warn(r), FK_OK;
  FK_TRY(status);
  if (r->row_count++ == FK_MAX_TABLE_ROWS) return FK_FAIL(FK_INVALID, "a table has at most %d rows", FK_MAX_TABLE_ROWS);
  return fk_table_add(&r->table, &row);
}

fk_status fk_table_read_line(fk_table_reader* reader, fk_text* text) {
  const fk_text line = fk_text_line(text);
  reader->line_number++;
  const fk_status status = parse_line(reader, line, line.end == text->end);
  return status ? FK_FAIL(status, "%s:%d: %s", reader->origin, reader->line_number, fk_last_error()) : FK_OK;
}

fk_status fk_table_parse(fk_table* table, const char* bytes, size_t size, const char* origin, fk_authority authority) {
  fk_text text;
  FK_TRY(fk_text_open(bytes, size, FK_MAX_TABLE_MIB, origin, &text));
  fk_table_reader reader = {.origin = origin, .authority = authority};
  fk_status status = FK_OK;
  while (!status && text.at < text.end) status = fk_table_read_line(&reader, &text);
  if (!status) status = fk_table_join(table, &reader.table);
  fk_table_free(&reader.table);
  return status;
}

fk_status fk_table_load(fk_table* table, const char* path) {
  fk_bytes bytes;
  FK_TRY(fk_file_read(path, FK_MAX_TABLE_MIB, &bytes));
  const fk_status status = fk_table_parse(table, bytes.data, bytes.size, path, FK_USERS_OWN);
  fk_bytes_free(&bytes);
  return status;
}

// ---- Writing

static const char* cell_text(const fk_table_row* row, int column, char digits[24]) {
  if (column < FACT_COLUMNS) return fk_value_text(fact_of(column), row->facts.value[fact_of(column)], digits);
  return column == VARIANT_COLUMN ? row->variant : row->notes[column - FIRST_NOTE_COLUMN];
}

uint64_t fk_table_columns(const fk_table* table) {
  uint64_t columns = REQUIRED_COLUMNS | COLUMN(pass) | COLUMN(mask) | UINT64_C(1) << VARIANT_COLUMN;
  for (const fk_table_row* row = table->rows; row && row < table->rows + table->count; row++) {
    const int64_t* value = row->facts.value;
    for (int column = 0; column < COLUMN_COUNT; column++) {
      const int64_t usual = column - DEVICE_COLUMNS == FK_FACT_out_dtype ? value[FK_FACT_dtype] : 0;
      const bool departs = column < FACT_COLUMNS ? value[fact_of(column)] != usual : *cell_text(row, column, NULL);
      columns |= (uint64_t)departs << column;
    }
  }
  return columns;
}

static char separator_after(uint64_t columns, int column) { return columns >> column > 1 ? '\t' : '\n'; }

void fk_table_print_header(FILE* to, uint64_t columns) {
  fprintf(to, "# " FK_TABLE_TITLE " %d\n", FK_TABLE_FORMAT);
  for (int column = 0; column < COLUMN_COUNT; column++) {
    if (columns >> column & 1) fprintf(to, "%s%c", column_names[column], separator_after(columns, column));
  }
}

void fk_table_print_row(FILE* to, uint64_t columns, const fk_table_row* row) {
  char digits[24];
  for (int column = 0; column < COLUMN_COUNT; column++) {
    if (columns >> column & 1) fprintf(to, "%s%c", cell_text(row, column, digits), separator_after(columns, column));
  }
}
