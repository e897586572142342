${# Shorthand for what MLIR spells at length. #}

//# macro names(arrays)
%${arrays | map(attribute="name") | join(", %")}
${%- endmacro %}

//# macro tensors(arrays)
${% for array in arrays %}!bytes{%${array.name}_bytes}${"" if loop.last else ", "}${% endfor %}
${%- endmacro %}

//# macro bindings(arrays)
%${arrays | map(attribute="name") | join("_binding: !stream.binding, %")}_binding: !stream.binding
${%- endmacro %}

${# Defines %name, the address of a binding, plus `offset` bytes. #}
//# macro pointer(name, offset="%no_offset")
%${name}_memory = stream.binding.subspan %${name}_binding[%start] : !stream.binding -> memref<?xi8>{%unbounded}
  %${name}_index = memref.extract_aligned_pointer_as_index %${name}_memory : memref<?xi8> -> index
  %${name}_address = arith.index_castui %${name}_index : index to i64
  %${name}_base = llvm.inttoptr %${name}_address : i64 to !global
  %${name} = llvm.getelementptr %${name}_base[${offset}] : (!global, i64) -> !global, i8
${%- endmacro %}

//# macro pointers(arrays)
%start = arith.constant 0 : index
  %unbounded = arith.constant 0x4000000000000000 : index
  %no_offset = arith.constant 0 : i64
  ${pointer("state")}
//# for array in arrays
  ${pointer(array.name, "%" ~ array.name ~ "_offset")}
//# endfor
${%- endmacro %}
