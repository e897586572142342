      // One round of a mean: %length values become %count with the same mean. The order of each sum is fixed,
      // so every device gets the same bits.
      %is_inside = arith.cmpi slt, %first, %count : i32
      scf.if %is_inside {
        %nothing = arith.constant 0.0 : f64
        %sum = scf.for %at = %first to %length step %count iter_args(%so_far = %nothing) -> f64 : i32 {
          ${runs.element("%value", inputs[0], "%at")}
          %wide = arith.extf %value : f32 to f64
          %more = arith.addf %so_far, %wide : f64
          scf.yield %more : f64
        }
        %at_least_one = arith.maxsi %length, %one : i32
        %before = arith.sitofp %at_least_one : i32 to f64
        %after = arith.sitofp %count : i32 to f64
        %weighted = arith.mulf %sum, %after : f64
        %share = arith.divf %weighted, %before : f64
        // The CPU would flush a subnormal result, so every device does.
        %smallest_normal = arith.constant 0x3810000000000000 : f64
        %is_subnormal = arith.cmpf olt, %share, %smallest_normal : f64
        %kept = arith.select %is_subnormal, %nothing, %share : f64
        %mean = arith.truncf %kept : f64 to f32
        %position = arith.addi %means_start, %first : i32
        %index = arith.index_castui %position : i32 to index
        memref.store %mean, %means_memory[%index] : ${outputs[0].memory}
      }
