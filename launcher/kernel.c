// The kernel ${name} for ${target.name}. Written by `wavesmith export`.
// Link it with -l${"amdhip64" if target.driver == "hip" else "cuda"} -lm -pthread.
#include "${name}.h"
#define WS_${target.driver | upper} ${target.major}
#include "wavesmith_launcher.h"
//# macro numbers(formulas)
(const int64_t[]){${listed(formulas)}}${%- endmacro %}
//# macro place(each)
buffers[${each.buffer}] + ${c(each.offset)}${%- endmacro %}
//# macro steps(module, all)
//# for step in all
//# if step.dispatch is defined
  ws_launch(c, &dispatch${dispatches[module.name, step.dispatch].number}, ${numbers(step.grid)},
            ${step.bindings | length + step.constants | length}, (uint64_t[]){
//# for each in step.bindings
      ${place(each)},
//# endfor
//# for each in step.constants
      (uint32_t)${c(each)},
//# endfor
      0});
//# else
  ws_copy(c, ${place(step.destination)}, ${place(step.source)}, ${c(step.length)});
//# endif
//# endfor
//# endmacro

enum { INPUTS = ${kernel.inputs | length}, VIEWS = ${kernel.parameters | length} };
//# for words in blobs

static const uint64_t blob${loop.index0}[] = {
${words}
};
//# endfor

//# for each in dispatches.values()
static const ws_dispatch dispatch${each.number} = {blob${each.blob}, "${each.symbol}", {${each.block | join(", ")}}, ${each.shared_bytes}};
//# endfor
//# for (_, function), (module, count, plan) in functions.items()

// `v` holds the function's arguments.
static void function${loop.index0}(ws_call *c, const ws_view *v, const ws_view *results) {
  const uintptr_t buffers[] = {
//# for position in range(count)
      v[${position}].address,
//# endfor
//# for length in plan.allocations
//# set result = result_in(plan, count + loop.index0)
      ${"ws_take(c, %s)" % c(length) if result is none else "ws_take_for(c, %s, results + %d)" % (c(length), result)},
//# endfor
//# for start in weight_starts[:-1]
      c->weights + ${start},
//# endfor
      0};
  (void)c, (void)v, (void)results, (void)buffers;
${steps(module, plan.steps)}
//# for each in kernel.outputs
//# if each.is_returned
  ws_deliver(c, results + ${loop.index0}, ${place(plan.results[loop.index0].place)}, ${numbers(plan.results[loop.index0].shape)});
//# endif
//# endfor
}
//# endfor

// `v` holds the inputs, the results and then the scratch.
static void run(ws_call *c, ws_view *v) {
  ws_choice best = {0, 0, 0};
  if (c->error) return;
//# if kernel.fold != "flat"
  int has_results = 0;
  for (int i = INPUTS; i < VIEWS; i++) has_results |= ws_count(v + i) != 0;
  if (!has_results) return;
//# endif
//# if kernel.fold == "broadcast"
  ws_view rest[VIEWS + 1];
  const int64_t last = v[VIEWS - 1].rank - 1, length = v[VIEWS - 1].sizes[last];
  if (ws_count(v + VIEWS - 1) > WS_MOST_ELEMENTS) {
    const int64_t axis = v[VIEWS - 1].sizes[0] < length, half = v[VIEWS - 1].sizes[axis] / 2;
    ws_split(v, rest, VIEWS + 1, axis, half - half % WS_ALIGNMENT);
    run(c, v);
    run(c, rest);
    return;
  }
//# endif
//# for variant in variants
//# set group = groups.index(variant.group) if variant.group else loop.index0
  if ((!best.variant || best.group == ${group})${% for each in variant.requires %} &&
      ${c(each)}${% endfor %})
    ws_offer(&best, (ws_choice){${loop.index}, ${group}, ${c(variant.cost)}});
//# endfor
  switch (best.variant) {
//# for variant in variants
  case ${loop.index}:  // ${identifier(variant.name)}
//# if variant.row_multiple > 1
    ws_split(v, rest, VIEWS + 1, last, length - length % ${variant.row_multiple});
    run(c, rest);
//# endif
    v[VIEWS].address = ws_take(c, ${c(variant.scratch)});
//# for call in variant.calls
    for (int64_t turn = 0; turn < ${c(call.times)}; turn++)
      function${(functions | list).index((variant.module, call.function))}(c, (const ws_view[]){
//# for each in call.arguments.values()
//# if each.array is defined
          {.address = v[${each.array}].address + ${c(each.shift)}, .rank = ${each.shape | length}, .sizes = {${listed(each.shape)}}},
//# else
          {.number = ${c(each)}},
//# endif
//# endfor
          {0}}, v + INPUTS);
//# endfor
    break;
//# endfor
  default:
    ws_fail(c, ${"WAVESMITH_TOO_LARGE" if kernel.fold == "rows" or (kernel.fold == "matrix" and kernel.inputs[1].role != "flat") else "WAVESMITH_MISALIGNED"});
  }
}

