// Parses the text of users' functions. What is accepted must be well formed, and must evaluate without a fault.
#include "fuzz.h"
#include "scene.h"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fk_graph* graph = NULL;
  const char* text = (const char*)data;
  if (fk_graph_parse(fk_text_trim((fk_text){text, text + size}), &graph)) return 0;
  REQUIRE(graph->id > 0 && !strpbrk(graph->text, "\"\n\r"));
  for (int i = 0; i < graph->node_count; i++) {
    const fk_node* node = &graph->nodes[i];
    for (int j = 0; j < node->operand_count; j++) REQUIRE(node->operands[j] >= 0 && node->operands[j] < i);
    REQUIRE(node->op != FK_OP_load || graph->inputs[node->value].axes == node->operand_count);
  }
  const double arguments[] = {0.5, 1, 2, -3, INT32_MAX};
  const double shown = fk_evaluate(graph, graph->mask, arguments).value;
  REQUIRE(shown == 0 || shown == 1);
  fk_evaluate(graph, graph->score, arguments);
  free(graph);
  return 0;
}
