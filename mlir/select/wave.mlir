// What the lanes of one wave do together.

func.func private @thread() -> i32 {
  %id = gpu.thread_id x
  %thread = arith.index_castui %id : index to i32
  return %thread : i32
}

func.func private @lane() -> i32 {
  %thread = func.call @thread() : () -> i32
  %width = arith.constant ${wave} : i32
  %lane = arith.remui %thread, %width : i32
  return %lane : i32
}

// For a value that all lanes share. Knowing that, the compiler keeps it and its branches scalar.
func.func private @uniform(%value: i32) -> i32 {
//# if driver == "hip"
  %same = rocdl.readfirstlane %value : i32
//# else
  %first = arith.constant 0 : i32
  %same = func.call @from_lane_i32(%value, %first) : (i32, i32) -> i32
//# endif
  return %same : i32
}

// How many lanes below this one vote yes, and how many do in all.
func.func private @count_votes(%vote: i1) -> (i32, i32) {
  %votes = gpu.ballot %vote : i${wave}
  %one = arith.constant 1 : i${wave}
  %lane = func.call @lane() : () -> i32
  %lane_index = arith.index_castui %lane : i32 to index
  %shift = arith.index_castui %lane_index : index to i${wave}
  %own_bit = arith.shli %one, %shift : i${wave}
  %lower_bits = arith.subi %own_bit, %one : i${wave}
  %lower_votes = arith.andi %votes, %lower_bits : i${wave}
  %below = math.ctpop %lower_votes : i${wave}
  %all = math.ctpop %votes : i${wave}
//# if wave == 32
  return %below, %all : i32, i32
//# else
  %below32 = arith.trunci %below : i64 to i32
  %all32 = arith.trunci %all : i64 to i32
  return %below32, %all32 : i32, i32
//# endif
}

func.func private @any_lane(%vote: i1) -> i1 {
  %votes = gpu.ballot %vote : i${wave}
  %none = arith.constant 0 : i${wave}
  %any = arith.cmpi ne, %votes, %none : i${wave}
  return %any : i1
}

// Another lane's value. The hardware moves 32 bits at a time.
func.func private @from_lane_i32(%value: i32, %lane: i32) -> i32 {
  %width = arith.constant ${wave} : i32
  %theirs, %valid = gpu.shuffle idx %value, %lane, %width : i32
  return %theirs : i32
}

//# for type, pack, unpack in [("i8", "extui", "trunci"), ("i16", "extui", "trunci"), ("f32", "bitcast", "bitcast")] if type in shuffled
func.func private @from_lane_${type}(%value: ${type}, %lane: i32) -> ${type} {
  %word = arith.${pack} %value : ${type} to i32
  %moved = func.call @from_lane_i32(%word, %lane) : (i32, i32) -> i32
  %theirs = arith.${unpack} %moved : i32 to ${type}
  return %theirs : ${type}
}

//# endfor
//# for type in ["i64", "f64"] if type in shuffled
func.func private @from_lane_${type}(%value: ${type}, %lane: i32) -> ${type} {
  %halves = llvm.bitcast %value : ${type} to vector<2xi32>
//# for half in range(2)
  %half${half} = vector.extract %halves[${half}] : i32 from vector<2xi32>
  %moved${half} = func.call @from_lane_i32(%half${half}, %lane) : (i32, i32) -> i32
//# endfor
  %moved = vector.from_elements %moved0, %moved1 : vector<2xi32>
  %theirs = llvm.bitcast %moved : vector<2xi32> to ${type}
  return %theirs : ${type}
}

//# endfor
// The lane %distance below this one, wrapping around.
func.func private @lane_below(%distance: i32) -> i32 {
  %lane = func.call @lane() : () -> i32
  %mask = arith.constant ${wave - 1} : i32
  %below = arith.subi %lane, %distance : i32
  %wrapped = arith.andi %below, %mask : i32
  return %wrapped : i32
}

