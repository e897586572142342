//# for size in ["m", "n", "k", "batches"] + ["k_step"] * is_split
      %${size}_given = arith.index_castui %${size}_word : i32 to index
//# endfor
//# if is_split
      %c1 = arith.constant 1 : index
      %some_k = arith.maxui %k_given, %c1 : index
      %parts_given = arith.ceildivui %some_k, %k_step_given : index
//# endif
