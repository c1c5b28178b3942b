#include "bundle_writer.h"
#include "runtime.h"
#include "unit.h"

static void add(fk_buffer* bundle, fk_section_kind kind, const char* text) {
  fk_bundle_add_section(bundle, kind, &(fk_bytes){(char*)text, strlen(text)});
}

static fk_bytes two_variants(const char* code) {
  fk_buffer buffer;
  fk_bytes bundle;
  fk_bundle_begin(&buffer);
  add(&buffer, FK_SECTION_DESCRIPTOR, HEAD("one") "step k\n");
  add(&buffer, FK_SECTION_CUBIN, code);
  add(&buffer, FK_SECTION_DESCRIPTOR, HEAD("two") "step k\n");
  add(&buffer, FK_SECTION_CUBIN, "other code");
  add(&buffer, FK_SECTION_TUNING, "dtype\thead_dim\theads\tbatch\tq_len\tkv_len\tvariant\nbf16\t8\t1\t1\t1\t1\tone\n");
  assert_ok(fk_bundle_finish(&buffer, &bundle));
  return bundle;
}

TEST(every_truncation_and_bit_flip_is_refused) {
  fk_bytes bundle = two_variants("code");
  fk_bundle read;
  for (size_t i = 0; i < 8 * bundle.size; i++) {
    assert_fails(fk_bundle_read(bundle.data, i / 8, "b.fkb", &read), FK_INVALID, "b.fkb: ");
    ((unsigned char*)bundle.data)[i / 8] ^= 1U << i % 8;
    assert_fails(fk_bundle_read(bundle.data, bundle.size, "b.fkb", &read), FK_INVALID, "b.fkb: ");
    ((unsigned char*)bundle.data)[i / 8] ^= 1U << i % 8;
  }
  bundle.data[FK_BUNDLE_AT_VERSION]++;
  assert_fails(fk_bundle_read(bundle.data, bundle.size, "b.fkb", &read), FK_INVALID, "version 2");
  fk_bytes_free(&bundle);
}

TEST(a_good_checksum_does_not_excuse_bad_sections) {
  static const char* const expected[] = {"code is missing", "out of place", "runs past the end"};
  for (size_t mistake = 0; mistake < FK_COUNT(expected); mistake++) {
    fk_buffer buffer;
    fk_bytes bundle;
    fk_bundle read;
    fk_bundle_begin(&buffer);
    add(&buffer, FK_SECTION_DESCRIPTOR, HEAD("one") "step k\n");
    if (mistake == 1) add(&buffer, FK_SECTION_DESCRIPTOR, HEAD("two") "step k\n");
    if (mistake == 2) fk_buffer_append(&buffer, "\2\0\0\0\0\0\0\0\377\377\377\377\377\377\377\377", 16);
    assert_ok(fk_bundle_finish(&buffer, &bundle));
    assert_fails(fk_bundle_read(bundle.data, bundle.size, "b.fkb", &read), FK_INVALID, expected[mistake]);
    fk_bytes_free(&bundle);
  }
}

TEST(a_later_bundle_replaces_variants_of_the_same_name) {
  fk_runtime* runtime = NULL;
  assert_ok(fk_runtime_create(&runtime));
  for (int i = 0; i < 2; i++) {
    fk_bytes bundle = two_variants(i ? "new" : "old");
    assert_ok(fk_load_bundle_memory(runtime, bundle.data, bundle.size));
    fk_bytes_free(&bundle);
  }
  fk_choice choice;
  assert_ok(fk_runtime_select(runtime, &(fk_facts){.variant = "one"}, &choice));
  const fk_variant* one = choice.variant;
  assert_int_equal(runtime->catalog.variants.count, 2);
  assert_int_equal(one->code_bytes, 3);
  assert_memory_equal(one->code, "new", 3);
  fk_runtime_destroy(runtime);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_truncation_and_bit_flip_is_refused),
      cmocka_unit_test(a_good_checksum_does_not_excuse_bad_sections),
      cmocka_unit_test(a_later_bundle_replaces_variants_of_the_same_name),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
