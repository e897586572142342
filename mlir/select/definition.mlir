// What the select family computes, in plain linalg. `wavesmith verify` runs it beside the kernel.
// Each item gives a term for each part: 1 if it belongs there, or for cumsum its value. Items are given as their bits.
#each = affine_map<(i) -> (i)>
#own = affine_map<(i, j) -> (i)>
#other = affine_map<(i, j) -> (j)>
!sums = tensor<?x${total}>

func.func @definition(
//# for bits in items
    %in${loop.index0}: tensor<?x${bits}>,
//# endfor
    ${scalars | map("join", ": ") | join(", ")}${", " if scalars}%length: i64)
    -> (${(["!sums"] * parts) | join(", ")}) {
  %n = arith.index_cast %length : i64 to index
  %nothing = arith.constant ${"0.0" if total == "f64" else 0} : ${total}
  %empty = tensor.empty(%n) : !sums
  %zeros = linalg.fill ins(%nothing : ${total}) outs(%empty : !sums) -> !sums
//# for part in range(parts)

  %terms${part} = linalg.generic {indexing_maps = [#each], iterator_types = ["parallel"]} outs(%empty : !sums) {
  ^bb0(%unused: ${total}):
    %i = linalg.index 0 : index
//# for bits in items
    %in${loop.index0}_item = tensor.extract %in${loop.index0}[%i] : tensor<?x${bits}>
//# endfor
    %first = arith.constant 0 : index
    %one = arith.constant 1 : index
    %is_origin = arith.cmpi eq, %i, %first : index
    %not_first = arith.maxui %i, %one : index
    %before = arith.subi %not_first, %one : index
    %previous = tensor.extract %in0[%before] : tensor<?x${items[0]}>
//# for line in terms.lines
    ${line}
//# endfor
//# if part < terms.results | length
//# set term = terms.results[part]
//# else
    // The last part of a partition takes what no predicate did.
    %taken = arith.ori ${terms.results[0]}, ${terms.results[-1]} : i32
    %all = arith.constant 1 : i32
    %rest = arith.subi %all, %taken : i32
//# set term = "%rest"
//# endif
//# if partial != total
    %wide = arith.${"extf" if total == "f64" else "extsi"} ${term} : ${partial} to ${total}
//# endif
    linalg.yield ${"%wide" if partial != total else term} : ${total}
  } -> !sums

  // The sum of the terms up to each item.
  %sums${part} = linalg.generic {indexing_maps = [#other, #own], iterator_types = ["parallel", "reduction"]}
      ins(%terms${part} : !sums) outs(%zeros : !sums) {
  ^bb0(%term: ${total}, %sum: ${total}):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %is_earlier = arith.cmpi ule, %j, %i : index
    %counted = arith.select %is_earlier, %term, %nothing : ${total}
    %more = arith.add${total[0]} %sum, %counted : ${total}
    linalg.yield %more : ${total}
  } -> !sums
//# if op != "cumsum"

  // Where each place of the part takes its item from: past all the items that come before. Unfilled places get n.
  %sources${part} = linalg.generic {indexing_maps = [#other, #own], iterator_types = ["parallel", "reduction"]}
      ins(%sums${part} : !sums) outs(%zeros : !sums) {
  ^bb0(%rank: i64, %source: i64):
    %i = linalg.index 0 : index
    %place = arith.index_cast %i : index to i64
    %comes_before = arith.cmpi sle, %rank, %place : i64
    %step = arith.extui %comes_before : i1 to i64
    %further = arith.addi %source, %step : i64
    linalg.yield %further : i64
  } -> !sums
//# endif
//# endfor
//# set stem = "%sums" if op == "cumsum" else "%sources"
  return ${stem}${range(parts) | join(", " ~ stem)} : ${(["!sums"] * parts) | join(", ")}
}
