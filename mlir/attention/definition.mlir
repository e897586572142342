// What attention computes for one sequence, in plain linalg. `wavesmith verify` runs it beside the kernel.
// A query's head is a key head g and a place h in its group. A hidden key has a mask of -inf, and no sink is one of -inf.
!keys = tensor<?x?x?xf32>
!rows = tensor<?x?x?xf32>
!matrices = tensor<?x?x?x?xf32>
!heads = tensor<?x?xf32>
#all = affine_map<(g, h, i, j) -> (g, h, i, j)>
#row = affine_map<(g, h, i, j) -> (g, h, i)>
#each_row = affine_map<(g, h, i) -> (g, h, i)>
#head = affine_map<(g, h, i) -> (g, h)>
//# set parallel = '"parallel", "parallel", "parallel"'

func.func @definition(%q: !matrices, %k: !keys, %v: !keys, %mask: !matrices, %sinks: !heads, %scale: f32, %window: i32,
    %batch: i32) -> (!matrices, !rows) {
//# for name in ("kv_heads", "group", "queries")
  %c${loop.index0} = arith.constant ${loop.index0} : index
  %${name} = tensor.dim %q, %c${loop.index0} : !matrices
//# endfor
  %keys = tensor.dim %k, %c1 : !keys
  %v_size = tensor.dim %v, %c2 : !keys
  %zero = arith.constant 0.0 : f32
  %hidden = arith.constant 0xFF800000 : f32
  %lowest = arith.constant -3.0e38 : f32

  %no_scores = tensor.empty(%kv_heads, %group, %queries, %keys) : !matrices
  %zero_scores = linalg.fill ins(%zero : f32) outs(%no_scores : !matrices) -> !matrices
  %products = linalg.contract indexing_maps = [affine_map<(g, h, i, j, d) -> (g, h, i, d)>,
      affine_map<(g, h, i, j, d) -> (g, j, d)>, affine_map<(g, h, i, j, d) -> (g, h, i, j)>]
      ins(%q, %k : !matrices, !keys) outs(%zero_scores : !matrices) -> !matrices

  %scores = linalg.generic {indexing_maps = [#all, #all, #all], iterator_types = [${parallel}, "parallel"]}
      ins(%products, %mask : !matrices, !matrices) outs(%no_scores : !matrices) {
  ^bb0(%product: f32, %added: f32, %unused: f32):
//# for name in "ghij"
    %${name} = linalg.index ${loop.index0} : index
//# endfor
    %first_head = arith.muli %g, %group : index
    %own_head = arith.addi %first_head, %h : index
//# for name, index in (("head", "own_head"), ("q_idx", "i"), ("kv_idx", "j"), ("q_len", "queries"), ("kv_len", "keys"))
    %${name} = arith.index_cast %${index} : index to i32
//# endfor
    %${"scaled" if softcap else "score"} = arith.mulf %product, %scale : f32
//# if softcap
    %cap = arith.constant ${"%.9e" % softcap} : f32
    %ratio = arith.divf %scaled, %cap : f32
    %bent = math.tanh %ratio : f32
    %score = arith.mulf %bent, %cap : f32
//# endif
//# for line in score_lines
    ${line}
//# endfor
    %masked = arith.addf ${new_score}, %added : f32
    // The last query's position is that of the last key.
    %earlier = arith.subi %kv_len, %q_len : i32
    %position = arith.addi %q_idx, %earlier : i32
    %behind = arith.subi %position, %kv_idx : i32
    %distance = math.absi %behind : i32
    %is_near = arith.cmpi ${"ult, %behind" if causal else "slt, %distance"}, %window : i32
    %is_let_through = arith.cmpf one, %added, %hidden : f32
    %is_seen = arith.andi %is_near, %is_let_through : i1
    %seen = arith.select %is_seen, %masked, %hidden : f32
    linalg.yield %seen : f32
  } -> !matrices

  %no_rows = tensor.empty(%kv_heads, %group, %queries) : !rows
  %first_tops = linalg.generic {indexing_maps = [#head, #each_row], iterator_types = [${parallel}]}
      ins(%sinks : !heads) outs(%no_rows : !rows) {
  ^bb0(%sink: f32, %unused: f32):
    %top = arith.maximumf %sink, %lowest : f32
    linalg.yield %top : f32
  } -> !rows
  %tops = linalg.reduce { arith.maximumf } ins(%scores : !matrices) outs(%first_tops : !rows) dimensions = [3]
  %weights = linalg.generic {indexing_maps = [#all, #row, #all], iterator_types = [${parallel}, "parallel"]}
      ins(%scores, %tops : !matrices, !rows) outs(%no_scores : !matrices) {
  ^bb0(%score: f32, %top: f32, %unused: f32):
    %below = arith.subf %score, %top : f32
    %weight = math.exp %below : f32
    linalg.yield %weight : f32
  } -> !matrices
  %sunk = linalg.generic {indexing_maps = [#head, #each_row, #each_row], iterator_types = [${parallel}]}
      ins(%sinks, %tops : !heads, !rows) outs(%no_rows : !rows) {
  ^bb0(%sink: f32, %top: f32, %unused: f32):
    %below = arith.subf %sink, %top : f32
    %weight = math.exp %below : f32
    linalg.yield %weight : f32
  } -> !rows
  %totals = linalg.reduce { arith.addf } ins(%weights : !matrices) outs(%sunk : !rows) dimensions = [3]

  %no_sums = tensor.empty(%kv_heads, %group, %queries, %v_size) : !matrices
  %zero_sums = linalg.fill ins(%zero : f32) outs(%no_sums : !matrices) -> !matrices
  %sums = linalg.contract indexing_maps = [affine_map<(g, h, i, d, j) -> (g, h, i, j)>,
      affine_map<(g, h, i, d, j) -> (g, j, d)>, affine_map<(g, h, i, d, j) -> (g, h, i, d)>]
      ins(%weights, %v : !matrices, !keys) outs(%zero_sums : !matrices) -> !matrices
  %out = linalg.generic {indexing_maps = [#all, #row, #all], iterator_types = [${parallel}, "parallel"]}
      ins(%sums, %totals : !matrices, !rows) outs(%no_sums : !matrices) {
  ^bb0(%sum: f32, %total: f32, %unused: f32):
    %mean = arith.divf %sum, %total : f32
    %saw_nothing = arith.cmpf oeq, %total, %zero : f32
    %result = arith.select %saw_nothing, %zero, %mean : f32
    linalg.yield %result : f32
  } -> !matrices
  %logs = linalg.map { math.log } ins(%totals : !rows) outs(%no_rows : !rows)
  %lse = linalg.map { arith.addf } ins(%logs, %tops : !rows, !rows) outs(%no_rows : !rows)
  return %out, %lse : !matrices, !rows
}