static void call(ws_call *c, int checks_addresses, ${declared | join(", ", "text")}) {
  ws_view v[VIEWS + 1] = {{0}};
  c->taken = 0;
//# for position, view in views
  v[${position}]${view};
//# endfor
//# for each in kernel.requires
  if (!${c(each)}) ws_fail(c, WAVESMITH_BAD_SIZE);
//# endfor
  if (checks_addresses && !c->error) {
    for (int i = 0; i < VIEWS; i++)
      if (v[i].item && ws_count(v + i) && !v[i].address) ws_fail(c, WAVESMITH_NULL);
//# for other, written, may_coincide in pairs
    ws_check_apart(c, v + ${other}, v + ${written}, ${may_coincide | int});
//# endfor
//# if weight_starts[-1]
    if (!c->weights) ws_fail(c, WAVESMITH_NULL);
//# endif
  }
//# for each in kernel.inputs
//# if each.is_overwritten
//# set length = "ws_count(v + %d) * v[%d].item" % (loop.index0, loop.index0)
  v[${loop.index0}].address = ws_copy(c, ws_take(c, ${length}), v[${loop.index0}].address, ${length});
//# endif
//# endfor
//# if has_weights
  (void)weights;
//# endif
  run(c, v);
}

//# set names = declared | join(", ", "name")
int wavesmith_${name}_scratch_bytes(${declared | join(", ", "text")}, size_t *bytes) {
  ws_call c = ws_begin(NULL, NULL, NULL);
  if (!bytes) return WAVESMITH_NULL;
  call(&c, 0, ${names});
  *bytes = c.error ? 0 : (size_t)c.taken;
  return c.error;
}

int wavesmith_${name}(void *stream, ${declared | join(", ", "text")}, void *scratch, size_t scratch_bytes) {
  ws_call c = ws_begin(stream, scratch, ${"weights" if has_weights else "NULL"});
  call(&c, 1, ${names});
  if (c.taken && (!scratch || (size_t)c.taken > scratch_bytes)) ws_fail(&c, WAVESMITH_SCRATCH);
  c.is_dry = 0;
  call(&c, 0, ${names});
  return c.error;
}
//# if has_weights

size_t wavesmith_${name}_weights_bytes(void) { return ${weight_starts[-1]}; }

int wavesmith_${name}_set_up(void *stream, void *weights, const void *const *parameters) {
  ws_call whole = ws_begin(stream, NULL, weights), *c = &whole;
  const uintptr_t buffers[] = {${% for start in weight_starts %}c->weights + ${start}, ${% endfor %}};
  (void)buffers;
  if (!weights && wavesmith_${name}_weights_bytes()) return WAVESMITH_NULL;
  for (int i = 0; i < ${named | length}; i++)
    if (!parameters || !parameters[i]) return WAVESMITH_NULL;
  c->is_dry = 0;
//# for weight, source in weights
  ws_copy(c, buffers[${loop.index0}], (uintptr_t)${source or 0} + ${weight.start}, ${weight.length if source else 0});
//# endfor
${steps(first, first.setup)}
  return c->error;
}
//# endif
