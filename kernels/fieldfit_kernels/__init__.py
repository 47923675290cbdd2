"""The mathematics of fieldfit, on NumPy or CuPy arrays over the unit box.

Arrays have a leading batch axis, whose *members* are independent problems. They end in the axes of
a `Lattice`: `shape` for values in cells, and `mode_shape` for coefficients of modes. Start at
`solve`. Each layer imports only from those below it:

    inference                           the evidence, its gradient and posterior draws
    solve                               the MAP field
    optimize                            the solver loop, search directions and preconditioner
    objectives                          energies, gradients and Hessians
    binning, observation,
    parametrizations, priors            the parts of a problem
    truncated_lattice                   a lattice with only its smoothest modes
    lattice                             the transform between modes and cells
    axis                                the same along one axis
    arrays                              batched operations on either device
    cuda                                fused GPU kernels
    cost_model                          run-time estimates
    backend                             the devices
    driver                              the GPUs that NVML reports
"""
