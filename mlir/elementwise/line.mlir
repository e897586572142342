      // One dimension, of any length.
//# set length, extent = "?", "%iterations"
//# include "elementwise/expression.mlir"
