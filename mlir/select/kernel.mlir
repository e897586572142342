//# import "select/syntax.mlir" as syntax with context
// One variant: its dispatches, and the function that launches them.
// Each array arrives as bytes that start on a 64-byte boundary, with an offset and strides in bytes.
stream.executable private @${name}_code {
//# for dispatch in dispatches
  stream.executable.export public @${dispatch} workgroups(%count: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }
//# endfor
  builtin.module {
//# filter indent(4, first=True)
//# include "select/items.mlir"
//# for part in (["cpu"] if driver == "cpu" else ["wave", "ticket", "load", "rank", "look_back", "scatter", "tile"])
//# include "select/" ~ part ~ ".mlir"
//# endfor
//# endfilter
  }
}

func.func @${name}(
//# for array in inputs
    %${array.name}: !bytes,
//# endfor
//# for array in written
    %${array.name}: !bytes {iree.abi.output = ${loop.index0} : index},
//# endfor
    ${words.declared})
    -> (${(["!bytes"] * written | length) | join(", ")}) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
//# for array in inputs + written
  %${array.name}_bytes = tensor.dim %${array.name}, %c0 : !bytes
//# endfor
  // An empty input has one tile too, which writes the count.
  %tile_items = arith.constant ${tile_items} : index
  %items = arith.index_cast %n : i64 to index
  %needed = arith.ceildivui %items, %tile_items : index
  %tiles = arith.maxui %needed, %c1 : index

  // Each call has its own state, so calls on other streams cannot disturb it.
  %per_tile = arith.constant ${state_words_per_tile} : index
  %header = arith.constant ${state_header_words} : index
  %of_tiles = arith.muli %tiles, %per_tile : index
  %length = arith.addi %of_tiles, %header : index
//# set state = "tensor<?xi64>{%length}"
//# if driver == "cpu"
  %sums = flow.dispatch @${name}_code::@${name}_sum[%tiles](${syntax.names(inputs)}, ${words.names})
      : (${syntax.tensors(inputs)}, ${words.types}) -> ${state}
  %state = flow.dispatch @${name}_code::@${name}_scan[%c1](%sums, %tiles) : (${state}, index) -> %sums{%length}
//# else
  %threads = arith.constant ${threads} : index
  %groups = arith.ceildivui %length, %threads : index
  %state = flow.dispatch @${name}_code::@${name}_reset[%groups](%length) : (index) -> ${state}
//# endif
  %results:${written | length + 1} = flow.dispatch @${name}_code::@${name}[%tiles](
      %state, ${syntax.names(inputs + written)}, ${words.names})
      : (${state}, ${syntax.tensors(inputs + written)}, ${words.types})
      -> (%state{%length}${% for array in written %}, %${array.name}{%${array.name}_bytes}${% endfor %})
  return %results#${range(1, written | length + 1) | join(", %results#")} : ${(["!bytes"] * written | length) | join(", ")}
}
