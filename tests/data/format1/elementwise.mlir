// How an elementwise linalg.generic runs. docs/schedules.md lists the parameters.
// A workgroup takes one block of iterations, a sweep at a time. In each sweep a thread takes one vector.
!op = !transform.any_op
!loop = !transform.op<"scf.for">
!param = !transform.any_param
!value = !transform.any_value

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%dispatch: !op {transform.consumed}) {
    %func = transform.include @prepare failures(propagate) (%dispatch) : (!op) -> !op
    %root = transform.structured.match ops{["linalg.generic"]} in %func : (!op) -> !op
    %block, %grid = transform.structured.tile_using_forall %root tile_sizes [$BLOCK]
        (mapping = [#gpu.block<x>]) : (!op) -> (!op, !op)
    transform.include @clean failures(propagate) (%func) : (!op) -> ()
    // Exactly one workgroup for each block, so the kernel needs no loop over the grid.
    transform.iree.populate_workgroup_count_region_using_num_threads_slice %grid : (!op) -> ()
    transform.iree.forall_to_workgroup %func : (!op) -> ()
    transform.include @run_block_on_$DRIVER failures(propagate) (%func) : (!op) -> ()
    transform.yield
  }

  transform.named_sequence @run_block_on_cpu(%func: !op {transform.readonly}) {
    %block = transform.structured.match ops{["linalg.generic"]} in %func : (!op) -> !op
    transform.include @split_into_vectors failures(propagate) (%block) : (!op) -> ()
    transform.include @vectorize failures(propagate) (%func) : (!op) -> ()
    transform.include @lower_transfers failures(propagate) (%func) : (!op) -> ()
    %done = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline> -> !param
    transform.annotate %func "translation_info" = %done : !op, !param
    transform.yield
  }

  transform.named_sequence @run_block_on_hip(%tiled: !op {transform.consumed}) {
    %func = transform.include @share_among_threads failures(propagate) (%tiled) : (!op) -> !op
    %reads = transform.structured.match ops{["vector.transfer_read"]} in %func : (!op) -> !op
    %fence = transform.util.lookup_nearest_symbol_from_self @scheduling_fence : !op
    transform.foreach %reads : !op {
    ^bb0(%read: !op):
      transform.util.cast_and_call inline_call %fence after %read : (!op, !op) -> ()
    }
    transform.include @lower_transfers failures(propagate) (%func) : (!op) -> ()
    transform.include @mark_nontemporal failures(propagate) (%func) : (!op) -> ()
    transform.yield
  }

  // Without this, LLVM moves the later loads down among the math to save registers.
  util.func private @scheduling_fence() {
    rocdl.sched.barrier none
    util.return
  }

  transform.named_sequence @run_block_on_cuda(%tiled: !op {transform.consumed}) {
    %func = transform.include @share_among_threads failures(propagate) (%tiled) : (!op) -> !op
    transform.include @lower_transfers failures(propagate) (%func) : (!op) -> ()
    // IREE would spell out bf16 rounding and exp2, though the chip has an instruction for each.
    %roundings = transform.structured.match ops{["arith.truncf"]} filter_result_type = vector<${RUN}xbf16>
        filter_operand_types = [vector<${RUN}xf32>] in %func : (!op) -> !op
    %round = transform.util.lookup_nearest_symbol_from_self @native_round_to_bf16 : !op
    transform.include @replace_each failures(propagate) (%roundings, %round) : (!op, !op) -> ()
    %powers = transform.structured.match ops{["math.exp2"]} attributes {fastmath = #arith.fastmath<afn>}
        filter_result_type = vector<${RUN}xf32> in %func : (!op) -> !op
    %exp2 = transform.util.lookup_nearest_symbol_from_self @native_exp2 : !op
    transform.include @replace_each failures(propagate) (%powers, %exp2) : (!op, !op) -> ()
    transform.yield
  }

  util.func private @native_round_to_bf16(%x: vector<${RUN}xf32>) -> vector<${RUN}xbf16> {
    %rounded = llvm.fptrunc %x : vector<${RUN}xf32> to vector<${RUN}xbf16>
    util.return %rounded : vector<${RUN}xbf16>
  }

  util.func private @native_exp2(%x: vector<${RUN}xf32>) -> vector<${RUN}xf32> {
    %power = llvm.call_intrinsic "llvm.exp2"(%x) : (vector<${RUN}xf32>) -> vector<${RUN}xf32>
    util.return %power : vector<${RUN}xf32>
  }

  transform.named_sequence @replace_each(%ops: !op {transform.readonly}, %with: !op {transform.readonly}) {
    transform.foreach %ops : !op {
    ^bb0(%op: !op):
      %in = transform.get_operand %op[0] : (!op) -> !value
      %out = transform.get_result %op[0] : (!op) -> !value
      transform.util.cast_and_call inline_call %with(%in) -> %out after %op : (!op, !value, !value, !op) -> ()
    }
    transform.yield
  }

  transform.named_sequence @share_among_threads(%func: !op {transform.consumed}) -> !op {
    %block = transform.structured.match ops{["linalg.generic"]} in %func : (!op) -> !op
    // Peeling a one-trip loop separates a full block from the last, partial one.
    %any_block, %once = transform.structured.tile_using_for %block tile_sizes [$BLOCK] : (!op) -> (!op, !loop)
    %yes = transform.param.constant true -> !param
    transform.annotate %any_block "full" = %yes : !op, !param
    transform.sequence %once : !loop failures(suppress) {
    ^bb0(%loop: !loop):
      %full_loop, %partial_loop = transform.loop.peel %loop : (!loop) -> (!op, !op)
      transform.foreach %partial_loop : !op {
      ^bb1(%peeled: !op):
        %last = transform.structured.match ops{["linalg.generic"]} in %peeled : (!op) -> !op
        %no = transform.param.constant false -> !param
        transform.annotate %last "full" = %no : !op, !param
      }
    }
    transform.include @clean failures(propagate) (%func) : (!op) -> ()

    %full = transform.structured.match attributes {full = true} in %func : (!op) -> !op
    transform.foreach %full : !op {
    ^bb0(%op: !op):
      %sweep, %sweeps = transform.structured.tile_using_for %op tile_sizes [$SWEEP] : (!op) -> (!op, !op)
      transform.annotate %sweeps "sweeps" : !op
      %vector, %threads = transform.structured.tile_using_forall %sweep tile_sizes [$VECTOR]
          (mapping = [#gpu.thread<linear_dim_0>]) : (!op) -> (!op, !op)
    }
    %partial = transform.structured.match attributes {full = false} in %func : (!op) -> !op
    transform.foreach %partial : !op {
    ^bb0(%op: !op):
      %vector, %threads = transform.structured.tile_using_forall %op tile_sizes [$VECTOR]
          (mapping = [#gpu.thread<linear_dim_0>]) : (!op) -> (!op, !op)
      transform.include @split_into_vectors failures(propagate) (%vector) : (!op) -> ()
    }
    transform.include @vectorize failures(propagate) (%func) : (!op) -> ()

    %launch = transform.param.constant #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [$THREADS, 1, 1] subgroup_size = $WAVE> -> !param
    transform.annotate %func "translation_info" = %launch : !op, !param
    %straight = transform.apply_registered_pass "iree-codegen-remove-single-iteration-loop" to %func : (!op) -> !op
    %shared = transform.apply_registered_pass "iree-codegen-gpu-distribute-forall" to %straight : (!op) -> !op
    transform.include @clean failures(propagate) (%shared) : (!op) -> ()
    transform.include @issue_loads_first failures(propagate) (%shared) : (!op) -> ()
    // The distribution leaves barriers, but threads share no data.
    %barriers = transform.structured.match ops{["gpu.barrier"]} in %shared : (!op) -> !op
    %nothing = transform.structured.replace %barriers { llvm.call_intrinsic "llvm.donothing"() : () -> () } : (!op) -> !op
    transform.yield %shared : !op
  }

  // A software pipeline as deep as the loop is long: every sweep's loads, then every sweep's math and stores.
  transform.named_sequence @issue_loads_first(%func: !op {transform.readonly}) {
    %loops = transform.structured.match attributes {sweeps} in %func : (!op) -> !loop
    // It gives up on an expression with more dependent steps than a sweep has iterations. The loop then stays.
    transform.sequence %loops : !loop failures(suppress) {
    ^bb0(%loop: !loop):
      %empty = transform.loop.pipeline %loop iteration_interval = $SWEEP read_latency = $BLOCK : (!loop) -> !op
    }
    transform.yield
  }

  transform.named_sequence @mark_nontemporal(%func: !op {transform.readonly}) {
    %loads = transform.structured.match ops{["vector.load", "memref.load"]} in %func : (!op) -> !op
    %load_hint = transform.param.constant $NONTEMPORAL_LOADS -> !param
    transform.include @hint_streams failures(propagate) (%loads, %load_hint) : (!op, !param) -> ()
    %stores = transform.structured.match ops{["vector.store", "memref.store"]} in %func : (!op) -> !op
    %store_hint = transform.param.constant $NONTEMPORAL_STORES -> !param
    transform.annotate %stores "nontemporal" = %store_hint : !op, !param
    transform.yield
  }

  // An array that is read again, such as a bias, must stay in the cache.
  transform.named_sequence @hint_streams(%loads: !op {transform.readonly}, %hint: !param {transform.readonly}) {
    transform.annotate %loads "nontemporal" = %hint : !op, !param
    %no = transform.param.constant false -> !param
    transform.foreach %loads : !op {
    ^bb0(%load: !op):
      %array = transform.get_producer_of_operand %load[0] : (!op) -> !op
      %reused = transform.structured.match attributes {reused} in %array : (!op) -> !op
      transform.foreach %reused : !op {
      ^bb1(%unused: !op):
        transform.annotate %load "nontemporal" = %no : !op, !param
      }
    }
    transform.yield
  }

  // Leaves one linalg.generic, of one dimension, on memory.
  transform.named_sequence @prepare(%tensors: !op {transform.consumed}) -> !op {
    %bound = transform.apply_registered_pass "iree-codegen-bufferize-dispatch-tensor-load-store" to %tensors : (!op) -> !op
    %in_place = transform.apply_registered_pass "iree-eliminate-empty-tensors" to %bound : (!op) -> !op
    %func = transform.apply_registered_pass "iree-codegen-iree-comprehensive-bufferize" to %in_place : (!op) -> !op
    transform.include @clean failures(propagate) (%func) : (!op) -> ()

    // The expression comes first: a kernel over views has it inside a loop over the runs of its rows.
    %all = transform.structured.match ops{["linalg.generic"]} in %func : (!op) -> !op
    %expression, %runs = transform.split_handle %all fail_on_payload_too_small = false : (!op) -> (!op, !op)
    transform.sequence %expression : !op failures(suppress) {
    ^bb0(%op: !op):
      %reused = transform.get_operand %op[except($STREAMED_OPERANDS)] : (!op) -> !value
      %slices = transform.get_defining_op %reused : (!value) -> !op
      %arrays = transform.get_producer_of_operand %slices[0] : (!op) -> !op
      transform.annotate %arrays "reused" : !op
    }
    %run = transform.structured.match attributes {run} in %func : (!op) -> !op
    transform.structured.vectorize %run : !op
    %root = transform.structured.match ops{["linalg.generic"]} in %func : (!op) -> !op
    // This refuses only what has one dimension already.
    transform.sequence %root : !op failures(suppress) {
    ^bb0(%op: !op):
      %flat = transform.structured.flatten_elementwise %op : (!op) -> !op
    }
    transform.yield %func : !op
  }

  transform.named_sequence @split_into_vectors(%op: !op {transform.consumed}) {
    %vector, %vectors = transform.structured.tile_using_for %op tile_sizes [$VECTOR] : (!op) -> (!op, !loop)
    // There is nothing to peel if the length is known to be whole vectors.
    transform.sequence %vectors : !loop failures(suppress) {
    ^bb0(%loop: !loop):
      %whole, %rest = transform.loop.peel %loop : (!loop) -> (!op, !op)
    }
    transform.yield
  }

  // Whatever has a fixed length becomes vectors. What is left, fewer elements than one vector, becomes a loop.
  transform.named_sequence @vectorize(%func: !op {transform.readonly}) {
    transform.include @clean failures(propagate) (%func) : (!op) -> ()
    %ops = transform.structured.match ops{["linalg.generic"]} in %func : (!op) -> !op
    transform.foreach %ops : !op {
    ^bb0(%each: !op):
      transform.sequence %each : !op failures(suppress) {
      ^bb0(%op: !op):
        transform.structured.vectorize %op : !op
      }
    }
    %rest = transform.structured.match ops{["linalg.generic"]} in %func : (!op) -> !op
    %loops = transform.structured.convert_to_loops %rest : (!op) -> !op
    transform.yield
  }

  transform.named_sequence @lower_transfers(%func: !op {transform.readonly}) {
    transform.apply_patterns to %func {
      transform.apply_patterns.vector.transfer_permutation_patterns
      transform.apply_patterns.memref.fold_memref_alias_ops
      transform.apply_patterns.vector.lower_transfer max_transfer_rank = 1
    } : !op
    transform.include @clean failures(propagate) (%func) : (!op) -> ()
    // Left alone, LLVM unrolls and vectorizes the short loops of the last block, at a cost in registers.
    %loops = transform.structured.match ops{["scf.for"]} in %func : (!op) -> !op
    %as_written = transform.param.constant #llvm.loop_annotation<disableNonforced = true> -> !param
    transform.annotate %loops "loop_annotation" = %as_written : !op, !param
    transform.yield
  }

  transform.named_sequence @clean(%func: !op {transform.readonly}) {
    transform.apply_patterns to %func {
      transform.apply_patterns.canonicalization
      transform.apply_patterns.memref.resolve_ranked_shaped_type_result_dims
    } : !op
    transform.apply_cse to %func : !op
    transform.yield
  }
}
