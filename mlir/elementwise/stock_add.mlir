// An add as a user of stock IREE would write it. The benchmark compiles it with no schedule.
func.func @add(%a: tensor<?x${element}>, %b: tensor<?x${element}>,
               %room: !hal.buffer {iree.abi.output = 0 : index}) -> tensor<?x${element}> {
  %sum = ${add} %a, %b : tensor<?x${element}>
  return %sum : tensor<?x${element}>
}
