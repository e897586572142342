      %c0 = arith.constant 0 : index
      %whole = arith.constant 2147483647 : index
//# include "gemm/sizes.mlir"
//# for size in workload
      %${size} = iree_tensor_ext.dispatch.workload.ordinal %${size}_given, ${loop.index0} : index
//# endfor
//# for array in dispatch.arrays
//# for word in array.words
      %${word} = arith.index_cast %${word}_word : i64 to index
//# endfor
//# endfor
//# if dispatch.kind == "part"
      %part = stream.dispatch.workgroup.id[2] : index
      iree_codegen.workgroup_count_hint(1, 1, %parts)
      %first_k = arith.muli %part, %k_step_given : index
      %k_left = arith.subi %k_given, %first_k : index
      %k = arith.minui %k_left, %k_step_given : index
//# else
      %part = arith.constant 0 : index
      %first_k = arith.constant 0 : index
      %k = arith.addi %k_given, %c0 : index
//# endif
//# if block
      %block = arith.constant ${block} : index
      %blocks = arith.divui %k, %block : index
      %first_block = arith.divui %first_k, %block : index
//# endif
//# if is_split
      // The partial sums are [part, batch, M, N], with rows padded for vectors.
      %partial_stride1 = affine.apply affine_map<()[n] -> (n ceildiv ${padding} * ${padding})>()[%n]
      %partial_stride0 = arith.muli %m, %partial_stride1 : index
      %part_size = arith.muli %batches, %partial_stride0 : index
      %partial_offset = arith.muli %part, %part_size : index
//# endif
//# for array in dispatch.arrays
//# set a = "%" ~ array.name
//# set is_cut = dispatch.kind == "part" and array in dispatch.factors
//# if a ~ "_leap" in array.strides
      ${a}_leap = arith.muli ${a}_stride2, %block : index
//# endif
//# if is_cut
      ${a}_step = ${"arith.constant 1" if array.strides[-1] == 1 else "arith.addi %s_stride2, %%c0" % a} : index
      ${a}_skipped = arith.muli %first_${array.dimensions[-1]}, ${a}_step : index
      ${a}_start = arith.addi ${a}_offset, ${a}_skipped : index
//# endif
      ${a}_memory = stream.binding.subspan ${a}_binding[%c0] : !stream.binding -> ${array.memory}{%whole}
      ${a}_view = memref.reinterpret_cast ${a}_memory to offset: [${a}_${"start" if is_cut else "offset"}],
          sizes: [${array.sizes | join(", ")}], strides: [${array.strides | join(", ")}]
          : ${array.memory} to ${array.view}
//# endfor
//# for scalar, type in dispatch.scalars
      // A script finds the scalars by this mark.
      %${scalar} = llvm.freeze %${scalar}_word : ${type}
//# endfor
