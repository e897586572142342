// The select family: select, partition, unique_consecutive, nonzero and cumsum are all one scan.
// Lines that start with `//#` and text inside dollar-braces are filled in by Jinja.
//
// The scan adds up a term for each item: 1 if it is kept, or for cumsum its value.
// A partial sum covers at most one wave's items, and a total any number of them.
!partial = ${partial}
!total = ${total}
!global = !llvm.ptr${"" if driver == "cpu" else "<1>"}
!shared = !llvm.ptr<3>
!bytes = tensor<?xi8>
#rolled = #llvm.loop_annotation<unroll = <disable = true>>
#by_four = #llvm.loop_annotation<unroll = <count = 4 : i32>>
#vectorized = #llvm.loop_annotation<vectorize = <disable = false>>
