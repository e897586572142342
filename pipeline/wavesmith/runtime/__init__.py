"""Load bundles and call their kernels. Nothing here needs the compiler."""
