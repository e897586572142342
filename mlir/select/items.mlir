// What happens to one item. The GPU and the CPU share all of this.
// An access names its alignment. Otherwise 8 bytes move as two halves, and ptxas turns the store of an f64's low
// half into a conversion to an integer.

//# for array in inputs
// Item number %index, counted in row-major order.
func.func private @load_${array.name}(${array.view.declared}, %index: i64) -> ${array.bits} {
//# if rank
//# for axis in range(rank) | reverse
//# set left, inner = ("%index", "%" ~ array.name) if loop.first else ("%left" ~ axis, "%at" ~ (axis + 1))
//# if axis
  %place${axis} = arith.remui ${left}, %size${axis} : i64
  %left${axis - 1} = arith.divui ${left}, %size${axis} : i64
//# endif
  %step${axis} = arith.muli ${"%place" ~ axis if axis else left}, %${array.name}_stride${axis} : i64
  %at${axis} = llvm.getelementptr ${inner}[%step${axis}] : (!global, i64) -> !global, i8
//# endfor
//# else
  %at0 = llvm.getelementptr %${array.name}[%index] : (!global, i64) -> !global, ${array.bits}
//# endif
  %item = llvm.load %at0 <alignment = ${array.size}> : !global -> ${array.bits}
  return %item : ${array.bits}
}

//# endfor
// An item's term in each sum. In a three-way partition, the second is 0 where the first is 1.
func.func private @terms(${term_arguments.declared}) -> (${sums.types}) {
//# for line in terms.lines
  ${line}
//# endfor
  return ${terms.results | join(", ")} : ${sums.types}
}

func.func private @widen(%partial: !partial) -> !total {
//# if partial == total
  return %partial : !total
//# else
  %total = arith.${"extf" if is_float else "extui"} %partial : !partial to !total
  return %total : !total
//# endif
}

//# for array in outputs
func.func private @store_${array.name}(${array.view.declared}, %index: i64, %value: ${array.value}) {
//# if rank
  %step = arith.muli %index, %${array.name}_stride0 : i64
  %at = llvm.getelementptr %${array.name}[%step] : (!global, i64) -> !global, i8
//# else
  %at = llvm.getelementptr %${array.name}[%index] : (!global, i64) -> !global, !llvm.array<${axes or 1} x ${array.bits}>
//# endif
//# if axes > 1
  // A row of coordinates.
//# if not rank
  %${array.name}_stride1 = arith.constant 8 : i64
//# endif
//# for axis in range(axes) | reverse
//# set left = "%value" if loop.first else "%left" ~ axis
//# if axis
  %place${axis} = arith.remui ${left}, %extent${axis} : i64
  %left${axis - 1} = arith.divui ${left}, %extent${axis} : i64
//# endif
  %axis${axis} = arith.constant ${axis} : i64
  %across${axis} = arith.muli %axis${axis}, %${array.name}_stride1 : i64
  %at${axis} = llvm.getelementptr %at[%across${axis}] : (!global, i64) -> !global, i8
  llvm.store ${"%place" ~ axis if axis else left}, %at${axis} <alignment = ${array.size}${store_hint}> : i64, !global
//# endfor
//# else
//# for line in rounding.lines
  ${line}
//# endfor
  llvm.store ${rounding.results[0]}, %at <alignment = ${array.size}${store_hint}> : ${array.bits}, !global
//# endif
  return
}

//# endfor
//# if count
// How many items each part has. The last part takes what no predicate did.
func.func private @store_counts(%count: !global, %n: i64${% for sum in sums %}, %total${loop.index0}: i64${% endfor %}) {
//# for sum in sums
  %at${loop.index0} = llvm.getelementptr %count[${loop.index0}] : (!global) -> !global, i64
  llvm.store %total${loop.index0}, %at${loop.index0} <alignment = 8> : i64, !global
  %left${loop.index} = arith.subi ${"%n" if loop.first else "%left" ~ loop.index0}, %total${loop.index0} : i64
//# endfor
//# if count > sums | length
  %at_rest = llvm.getelementptr %count[${sums | length}] : (!global) -> !global, i64
  llvm.store %left${sums | length}, %at_rest <alignment = 8> : i64, !global
//# endif
  return
}
//# endif
